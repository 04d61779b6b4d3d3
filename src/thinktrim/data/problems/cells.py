"""What one cell means: a problem's text, its gold answer or its level."""

import ast
import datetime
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from thinktrim.configs.data import NAMED_LEVELS
from thinktrim.errors import UserError
from thinktrim.grading.boxes import last_box

AFTER_HASHES = re.compile(r"####([^#\n]*)\Z")
PROSE = re.compile(r"\n|\b[^\W\d]{2,} [^\W\d]{2}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|DIV/0!|[A-Z]+!)")
PRINTED_LIST = re.compile(r"""\[(['"]).{0,1000}\1\]""")  # [1, 2] is an interval, and stays


def problem_text(cell: Any) -> str | None:
    if isinstance(cell, list):  # a chat, whose one user turn is the problem
        turns = [turn for turn in cell if isinstance(turn, dict) and turn.get("role") == "user"]
        cell = turns[0].get("content") if len(turns) == 1 else None
    return _text(cell)


def gold_answer(cell: Any, *, worked: bool = False) -> str | None:
    """The last box, or what follows `####`, or else the cell, unless that is `worked` prose."""
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        raise UserError(
            f"the answer is the date or time {cell}, as a spreadsheet makes of 1/2 or 3:4; "
            "format the column as text and type it again."
        )
    if isinstance(cell, str) and PRINTED_LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError, TypeError):
            cell = ast.literal_eval(cell.replace("\\\\", "\\").replace("\\", "\\\\"))
    if isinstance(cell, list):
        parts = [f"({gold_answer(p)})" if isinstance(p, list) else gold_answer(p) for p in cell]
        return ", ".join(filter(None, parts)) or None
    if not (text := _text(cell)):
        return None
    if "\\boxed" in text or "\\fbox" in text:
        return _text(last_box(text))
    if marked := AFTER_HASHES.search(text):
        return _text(marked[1])
    return None if worked and PROSE.search(text) else text


def level_of(cell: Any) -> str | None:
    level = (_text(cell) or "").lower().removeprefix("level").removesuffix(".0").strip()
    return None if level in ("", "?", "nan") else level


def named_level(name: str) -> str | None:
    """PolyMath's level, from an id such as `top-sw-3` or the name of a file."""
    first = name.lower().partition("-")[0]
    return first if first in NAMED_LEVELS else None


def _text(cell: Any) -> str | None:
    if isinstance(cell, float):
        return f"{Decimal(repr(cell)):f}".removesuffix(".0") if math.isfinite(cell) else None
    if not isinstance(cell, str | int | Decimal):
        return None
    text = str(cell).replace("\r\n", "\n").strip()
    return None if not text or SPREADSHEET_ERROR.fullmatch(text) else text
