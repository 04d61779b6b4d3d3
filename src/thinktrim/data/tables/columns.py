"""Finds a table's columns by name, and puts its rows into words."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from thinktrim.errors import UserError


def columns_named(table: pd.DataFrame, *names: str) -> list[str]:
    """The columns with any of these names, whatever their case, spacing and punctuation."""
    keys = set(map(name_key, names))
    return [column for column in table.columns if name_key(column) in keys]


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


def read_cells[T](table: pd.DataFrame, column: str, read: Callable[[Any], T]) -> list[T]:
    """Each cell through `read`, whose refusal is given its row."""
    values = []
    for number, cell in table[column].items():
        try:
            values.append(read(cell))
        except UserError as error:
            raise UserError(f"{name_rows(table, number)}: {error}") from None
    return values


def name_rows(table: pd.DataFrame, *numbers: int) -> str:
    """Such as "sums.csv, line 7", from values of the table's index."""
    unit = f"{table.index.name or 'row'}{'s' * (len(numbers) > 1)}"
    return f"{table.attrs.get('source', 'The table')}, {unit} {some(numbers)}"


def some(items: Iterable[object], most: int = 10) -> str:
    words = list(map(str, items))
    return ", ".join(words[:most]) + f" and {len(words) - most:,} more" * (len(words) > most)


def name_key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()
