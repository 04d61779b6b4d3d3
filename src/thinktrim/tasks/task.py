"""What every task says: how to ask, how to force an answer, and how to read and compare one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from thinktrim.configs.sweep import ANSWER_TOKENS
from thinktrim.grading import Grader, Verdict
from thinktrim.grading.tags import after_thinking
from thinktrim.grading.user_grader import UserGrader


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    name: ClassVar[str]
    lead: ClassVar[str]  # written to force an answer; its last character starts the answer
    answer_tokens: ClassVar[int] = ANSWER_TOKENS  # the limit; 0 if the answer is the whole reply
    before_instruction: ClassVar[str] = "\n\n"

    instruction: str
    system: str | None = None
    grader: UserGrader | None = None  # with one, a problem's gold is its row, as JSON
    language: str | None = None  # the ISO 639-1 code of the replies', where one is asked for

    @abstractmethod
    def gold(self, cell: Any) -> str:
        """The gold answer in a cell of the answer column. Raises UserError if it does not fit."""

    @abstractmethod
    def is_complete(self, forced: str) -> bool:
        """Whether a forced answer, from its opening character on, has ended."""

    @abstractmethod
    def extract(self, reply: str) -> str | None:
        """The answer that a reply commits to."""

    @abstractmethod
    def state(self, answer: str) -> str:
        """A reply that gives only this answer."""

    def reply(self, text: str) -> str:
        """What follows the thinking, in a solution's text."""
        return after_thinking(text)

    def is_answered(self, reply: str) -> bool:
        """If not, the model is asked for its answer."""
        return self.extract(reply) is not None

    def matches(self, answer: str, gold: str) -> bool:
        return answer == gold

    def compare(self, pairs: Sequence[tuple[str, str]], grader: Grader) -> list[Verdict]:
        """Each answer with a gold, or with another answer. `grader` has workers for algebra."""
        return [Verdict(self.matches(answer, gold)) for answer, gold in pairs]

    def answering_once(self, solution: str) -> str:
        """Without the repeats of its final answer, which a model should not be taught."""
        return solution

    @property
    def is_short(self) -> bool:
        """Whether answers are short enough for trial answers, which may be discarded."""
        return self.answer_tokens > 0

    def system_message(self, own: str | None) -> str:
        """The task's, then a problem's own."""
        return "\n\n".join(dict.fromkeys(filter(None, [self.system, own])))

    def ask(self, problem: str) -> str:
        return self.before_instruction.join(filter(None, [problem, self.instruction]))

    @property
    def settings(self) -> dict[str, Any]:
        """What a run records. Nothing in it can make a grader run."""
        return {
            "task": self.name,
            "instruction": self.instruction,
            "system": self.system,
            "grader": self.grader and self.grader.identity,
        }
