"""The graded solutions that pairs are made from: a sweep's, or a table's."""

import re
from dataclasses import dataclass, replace

from thinktrim.configs.data import SOLUTION_COLUMNS
from thinktrim.configs.dpo import DpoConfig
from thinktrim.data.hub import typed_path
from thinktrim.data.problems import Problem
from thinktrim.data.problems.cells import verdict_of
from thinktrim.data.problems.copies import ProblemRow, merge_copies
from thinktrim.data.problems.golds import task_for, with_whole_rows
from thinktrim.data.problems.layout import Layout, usable_columns
from thinktrim.data.problems.rows import problem_rows
from thinktrim.data.responses import read_responses
from thinktrim.data.tables import columns_named, find_column, read_cells, read_table
from thinktrim.errors import UserError
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Row, Shards
from thinktrim.tasks import Task
from thinktrim.tasks.judge import Judge

TEXT_COLUMNS = (("response", "completion", "generation", "output"), "text", SOLUTION_COLUMNS)
ASKED_LENGTH = re.compile(r"Think for (maximum )?\d+ tokens\.")


@dataclass(frozen=True)
class Attempt:
    text: str
    correct: bool | None  # None when it could not be graded
    cut: bool  # its thinking was ended for it


type Attempts = dict[Problem, list[Attempt]]


def from_sweep(sweep: RunFolder, every_budget: bool = True) -> Attempts:
    shards = Shards(sweep)
    rollouts = shards.rollouts() if every_budget else shards.full_rollouts()
    return by_problem({p.id: p for p in shards.problems()}, rollouts.to_dict("records"))


def from_table(config: DpoConfig) -> tuple[Task, Attempts]:
    whole = read_table(typed_path(config.data or ""), ["correct", "completion"])
    table = usable_columns(whole, config)
    written = find_column(
        table, *TEXT_COLUMNS, flag="--solution-column", chosen=config.solution_column
    )
    judged = columns_named(table, "correct", "is_correct")
    verdicts = read_cells(table, judged[0], _verdict) if judged else [None] * len(table)
    asked = table.drop(columns=[written, *judged])
    layout = Layout.of(asked, config, need_answers=None in verdicts and not config.grader)
    task = task_for(asked, layout, config)
    prompted = problem_rows(asked, layout, config, task)
    found = [row for each in prompted if (row := _unprompted(each, task))]
    if task.grader:
        found = with_whole_rows(found, whole)
    numbers = [row.number for row in found]
    responses = read_responses(table.loc[numbers], written).to_dict("records")
    verdict_at = dict(zip(table.index, verdicts, strict=True))
    merged = merge_copies(found, task)
    with_golds = {p.id for row, p in zip(found, merged, strict=True) if row.problem.answer}

    problems: dict[str, Problem] = {}
    rows: list[Row] = []
    for row, problem, response in zip(found, merged, responses, strict=True):
        problem, verdict = problems.get(problem.id, problem), verdict_at[row.number]
        if verdict and not problem.answer and problem.id not in with_golds:
            problem = replace(problem, answer=task.extract(task.reply(response["text"])))
        if row.mark in ("validation", "test") and problem.split == "train":
            problem = replace(problem, split=row.mark)  # even where every row has that mark
        problems[problem.id] = problem
        rows.append({"problem_id": problem.id, "correct": verdict, **response})

    with Judge(task) as judge:
        answers = {problem.id: problem.answer for problem in problems.values()}
        judge.grade([row for row in rows if row["correct"] is None], answers)
    return task, by_problem(problems, rows)


def by_problem(problems: dict[str, Problem], rows: list[Row]) -> Attempts:
    attempts: Attempts = {problems[name]: [] for name in sorted(problems)}
    for row in rows:
        correct = None if row.get("timed_out") else row["correct"]
        cut = row["ended"] in ("budget", "policy", "length", "cut off")
        attempts[problems[row["problem_id"]]].append(Attempt(row["text"], correct, cut))
    return attempts


def _unprompted(row: ProblemRow, task: Task) -> ProblemRow | None:
    """Without the words that a prompt adds to its problem."""
    asked = row.problem
    text = ASKED_LENGTH.sub("", asked.text.replace(task.instruction, "")).strip()
    problem = Problem.from_text(text, asked.answer, system=asked.system, history=asked.history)
    return replace(row, problem=problem) if text else None


def _verdict(cell: object) -> bool | None:
    if (verdict := verdict_of(cell)) is None and cell is not None:
        raise UserError(f"`correct` is {str(cell)[:40]!r}; write true or false.")
    return verdict
