"""Excel workbooks."""

import datetime
import logging
import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from thinktrim.configs.data import MAX_ROW_CHARACTERS, MAX_WORKBOOK_BYTES
from thinktrim.data.tables.cells import flat, limit
from thinktrim.data.tables.columns import some
from thinktrim.data.tables.grid import HEADER_WITHIN_ROWS, grid_of, known_names, under_header
from thinktrim.errors import UserError

log = logging.getLogger(__name__)

WORKBOOK_CELL_CHARACTERS = 32_767


def read_workbook(path: Path, names: set[str]) -> pd.DataFrame:
    import openpyxl
    from openpyxl.utils.escape import unescape

    def typed(cell: Any) -> Any:
        if isinstance(cell.value, str):
            limit(len(cell.value), MAX_ROW_CHARACTERS, "characters in a row")
            return unescape(cell.value)
        if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
            return f"{cell.value * 100:.12g}%"
        return cell.value

    with zipfile.ZipFile(path) as archive:
        limit(sum(p.file_size for p in archive.infolist()), MAX_WORKBOOK_BYTES, "bytes unpacked")
    sheets = {}
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # the size that a sheet claims is often wrong
            if grid := grid_of(enumerate((list(map(typed, row)) for row in sheet.rows), 1)):
                sheets[sheet.title] = grid
    tables = [
        title
        for title, grid in sheets.items()
        if any(known_names(row, names) for row in islice(grid.values(), HEADER_WITHIN_ROWS))
    ] or list(sheets)
    if len(tables) > 1:
        raise UserError(f"has the sheets {some(map(repr, tables))}; save one as a file of its own.")
    if len(sheets) > 1:
        log.warning("%s: reading only the sheet %r, which has the columns.", path, tables[0])
    return under_header(path, sheets[tables[0]] if tables else {}, names, "row")


def write_workbook(rows: Iterable[Sequence[Any]], path: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for number, row in enumerate(rows, 1):
        for column, value in enumerate(map(flat, row), 1):
            if _fits_a_cell(value):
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


def _fits_a_cell(value: Any) -> bool:
    """A workbook keeps 15 digits, and knows no infinity and no time zone. The rest become text."""
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) < 10**15
