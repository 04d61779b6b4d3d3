"""Turns outcomes into graded Arrow tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from thinktrim.generation.jobs import Key, Outcome
from thinktrim.generation.thinking import Solution
from thinktrim.grading import Grader
from thinktrim.grading.boxes import last_box
from thinktrim.models.prompts import Prompter
from thinktrim.store.rollouts import Row, rollouts_table, states_table


@dataclass(frozen=True)
class Batch:
    """Every row of some finished tasks."""

    keys: list[Key]
    rollouts: pa.Table
    states: pa.Table | None
    tokens: int
    timeouts: int


def tabulate(outcomes: Sequence[Outcome], tokens: int, prompter: Prompter, grader: Grader) -> Batch:
    rollouts, states = list[Row](), list[Row]()
    for outcome in outcomes:
        problem = outcome.task.problem
        key = {"problem_id": problem.id, "sample": outcome.task.sample}
        about = {"split": problem.split, "difficulty": problem.difficulty}
        for budget, solution in outcome.solutions.items():
            rollouts.append(key | about | {"budget": budget} | _describe(solution))
        for stop in outcome.stops:
            states.append(key | {"position": stop.position, "state": stop.state})
            if stop.solution is not None:
                states[-1] |= _describe(stop.solution, stop.position)
    solved = [row for row in rollouts + states if "ids" in row]
    texts = prompter.decode_all(row.pop("ids") for row in solved)
    for row, text in zip(solved, texts, strict=True):
        row["text"] = text
    for row in rollouts:
        row["prediction"] = None if row["ended"] == "cut off" else last_box(row["text"])
    answers = {outcome.task.problem.id: outcome.task.problem.answer for outcome in outcomes}
    timeouts = grade_rows(grader, rollouts + states, answers)
    keys = [outcome.task.key for outcome in outcomes]
    tables = rollouts_table(rollouts), states_table(states) if states else None
    return Batch(keys, *tables, tokens, timeouts)


def _describe(solution: Solution, skipped: int = 0) -> Row:
    return {
        "ids": solution.ids[skipped:],
        "thinking_tokens": solution.thinking_tokens,
        "total_tokens": solution.total_tokens,
        "ended": solution.ended,
    }


def grade_rows(grader: Grader, rows: list[Row], answers: dict[str, str | None]) -> int:
    """Sets `correct` on each row that has a text and a gold. Returns how many timed out."""
    gradable = [
        (row, gold)
        for row in rows
        if row.get("text") is not None and (gold := answers[row["problem_id"]]) is not None
    ]
    # Thinking that was cut off has no answer, whatever it boxed on the way.
    pairs = (("" if row.get("ended") == "cut off" else row["text"], gold) for row, gold in gradable)
    verdicts = grader.grade(pairs)
    for (row, _), verdict in zip(gradable, verdicts, strict=True):
        row.update(correct=verdict.correct, timed_out=verdict.timed_out)
    return sum(verdict.timed_out for verdict in verdicts)
