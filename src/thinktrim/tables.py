"""Tables as people save them, read with every value as it was typed, and written back safely."""

import csv
import json
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinktrim.configs.data import (
    ANSWER_COLUMNS,
    MAX_CELLS,
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_ROWS,
    MAX_WORKBOOK_BYTES,
    PROBLEM_COLUMNS,
    TABLE_SUFFIXES,
)
from thinktrim.errors import UserError, first_line
from thinktrim.files import replacing

log = logging.getLogger("thinktrim")

type Grid = dict[int, list[Any]]  # the cells of each row that has any, by the row's number

HEADER_WITHIN_ROWS = 20
USUAL_COLUMNS = (*chain(*PROBLEM_COLUMNS, *ANSWER_COLUMNS), "response", "chosen", "rejected")
LABEL = re.compile(r"[^\W\d][\w ./()#%-]{0,39}|#")
FORMULA = re.compile(r"(?!-[\d.]+\Z)'*\s*[=+\-@]")
BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
WORKBOOK_CELL_CHARACTERS = 32_767


def read_table(path: Path, expected: Iterable[str] = ()) -> pd.DataFrame:
    """The file's cells as Python values, with None for an empty one.

    The index is each row's line or row number in the file, which `name_rows` puts into words.
    `expected` are column names that help to tell the header from a title or from data.
    Without a header, the columns are named "1", "2" and so on.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}; check the path.")
    suffix = table_suffix(path)
    names = {_key(name) for name in (*USUAL_COLUMNS, *expected)}
    try:
        _limit(path.stat().st_size, MAX_FILE_BYTES, "bytes")
        if suffix == ".parquet":
            table = _read_parquet(path)
        elif suffix == ".xlsx":
            table = _read_workbook(path, names)
        elif suffix in (".csv", ".tsv"):
            table = _read_separated(path, names)
        else:
            table = _read_json(path, names)
    except UserError as error:
        raise UserError(f"{path} {error}") from None
    except UnicodeError:
        raise UserError(f"{path} is not valid Unicode text; save it as UTF-8.") from None
    except Exception as error:  # a damaged archive can fail anywhere inside its library
        cause = first_line(error)
        raise UserError(f"{path} cannot be read ({cause}); save or download it again.") from error
    if table.empty:
        raise UserError(f"{path} has no rows; check that it was saved whole.")
    table.attrs["source"] = str(path)
    return table


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Writes the columns, in the format that the suffix names. No text becomes a formula."""
    suffix = table_suffix(path)
    header = [str(name) for name in frame.columns]
    plain = frame.astype(object).where(frame.notna(), None)
    rows = [[c.tolist() if hasattr(c, "tolist") else c for c in row] for row in plain.to_numpy()]
    with replacing(path) as partial:
        if suffix == ".parquet":
            pq.write_table(pa.table([_arrow_column(c) for _, c in frame.items()], header), partial)
        elif suffix == ".xlsx":
            _write_workbook([header, *rows], partial)
        elif suffix in (".csv", ".tsv"):
            with partial.open("w", encoding="utf-8", newline="") as file:
                dialect = "excel" if suffix == ".csv" else "excel-tab"
                writer = csv.writer(file, dialect, quoting=csv.QUOTE_STRINGS)
                writer.writerows(map(_defuse, map(_flat, row)) for row in [header, *rows])
        else:
            lines = [_flat(dict(zip(header, row, strict=True))) for row in rows]
            text = "[\n" + ",\n".join(lines) + "\n]" if suffix == ".json" else "\n".join(lines)
            partial.write_text(text + "\n", encoding="utf-8")


def table_suffix(path: Path) -> str:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"{path} is not a kind of table; use one of {', '.join(TABLE_SUFFIXES)}.")
    return path.suffix.lower()


def columns_named(table: pd.DataFrame, *names: str) -> list[str]:
    """The columns with any of these names, whatever their case, spacing and punctuation."""
    keys = set(map(_key, names))
    return [column for column in table.columns if _key(column) in keys]


def find_column(
    table: pd.DataFrame, *names: str | Sequence[str], flag: str, chosen: str | None = None
) -> str:
    """The column `chosen` by the user with `flag`, or else the first of `names` that is there.

    A sequence among `names` holds equally good names: two that differ are refused as ambiguous.
    """
    if chosen in table.columns:
        return str(chosen)
    groups = [[n] if isinstance(n, str) else n for n in (names if chosen is None else [chosen])]
    matches = [columns_named(table, *group) for group in groups]
    filled = [[column for column in match if table[column].notna().any()] for match in matches]
    found = next(filter(None, filled + matches), [])
    if found and all(table[found[0]].equals(table[other]) for other in found[1:]):
        return found[0]
    missing = (
        f"no column {chosen!r}" if chosen else f"no {flag[2:].replace('-', ' ')} of a known name"
    )
    cause = f"both {found[0]!r} and {found[1]!r}" if found else missing
    raise UserError(
        f"{table.attrs.get('source', 'The table')} has {cause}. "
        f"Its columns are {some(map(repr, table.columns), 30)}; pick one with {flag}."
    )


