"""Read the usual ways to write a rational number, exactly."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})|(?:\\times|\\cdot|\*)10\^\{{([-+]?\d{{1,3}})\}})?"
)
_FRACTION = re.compile(rf"\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})/({_DECIMAL})")
_MIXED = re.compile(r"(\d+)(\\frac\{\d+\}\{\d+\}| \d+/\d+)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")

ROUNDED = re.compile(r"-?\d*\.(\d{6,})")  # fewer places than this claim to be exact


def read_number(text: str) -> Fraction | None:
    """Return the value of a normalised answer, or None if it is not a plain number."""
    size = _read_unsigned(text[1:] if text.startswith(("-", "+")) else text)
    return -size if size and text.startswith("-") else size


def rounds_to(value: Fraction, text: str) -> bool:
    """Whether `text` is `value` rounded to six places or more, and to five figures or more."""
    if not (decimal := ROUNDED.fullmatch(text.rstrip("0"))):
        return False
    error, last_place = abs(Fraction(text) - value), Fraction(1, 10 ** len(decimal[1]))
    printed_float = len(decimal[1]) >= 14 and error <= abs(value) / 10**15
    return printed_float or error <= min(last_place / 2, abs(value) / 10**5)


def _read_unsigned(text: str) -> Fraction | None:
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(f"{match[1]}e{match[2] or match[3] or 0}")
    if match := _FRACTION.fullmatch(text):
        top, bottom = (Fraction(part) for part in match.groups() if part)
        return top / bottom if bottom else None
    if match := _MIXED.fullmatch(text):
        part = _read_unsigned(match[2].strip())
        return int(match[1]) + part if part and part < 1 else None
    if match := _REPEATING.fullmatch(text):
        whole, fixed, cycle = match.groups()
        tail = Fraction(int(cycle), 10 ** len(fixed) * (10 ** len(cycle) - 1))
        return Fraction(f"0{whole}.{fixed}") + tail
    return None
