"""The prompts under which one completion is scored."""

from dataclasses import dataclass
from typing import Self

from thinktrim.configs.languages import Language
from thinktrim.models.prompts import Prompter


@dataclass(frozen=True)
class Views:
    student: list[int]  # for p with the adapter, and for r without it
    with_solution: list[int]  # for q+
    without_solution: list[int]  # for q-

    @classmethod
    def of(
        cls, prompter: Prompter, language: Language, problem: str, english: str, solution: str
    ) -> Self:
        twin = f"{language.english_problem}\n{english}"
        worked = f"{language.english_solution}\n{solution}"
        return cls(
            ask(prompter, language, problem),
            ask(prompter, language, problem, twin, worked),
            ask(prompter, language, problem, twin),
        )


def ask(prompter: Prompter, language: Language, *paragraphs: str) -> list[int]:
    """Every prompt ends alike, in training and in evaluation."""
    return prompter.chat("\n\n".join([*paragraphs, language.instruction]), language.opening)
