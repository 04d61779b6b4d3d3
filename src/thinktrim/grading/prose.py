"""Separate a normalised answer's value from the words around it."""

import math
import re
from typing import NamedTuple

from thinktrim.grading.notation import OTHER_SCRIPT, WORD, any_word
from thinktrim.grading.numbers import read_number
from thinktrim.grading.words import (
    COPULAS,
    FILLERS,
    HEDGES,
    NUMERALS,
    PROPERTIES,
    QUALIFIERS,
    SCALES,
    UNITS,
)

_COPULA = re.compile(rf"{any_word(COPULAS)}:?")
_RELATIVE_CLAUSE = re.compile(
    rf"({any_word(['that', 'which'])}.*?){_COPULA.pattern}(?=.*{_COPULA.pattern})"
)
_RESTATEMENT = re.compile(r",(?:\\text\{that\}\\text\{is\}|\\text\{namely\}|i\.e\.)[,:]?")
_WORD = any_word()
_LEADING = re.compile(rf"(?:-?{_WORD}(?:'\\text\{{s\}}|'s|[,:]|\.(?!\d)|a(?={_WORD}))?)*")
_TRAILING = re.compile(
    rf"\(?{_WORD}(?:{_WORD}|\^\{{-?[123]\}}|[/.'()]|\\cdot|[a-z](?='?{_WORD})|(?<=/)[hs])*+!?$"
)
_BASE = re.compile(r"(\d|[\dA-F]{2,}|\([\dA-F]+\))_\{?\(?(\d+)\)?\}?")


class Quantity(NamedTuple):
    value: str
    units: frozenset[str] = frozenset()
    # What is counted: English names it after the number, and Swahili before.
    before: frozenset[str] = frozenset()
    after: frozenset[str] = frozenset()

    def is_comparable(self, other: "Quantity") -> bool:
        """One side may say less than the other, but not something else."""
        pairs = [(self.units, other.units), (self.before, other.before), (self.after, other.after)]
        if bool(self.units) != bool(other.units):  # 5 cats are not 5 dollars
            pairs.append((self.units | self.after, other.units | other.after))
        return all(one <= another or another <= one for one, another in pairs)


def quantity(text: str) -> Quantity:
    """Drop the words on both sides of a value, and keep those that name a unit."""
    if text.startswith(r"\text") and (numeral := NUMERALS.get(spelling(text))):
        return Quantity(numeral)
    if in_base := _BASE.fullmatch(text):
        return Quantity(in_base[1].strip("()"), frozenset([f"base {in_base[2]}"]))
    rest = _LEADING.sub("", text, count=1)
    value = _TRAILING.sub("", rest)
    before, after = WORD.findall(text.removesuffix(rest)), WORD.findall(rest)
    words = before + after
    is_value = re.search(r"\w", value) and value == value.strip("_") and not WORD.search(value)
    # An unknown word in front may be "minus" or "more than", in a script with no vocabulary here.
    unread = any(OTHER_SCRIPT.match(word) and word not in UNITS for word in before)
    restricted = PROPERTIES.intersection(words) and read_number(value) is None  # all even n
    if not is_value or unread or restricted or QUALIFIERS.intersection(words):
        return Quantity(text)
    if text.startswith(r"-\text"):  # -$5
        value = f"-{value}"
    if (scale := math.prod(SCALES.get(word, 1) for word in words)) > 1:
        if (number := read_number(value)) is None:
            return Quantity(text)
        value = str(number * scale)
    units = frozenset(UNITS[word] for word in words if word in UNITS)
    if "squared" in words and not units:
        return Quantity(text)
    return Quantity(value, units, _nouns(before), _nouns(after))


def _nouns(words: list[str]) -> frozenset[str]:
    """The stems of the words that are neither units nor padding."""
    nouns = set(words).difference(UNITS, SCALES, FILLERS, ["squared"])
    return frozenset(re.sub("(?:ies|es|s|e|y)$", "", noun) for noun in nouns)


def predicate(text: str) -> str:
    """Reduce "the area of ABC is 5" to "5", unless the sentence is hedged or negated."""
    description, *restatements = _RESTATEMENT.split(text)
    if restatements and description.startswith(r"\text{all}"):  # "all such pairs, that is, ..."
        return restatements[-1]
    subject, *claims = _COPULA.split(_RELATIVE_CLAUSE.sub(r"\1", text))
    if len(claims) != 1 or {"or", "au", *HEDGES}.intersection(WORD.findall(subject)):
        return _without_opener(text)
    names_a_value = re.match(rf"(?:{_WORD}?(?!\\text)[^)]|.*\)=)", claims[0])
    # "The day is Monday" gives Monday, but "7 is prime" does not give "prime".
    names_a_word = WORD.fullmatch(claims[0]) and not WORD.sub("", subject)
    return claims[0] if names_a_value or names_a_word else text


def _without_opener(text: str) -> str:
    """The comma of "Therefore, ..." does not make a list."""
    return re.sub(r"^\\text\{(?:so|thus|hence|therefore|finally|hivyo)\},", "", text)


def spelling(text: str) -> str:
    """The text without markup, so that a word or a choice compares however it was typeset."""
    return WORD.sub(r"\1", text).strip("()").lower()
