"""The graded solutions that pairs are made from: a sweep's, or a table's."""

import logging
import re
from dataclasses import dataclass, replace

import pandas as pd

from thinktrim.configs.data import ANSWER_COLUMNS, PROBLEM_COLUMNS, SOLUTION_COLUMNS
from thinktrim.configs.dpo import DpoConfig
from thinktrim.data.hub import typed_path
from thinktrim.data.problems import Problem
from thinktrim.data.problems.reader import read_answers, read_texts
from thinktrim.data.tables import columns_named, find_column, name_rows, read_table
from thinktrim.errors import UserError
from thinktrim.generation.workers.tabulation import grade_rows
from thinktrim.grading import Grader
from thinktrim.grading.boxes import last_box
from thinktrim.models.prompts import INSTRUCTION
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Row, Shards

log = logging.getLogger(__name__)

TEXT_COLUMNS = (("response", "completion", "generation", "output"), "text", SOLUTION_COLUMNS)
VERDICTS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
ASKING = re.compile(rf"{re.escape(INSTRUCTION)}|Think for (maximum )?\d+ tokens\.")


@dataclass(frozen=True)
class Attempt:
    text: str
    correct: bool | None  # None when it could not be graded
    cut: bool  # its thinking was ended for it


type Attempts = dict[Problem, list[Attempt]]


def from_sweep(sweep: RunFolder) -> Attempts:
    shards = Shards(sweep)
    problems = {problem.id: problem for problem in shards.problems()}
    return _by_problem(problems, shards.rollouts().to_dict("records"))


def from_table(config: DpoConfig) -> Attempts:
    table = read_table(typed_path(config.data or ""), ["correct", "completion"])
    asked = find_column(
        table, *PROBLEM_COLUMNS, flag="--problem-column", chosen=config.problem_column
    )
    written = find_column(
        table, *TEXT_COLUMNS, flag="--solution-column", chosen=config.solution_column
    )
    verdicts = _verdicts(table)
    problems: dict[str, Problem] = {}
    rows, blank = [], []
    for number, cell, text, gold, verdict, ended, split in zip(
        table.index,
        read_texts(table, asked),
        table[written],
        _golds(table.drop(columns=written), config.answer_column, needed=None in verdicts),
        verdicts,
        _words(table, "ended"),
        _words(table, "split"),
        strict=True,
    ):
        if not (question := ASKING.sub("", cell or "").strip()):
            blank.append(number)
            continue
        text = text if isinstance(text, str) else ""
        problem = Problem.from_text(question)
        problem = problems.get(problem.id, problem)
        if split in ("validation", "test") and problem.split != "test":
            problem = replace(problem, split=split)
        answer = gold or problem.answer or (last_box(text) if verdict else None)
        problems[problem.id] = replace(problem, answer=answer)
        rows.append({"problem_id": problem.id, "text": text, "correct": verdict, "ended": ended})
    if blank:
        log.warning("%s: left out, with no problem text.", name_rows(table, *blank))

    with Grader() as grader:
        answers = {problem.id: problem.answer for problem in problems.values()}
        grade_rows(grader, [row for row in rows if row["correct"] is None], answers)
    return _by_problem(problems, rows)


def _by_problem(problems: dict[str, Problem], rows: list[Row]) -> Attempts:
    attempts: Attempts = {problems[name]: [] for name in sorted(problems)}
    for row in rows:
        correct = None if row.get("timed_out") else row["correct"]
        cut = row["ended"] in ("budget", "policy", "length", "cut off")
        attempts[problems[row["problem_id"]]].append(Attempt(row["text"], correct, cut))
    return attempts


def _words(table: pd.DataFrame, *names: str) -> list[str | None]:
    """An optional column's cells, in lower case."""
    cells = next((table[name] for name in columns_named(table, *names)), [None] * len(table))
    return [None if cell is None else str(cell).strip().lower() for cell in cells]


def _verdicts(table: pd.DataFrame) -> list[bool | None]:
    verdicts = []
    for number, word in zip(table.index, _words(table, "correct", "is_correct"), strict=True):
        verdicts.append(VERDICTS.get(str(word).removesuffix(".0")))
        if word is not None and verdicts[-1] is None:
            raise UserError(
                f"{name_rows(table, number)}: `correct` is {word[:40]!r}; write true or false."
            )
    return verdicts


def _golds(table: pd.DataFrame, chosen: str | None, needed: bool) -> list[str | None]:
    try:
        column = find_column(table, *ANSWER_COLUMNS, flag="--answer-column", chosen=chosen)
    except UserError:
        if needed or chosen:
            raise
        return [None] * len(table)
    return read_answers(table, column)
