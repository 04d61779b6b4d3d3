"""Mathematics: a boxed answer, which is right if it has the gold's value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinktrim.grading import Grader, Verdict
from thinktrim.grading.answers import final_answer
from thinktrim.grading.boxes import BOX, FINAL_ANSWER, last_box, read_box
from thinktrim.grading.locales import answer_in
from thinktrim.grading.tags import CLOSE
from thinktrim.tasks.task import Task

FIRST_INSTRUCTION = (
    "Let's think step by step and output the final answer within \\boxed{}."  # 0.1.0's
)
AFTER_HASHES = re.compile(r"####([^#\n]*)\Z")
CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")
AFTER_ANSWER = re.compile(r"[^\n]*?(\.(?=\s)|(?=\n))(\s*(\\\]|\$\$))?")  # to its sentence's end
RESTATING_CHARACTERS = 120  # with more than this between two boxes, there may be reasoning


@dataclass(frozen=True, kw_only=True)
class Math(Task):
    name = "math"
    lead = FINAL_ANSWER
    before_instruction = " "
    instruction: str = FIRST_INSTRUCTION

    def gold(self, cell: Any) -> str:
        return str(cell)

    def is_complete(self, forced: str) -> bool:
        return forced.count("}") >= forced.count("{")

    def extract(self, reply: str) -> str | None:
        return answer_in(self.language, reply) if self.language else final_answer(reply)

    def state(self, answer: str) -> str:
        return f"{self.lead.lstrip()}{answer}}}"

    def is_answered(self, reply: str) -> bool:
        return last_box(reply) is not None

    def compare(self, pairs: Sequence[tuple[str, str]], grader: Grader) -> list[Verdict]:
        return grader.compare(pairs)

    def answering_once(self, solution: str) -> str:
        """If the reply ends by boxing the same answer several times, cuts it after the first."""
        starts = list(BOX.finditer(solution, solution.find(CLOSE) + 1))
        end, stop, final = len(solution), len(solution), None
        for start in reversed(starts):
            content, after = read_box(solution[start.end() : stop])
            if final is not None:
                sentence = len(after) <= RESTATING_CHARACTERS and AFTER_ANSWER.match(after)
                if content != final or not sentence:
                    break
                end = stop - len(after) + sentence.end()
            final, stop = content or None, start.start()
        return solution[:end]


def marked_answer(solution: str) -> str | None:
    """What a worked solution boxes last, or puts after `####`. None if it has no such mark."""
    if "\\boxed" in solution or "\\fbox" in solution:
        return last_box(solution) or ""
    return marked[1] if (marked := AFTER_HASHES.search(solution)) else None


def without_gsm8k_marks(solution: str) -> str:
    """A solution that ends in `#### 72` gets a box instead, and loses its `<<8*9=72>>` notes."""
    if "\\boxed" in solution or not (marked := AFTER_HASHES.search(solution)):
        return solution
    return CALCULATOR_NOTE.sub("", solution[: marked.start()]) + f"\\boxed{{{marked[1].strip()}}}"
