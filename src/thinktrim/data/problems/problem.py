"""A problem, with the id, key and split that follow from its text."""

import unicodedata
from dataclasses import dataclass, field
from typing import Self

from thinktrim.data.problems.sameness import problem_key
from thinktrim.data.problems.splits import split_of
from thinktrim.store.files import digest


@dataclass(frozen=True)
class Problem:
    id: str
    text: str
    answer: str | None
    split: str
    difficulty: str | None
    # Stored runs hold digests of reprs, and the id stands for it there.
    system: str | None = field(default=None, repr=False)

    @classmethod
    def from_text(
        cls,
        text: str,
        answer: str | None = None,
        difficulty: str | None = None,
        system: str | None = None,
    ) -> Self:
        turns = (unicodedata.normalize("NFC", turn).split() for turn in (system, text) if turn)
        name = digest("\n".join(map(" ".join, turns)).encode())
        return cls(name, text, answer, split_of(text), difficulty, system)

    @property
    def key(self) -> str:
        """What copies of a problem share, in any file. The id names only one spelling's prompt."""
        return problem_key(self.text)

    @property
    def name(self) -> str:
        """For messages; it need not be unique."""
        return f"The problem {self.text[:40]!r}"