def name_rows(table: pd.DataFrame, *numbers: int) -> str:
    """Such as "sums.csv, line 7", from values of the table's index."""
    unit = f"{table.index.name or 'row'}{'s' * (len(numbers) > 1)}"
    return f"{table.attrs.get('source', 'The table')}, {unit} {some(numbers)}"


def some(items: Iterable[object], most: int = 10) -> str:
    words = list(map(str, items))
    return ", ".join(words[:most]) + f" and {len(words) - most:,} more" * (len(words) > most)


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _limit(amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise UserError(f"is past the limit of {most:,} {unit}; split it, or leave that part out.")


def _frame(records: dict[int, dict[str, Any]], unit: str) -> pd.DataFrame:
    names = dict.fromkeys(chain.from_iterable(records.values()))
    _limit(len(names) * len(records), MAX_CELLS, "cells")
    cells = {name: [_or_none(record.get(name)) for record in records.values()] for name in names}
    return pd.DataFrame(cells, index=pd.Index(list(records), name=unit), dtype=object)


def _or_none(cell: Any) -> Any:
    return None if cell != cell else cell  # NaN is how pandas saves an empty cell


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), newline="")


# Parquet


def _read_parquet(path: Path) -> pd.DataFrame:
    _measure_parquet(path)
    records: list[dict[str, Any]] = []
    for batch in pq.ParquetFile(path).iter_batches(1024):
        # By way of text, a single-precision 0.1 stays 0.1.
        columns = [c.cast("string").cast("double") if c.type == "float" else c for c in batch]
        records += pa.table(columns, names=batch.schema.names).to_pylist()
    return _frame(dict(enumerate(records, 1)), "row")


