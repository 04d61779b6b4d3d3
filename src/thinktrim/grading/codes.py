"""Compare digits joined by signs that are not arithmetic: times, dates, codes and long ratios."""

import re
from fractions import Fraction

_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}")
_LONG_RATIO = re.compile(r"[1-9]\d*(?::\d+){2,}")
_FIELDS = re.compile(r"\d+(?:-\d+)+|\d+([/.])\d+(?:\1\d+)+")
_SERIAL = re.compile(r"(?=.*[A-Z].*[A-Z])[A-Z\d-]+")


def same_code(answer: str, gold: str) -> bool | None:
    """Compare field by field, or return None where the two may be read as arithmetic."""
    both = answer, gold
    if answer == f"({gold})" or gold == f"({answer})":
        return True
    if all(map(_CLOCK.fullmatch, both)) or all(map(_FIELDS.fullmatch, both)):
        return _fields(answer) == _fields(gold)  # 4:30 is not 2:15, nor is 7-2 the score 6-1
    if all(map(_LONG_RATIO.fullmatch, both)):
        return _proportions(answer) == _proportions(gold)
    if all(map(_SERIAL.fullmatch, both)):
        return answer == gold
    return False if any(map(_is_no_sum, both)) else None


def _is_no_sum(text: str) -> bool:
    """10-3 may be a subtraction left undone; 3-10, 10-03 and 2024-11-15 are not."""
    if subtraction := re.fullmatch(r"([1-9]\d*)-([1-9]\d*)", text):
        return int(subtraction[1]) < int(subtraction[2])
    return bool(_FIELDS.fullmatch(text) or _LONG_RATIO.fullmatch(text))


def _fields(text: str) -> list[int]:
    return [int(field) for field in re.findall(r"\d+", text)]


def _proportions(ratio: str) -> list[Fraction]:
    first, *rest = _fields(ratio)
    return [Fraction(term, first) for term in rest]
