"""Grade responses against gold answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from thinktrim.grading.boxes import last_box


@dataclass(frozen=True)
class Verdict:
    correct: bool
    timed_out: bool = False


class Grader:
    def grade(self, pairs: Iterable[tuple[str, str]]) -> list[Verdict]:
        """Return a verdict for each (response, gold) pair."""
        return [Verdict(_answer(response) == gold.replace(",", "")) for response, gold in pairs]

    def close(self) -> None:
        """Stop the workers."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _answer(response: str) -> str:
    reply = response.rpartition("</think>")[2]
    return (last_box(reply) or reply).strip().replace(",", "")
