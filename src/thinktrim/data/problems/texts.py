"""A cell as text, and a text that spells a list or an object."""

import ast
import datetime
import json
import math
import re
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from thinktrim.errors import UserError

SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|DIV/0!|[A-Z]+!)")
PRINTED = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)
# Any other backslash is LaTeX that was typed by hand, where a program would have doubled it.
ESCAPE = re.compile(
    r"""(\\(?:[\\'"/]|x[\da-f]{2}|u[\da-fA-F]{4}|n(?!eq|abla|u\b)|r(?!ight|ho)"""
    r"""|t(?!imes|ext|an|heta|frac|riangle|o\b)))|\\"""
)
NUMPY_GAP = re.compile(r"""(?<=[^\\]['"])\s+(?=['"])""")  # Python would join ['a' 'b'] into one


def cell_text(cell: Any) -> str | None:
    if isinstance(cell, float):
        return f"{Decimal(repr(cell)):f}".removesuffix(".0") if math.isfinite(cell) else None
    if not isinstance(cell, str | int | Decimal):
        return None
    text = str(cell).replace("\r\n", "\n").strip()
    return None if not text or SPREADSHEET_ERROR.fullmatch(text) else text


def value_text(cell: Any) -> str | None:
    """For an answer or an option, which a spreadsheet may have taken for a date."""
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        raise UserError(
            f"a cell is the date or time {cell}, as a spreadsheet makes of 1/2 or 3:4; "
            "format the column as text and type it again."
        )
    return cell_text(cell)


def passage_text(cell: Any) -> str | None:
    """A list is so many paragraphs, and an object is shown as JSON."""
    if isinstance(cell, list):
        return "\n\n".join(filter(None, map(passage_text, cell))) or None
    if isinstance(cell, dict) and cell:
        return json.dumps(cell, ensure_ascii=False, default=str)
    return cell_text(cell)


def unprinted(cell: Any) -> Any:
    """The list or object that a text spells in JSON or Python, as in a CSV; or else the cell."""
    if not (isinstance(cell, str) and PRINTED.fullmatch(cell.strip())):
        return cell
    text = ESCAPE.sub(lambda found: found[1] or r"\\", cell.strip())
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with (
        warnings.catch_warnings(action="ignore"),  # the parser's, about mathematics like [2x]
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
    ):
        return ast.literal_eval(NUMPY_GAP.sub(", ", text))
    return cell
