"""Separate a normalised answer's value from the words around it."""

import math
import re
from typing import NamedTuple

from thinktrim.grading.notation import WORD
from thinktrim.grading.numbers import read_number
from thinktrim.grading.words import COPULAS, HEDGES, NUMERALS, QUALIFIERS, SCALES, UNITS, YES_NO

_COPULA = re.compile(rf"\\text\{{(?:{'|'.join(COPULAS)})\}}:?")
_WORD = r"\\text\{[^\W\d_]+\}"
_LEADING = re.compile(rf"(?:-?{_WORD}(?:'\\text\{{s\}}|'s|[,:]|\.(?!\d)|a(?={_WORD}))?)*")
_TRAILING = re.compile(
    rf"\(?{_WORD}(?:{_WORD}|\^\{{-?[123]\}}|[/.'()]|\\cdot|[a-z](?={_WORD})|(?<=/)[hs])*+!?$"
)
_BASE = re.compile(r"(\d|[\dA-F]{2,})_\{?(\d+)\}?")


class Quantity(NamedTuple):
    value: str
    units: frozenset[str] = frozenset()


def quantity(text: str) -> Quantity:
    """Drop the words on both sides of a value, and keep those that name a unit."""
    if text.startswith(r"\text") and (numeral := NUMERALS.get(spelling(text))):
        return Quantity(numeral)
    if in_base := _BASE.fullmatch(text):
        return Quantity(in_base[1], frozenset([f"base {in_base[2]}"]))
    value = _TRAILING.sub("", _LEADING.sub("", text, count=1))
    words = WORD.findall(text)
    if not value or WORD.search(value) or QUALIFIERS.intersection(words):
        return Quantity(text)
    if text.startswith(r"-\text"):  # -$5
        value = f"-{value}"
    if (scale := math.prod(SCALES.get(word, 1) for word in words)) > 1:
        if (number := read_number(value)) is None:
            return Quantity(text)
        value = str(number * scale)
    units = frozenset(UNITS[word] for word in words if word in UNITS)
    return Quantity(text if "squared" in words and not units else value, units)


def predicate(text: str) -> str:
    """Reduce "the area of ABC is 5" to "5", unless the sentence is hedged or negated."""
    subject, *claims = _COPULA.split(text)
    if len(claims) != 1 or {"or", "au", *HEDGES}.intersection(WORD.findall(subject)):
        return _without_opener(text)
    names_a_value = re.match(rf"(?:{_WORD})?(?!\\text)[^)]", claims[0])
    # "The day is Monday" gives Monday, but "7 is prime" does not give "prime".
    names_a_word = WORD.fullmatch(claims[0]) and not WORD.sub("", subject)
    return claims[0] if names_a_value or names_a_word else text


def _without_opener(text: str) -> str:
    """The comma of "Therefore, ..." does not make a list."""
    return re.sub(r"^\\text\{(?:so|thus|hence|therefore|finally|hivyo)\},", "", text)


def yes_or_no(text: str) -> bool | None:
    """Read "Yes", or a sentence that opens with "Yes," and does not end on its opposite."""
    opening = re.match(rf"{WORD.pattern}(?:$|[,.;:!]|\\text\{{such\}})", text)
    if not opening or (verdict := YES_NO.get(opening[1])) is None:
        return None
    return None if YES_NO.get(WORD.findall(text)[-1]) is (not verdict) else verdict


def spelling(text: str) -> str:
    """The text without markup, so that a word or a choice compares however it was typeset."""
    return WORD.sub(r"\1", text).strip("()").lower()
