"""From rows to problems: the copies of a problem become one, with one answer and one split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from thinktrim.data.problems.answers import all_equal
from thinktrim.data.problems.problem import Problem
from thinktrim.data.problems.sameness import problem_key
from thinktrim.data.problems.splits import marked_split
from thinktrim.data.tables import some
from thinktrim.grading import Grader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProblemRow:
    number: int
    place: str  # such as "sums.csv, line 7"
    problem: Problem
    mark: str | None  # the split that the row's own column names


def merge_copies(rows: Sequence[ProblemRow]) -> list[Problem]:
    """Each row's problem. Under another system message it is another prompt, in the same split."""
    keys = [(row.problem.key, problem_key(row.problem.system or "")) for row in rows]
    used = {row.mark for row in rows if row.mark}
    tells_apart = len({row.mark for row in rows}) > 1
    copies: dict[tuple[str, str], list[ProblemRow]] = {}
    marks: dict[str, set[str]] = {}
    for key, row in zip(keys, rows, strict=True):
        copies.setdefault(key, []).append(row)
        if row.mark and tells_apart:
            marks.setdefault(key[0], set()).add(row.mark)

    with Grader() as grader:
        problems = {key: _one_of(own, grader) for key, own in copies.items()}
    for key, problem in problems.items():
        if key[0] in marks:
            problems[key] = replace(problem, split=marked_split(problem.text, marks[key[0]], used))
    return [problems[key] for key in keys]


def _one_of(copies: list[ProblemRow], grader: Grader) -> Problem:
    answered = [row for row in copies if row.problem.answer]
    if all_equal([str(row.problem.answer) for row in answered], grader):
        return (answered or copies)[0].problem
    golds = some(f"{row.problem.answer!r} ({row.place})" for row in answered)
    log.warning("A problem has answers that differ, so it counts as having none: %s.", golds)
    return replace(answered[0].problem, answer=None)
