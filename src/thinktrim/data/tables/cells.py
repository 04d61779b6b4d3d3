"""What every format shares: the limits, and cells as plain Python values."""

import json
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from thinktrim.configs.data import MAX_CELLS
from thinktrim.errors import UserError


def limit(amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise UserError(f"is past the limit of {most:,} {unit}; split it, or leave that part out.")


def frame_of(records: dict[int, dict[str, Any]], unit: str) -> pd.DataFrame:
    names = dict.fromkeys(chain.from_iterable(records.values()))
    limit(len(names) * len(records), MAX_CELLS, "cells")
    cells = {name: [or_none(record.get(name)) for record in records.values()] for name in names}
    return pd.DataFrame(cells, index=pd.Index(list(records), name=unit), dtype=object)


def or_none(cell: Any) -> Any:
    return None if cell != cell else cell


def flat(cell: Any) -> Any:
    nested = isinstance(cell, list | dict)
    return json.dumps(cell, ensure_ascii=False, default=str) if nested else cell


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), newline="")