def _measure_parquet(path: Path) -> None:
    """Applies the limits without unpacking repeats: a few kilobytes can stand for terabytes."""
    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
    _limit(metadata.num_rows, MAX_ROWS, "rows")
    _limit(sum(group.total_byte_size for group in groups), MAX_FILE_BYTES, "bytes unpacked")
    for leaf in metadata.schema:
        _limit(leaf.max_definition_level - leaf.max_repetition_level, MAX_NESTING, "nested levels")
    for group in filter(lambda group: group.num_rows, groups):
        _limit(group.total_byte_size // group.num_rows, MAX_ROW_CHARACTERS, "characters in a row")
    pq.ParquetFile(path).scan_contents()  # raises on damage that makes `group.column` abort Python
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    _limit(sum(chunk.num_values for chunk in chunks), MAX_CELLS, "cells")
    repeating = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    unpacked = 0
    for batch in pq.ParquetFile(path, read_dictionary=repeating).iter_batches(1024):
        for lengths in chain.from_iterable(map(_text_lengths, batch)):
            _limit(pc.max(lengths).as_py() or 0, MAX_ROW_CHARACTERS, "characters in a row")
            unpacked += pc.sum(lengths).as_py() or 0
            _limit(unpacked, MAX_FILE_BYTES, "bytes unpacked")


def _text_lengths(cells: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_dictionary(cells.type):
        yield from (lengths.take(cells.indices) for lengths in _text_lengths(cells.dictionary))
    elif pa.types.is_struct(cells.type):
        yield from chain.from_iterable(map(_text_lengths, cells.flatten()))
    elif pa.types.is_nested(cells.type):
        yield from _text_lengths(cells.values)
    else:
        with suppress(pa.ArrowNotImplementedError):  # not text
            yield pc.binary_length(cells)


def _arrow_column(cells: pd.Series) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # a column has one type, so mixed values become text
        return pa.array(None if _or_none(cell) is None else str(_flat(cell)) for cell in cells)


# JSON and JSON Lines


def _read_json(path: Path, names: set[str]) -> pd.DataFrame:
    with _open_text(path) as file:
        found = list(islice(_json_objects(file), MAX_ROWS + 1))
    _limit(len(found), MAX_ROWS, "rows")
    if len(by_line := dict(found)) == len(found) > 1:
        return _frame(by_line, "line")
    records = _unwrap(found[0][1], names) if len(found) == 1 else [record for _, record in found]
    return _frame(dict(enumerate(records, 1)), "record")


def _json_objects(file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line, in an array or not, holding only a window of the file."""
    decoder = json.JSONDecoder(parse_float=_exact_float)
    text, at, line, depth = "", 0, 1, 0
    while True:
        if len(text) - at <= MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS + 1)):
            text, at = text[at:] + more, 0
        if at == len(text):
            break
        if gap := BETWEEN_RECORDS.match(text, at)[0]:  # type: ignore[index]
            end, depth = at + len(gap), depth + gap.count("[") - gap.count("]")
            _limit(max(depth, gap.count("[")), MAX_NESTING, "nested levels")
        else:
            record, end = _json_object(decoder, text, at, line)
            yield line, record
        at, line = end, line + text.count("\n", at, end)
    if depth:
        raise UserError("has brackets that do not match; check that it was saved whole.")


def _json_object(decoder: json.JSONDecoder, text: str, at: int, line: int) -> tuple[dict, int]:
    try:
        record, end = decoder.raw_decode(text, at)
    except RecursionError:
        _limit(MAX_NESTING + 1, MAX_NESTING, f"nested levels at line {line}")
    except json.JSONDecodeError as error:
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        _limit(end - at, MAX_ROW_CHARACTERS, f"characters in a row at line {line}")
        line += text.count("\n", at, error.pos)
        raise UserError(f"is not valid JSON at line {line} ({error.msg}); mend it there.") from None
    _limit(end - at, MAX_ROW_CHARACTERS, f"characters in a row at line {line}")
    _limit(_nesting(record), MAX_NESTING, f"nested levels at line {line}")
    if not isinstance(record, dict):
        raise UserError(f'has a bare value at line {line}; write rows as {{"problem": ...}}.')
    json.dumps(record, ensure_ascii=False).encode()  # half an emoji would crash a tokenizer later
    return record, end


def _exact_float(typed: str) -> float | str:
    return float(typed) if Decimal(repr(float(typed))) == Decimal(typed) else typed


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = list(chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level))
        depth += 1
    return depth


def _unwrap(whole: dict[str, Any], names: set[str]) -> list[dict[str, Any]]:
    """The rows of a file that is one object: its columns, its rows by id, or its one list."""
    kinds = set(map(type, whole.values()))
    if names.isdisjoint(map(_key, whole)):
        lists = [list(whole.values()), *(v for v in whole.values() if isinstance(v, list))]
        tables = [rows for rows in lists if set(map(type, rows)) == {dict}]
        return tables[0] if len(tables) == 1 else [whole]
    if kinds == {list} or kinds == {dict}:
        return pd.DataFrame(whole, dtype=object).to_dict("records")
    return [whole]


# CSV, TSV and workbooks: a grid of cells, with the header somewhere near the top


def _read_separated(path: Path, names: set[str]) -> pd.DataFrame:
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def fit(separator: str) -> tuple[int, float]:
        """The known names that the separator finds, then how evenly it cuts the rows."""
        rows = []
        with suppress(csv.Error):
            rows = [row for _, row in islice(_lines(path, separator, strict=False), 100) if row]
        known = max((_known(row, names) for row in rows[:HEADER_WITHIN_ROWS]), default=0)
        widths = Counter(len(row) for row in rows if known or len(row) > 1)
        return known, max(widths.values(), default=0) / (len(rows) or 1)

    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", key=fit)
    try:
        grid = _grid(_lines(path, separator))
    except csv.Error as error:
        if separator != "\t":
            raise UserError(f"has {error}; close the quote, or double it.") from None
        log.warning("%s has %s, so its quotes are read as plain text.", path, error)
        grid = _grid(_lines(path, separator, quoting=csv.QUOTE_NONE))
    return _under_header(path, grid, names, "line")


def _lines(path: Path, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    length = 0

    def bounded(file: TextIO) -> Iterator[str]:
        nonlocal length
        while text := file.readline(MAX_ROW_CHARACTERS + 1):
            length += len(text)
            _limit(length, MAX_ROW_CHARACTERS, f"characters in a row at line {line}")
            yield text

    line, dialect = 1, {"strict": True, "skipinitialspace": True} | dialect
    with _open_text(path) as file:
        reader = csv.reader(bounded(file), delimiter=separator, **dialect)
        try:
            for row in reader:
                yield line, [c[1:] if c[:1] == "'" and FORMULA.match(c) else c for c in row]
                line, length = reader.line_num + 1, 0
        except csv.Error:
            raise csv.Error(f"a stray quote in the row at line {line}") from None


def _defuse(cell: Any) -> Any:
    """Puts a spreadsheet's own mark for text before a would-be formula. `_lines` takes it off."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _flat(cell: Any) -> Any:
    nested = isinstance(cell, list | dict)
    return json.dumps(cell, ensure_ascii=False, default=str) if nested else cell


def _read_workbook(path: Path, names: set[str]) -> pd.DataFrame:
    import openpyxl
    from openpyxl.utils.escape import unescape

    def typed(cell: Any) -> Any:
        if isinstance(cell.value, str):
            _limit(len(cell.value), MAX_ROW_CHARACTERS, "characters in a row")
            return unescape(cell.value)
        if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
            return f"{cell.value * 100:.12g}%"
        return cell.value

    with zipfile.ZipFile(path) as archive:
        _limit(sum(p.file_size for p in archive.infolist()), MAX_WORKBOOK_BYTES, "bytes unpacked")
    sheets = {}
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # the size that a sheet claims is often wrong
            if grid := _grid(enumerate((list(map(typed, row)) for row in sheet.rows), 1)):
                sheets[sheet.title] = grid
    tables = [
        title
        for title, grid in sheets.items()
        if any(_known(row, names) for row in islice(grid.values(), HEADER_WITHIN_ROWS))
    ] or list(sheets)
    if len(tables) > 1:
        raise UserError(f"has the sheets {some(map(repr, tables))}; save one as a file of its own.")
    if len(sheets) > 1:
        log.warning("%s: reading only the sheet %r, which has the columns.", path, tables[0])
    return _under_header(path, sheets[tables[0]] if tables else {}, names, "row")


def _write_workbook(rows: Iterable[Sequence[Any]], path: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for number, row in enumerate(rows, 1):
        for column, value in enumerate(map(_flat, row), 1):
            if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
                book.active.cell(number, column, value)
            elif value is not None:
                unsafe = r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})"
                text = re.sub(unsafe, lambda match: f"_x{ord(match[0]):04X}_", str(value))
                if len(text) > WORKBOOK_CELL_CHARACTERS:
                    raise UserError(
                        f"Row {number} has a cell past a workbook's limit of "
                        f"{WORKBOOK_CELL_CHARACTERS:,} characters; write .parquet or .jsonl."
                    )
                book.active.cell(number, column, text).data_type = "s"
    book.save(path)


def _grid(rows: Iterable[tuple[int, list[Any]]]) -> Grid:
    grid, cells = {}, 0
    for count, (number, row) in enumerate(rows, 1):
        cells += len(row)
        _limit(count, MAX_ROWS, "rows")
        _limit(cells, MAX_CELLS, "cells")
        row = [None if isinstance(cell, str) and not cell.strip() else cell for cell in row]
        while row and row[-1] is None:
            row.pop()
        if row:
            grid[number] = row
    return grid


def _known(row: list[Any], names: set[str]) -> int:
    return sum(isinstance(cell, str) and len(cell) < 200 and _key(cell) in names for cell in row)


def _header_row(grid: Grid, names: set[str]) -> int:
    """The row with the most known names, or else a first row of labels; 0 if there is none."""
    top = {n: [c for c in grid[n] if c is not None] for n in islice(grid, HEADER_WITHIN_ROWS)}
    best = max(top, key=lambda n: _known(top[n], names), default=0)
    if not best or _known(top[best], names):
        return best
    first = next((n for n in top if len(top[n]) > 1), min(top))  # a title is one cell
    return first if all(LABEL.fullmatch(str(cell).strip()) for cell in top[first]) else 0


def _under_header(path: Path, grid: Grid, names: set[str], unit: str) -> pd.DataFrame:
    start = _header_row(grid, names)
    if titles := [number for number in grid if number < start]:
        log.warning("%s, %s %s: skipped, as a title above the header.", path, unit, some(titles))
    rows = {number: row for number, row in grid.items() if number > start}
    width = max(map(len, rows.values()), default=0)
    header = grid.get(start, [])
    if start and unit == "line" and width > len(header):
        line = next(number for number, row in rows.items() if len(row) > len(header))
        raise UserError(
            f"has more cells at line {line} than its header has; quote text that holds a separator."
        )
    header = header + [None] * (width - len(header))
    columns = [str(n if name is None else name).strip() for n, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UserError(f"has two columns named {twice[0]!r}; rename one.")
    _limit(len(columns) * len(rows), MAX_CELLS, "cells")
    blank = dict.fromkeys(columns)
    table = _frame(
        {n: blank | dict(zip(columns, row, strict=False)) for n, row in rows.items()}, unit
    )
    return table.drop(columns=[c for c in table if c.isdigit() and table[c].isna().all()])
