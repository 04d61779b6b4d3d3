"""A problem, and the id and split that follow from its text alone."""

import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Self

from thinktrim.configs.data import SPLIT_PERCENT
from thinktrim.store.files import digest

OPENING = 80  # a MATH-500 problem is known by how it opens: other sets reword the last line


@dataclass(frozen=True)
class Problem:
    id: str
    text: str
    answer: str | None
    split: str
    difficulty: str | None

    @classmethod
    def from_text(cls, text: str, answer: str | None = None, difficulty: str | None = None) -> Self:
        normalised = " ".join(unicodedata.normalize("NFC", text).split())
        return cls(digest(normalised.encode()), text, answer, split_of(text), difficulty)

    @property
    def name(self) -> str:
        """For messages; it need not be unique."""
        return f"The problem {self.text[:40]!r}"


def split_of(text: str) -> str:
    if fingerprint(text, OPENING) in _math500():
        return "test"
    percentile = int(fingerprint(text), 16) % 100
    if percentile < SPLIT_PERCENT["train"]:
        return "train"
    return "test" if percentile >= 100 - SPLIT_PERCENT["test"] else "validation"


def fingerprint(text: str, letters: int | None = None) -> str:
    """From letters and digits only, so that a copy typeset another way stays on the same side."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return digest("".join(filter(str.isalnum, folded))[:letters].encode())


@cache
def _math500() -> frozenset[str]:
    return frozenset(
        files("thinktrim.data.problems").joinpath("math500.txt").read_text().splitlines()
    )
