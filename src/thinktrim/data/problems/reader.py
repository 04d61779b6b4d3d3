"""From tables to problems: which columns to use, and which rows to leave out."""

import logging
import re
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from thinktrim.configs.data import (
    ANSWER_COLUMNS,
    LEVEL_COLUMNS,
    PROBLEM_COLUMNS,
    SOLUTION_COLUMNS,
    TOTAL_LABELS,
    DataConfig,
)
from thinktrim.data.problems.cells import gold_answer, level_of, named_level, problem_text
from thinktrim.data.problems.problem import Problem
from thinktrim.data.tables import columns_named, find_column, name_rows, read_table, some
from thinktrim.errors import UserError

log = logging.getLogger(__name__)

MOST_FIELDS = 30
# A decimal comma, an accountant's minus, or a word for "missing": each could also be meant as is.
DOUBTFUL = re.compile(r"-?[\d.\s]+,\d\d?|\([\d.]+\)|[\d.,]+-|(?i:nan|n/a|null)")


def read_problems(paths: list[Path], config: DataConfig, need_answers: bool) -> list[Problem]:
    copies: dict[str, list[tuple[str, Problem]]] = {}
    for path in paths:
        repeats = []
        table = _table(path, config)
        for number, problem in _rows(table, config, need_answers):
            if problem.id in copies:
                repeats.append(number)
            copies.setdefault(problem.id, []).append((name_rows(table, number), problem))
        if repeats:
            log.warning("%s: merged with an earlier copy.", name_rows(table, *repeats))
    merged = map(_merge, copies.values())
    problems = [problem for problem in merged if problem.answer or not need_answers]
    if not problems:
        raise UserError(
            f"{config.data} has no usable problems; "
            "pick its columns with --problem-column and --answer-column."
        )
    return problems


def _merge(copies: list[tuple[str, Problem]]) -> Problem:
    answered = [problem for _, problem in copies if problem.answer]
    if len({re.sub(r"[\s$]", "", str(problem.answer)) for problem in answered}) > 1:
        golds = some(f"{problem.answer!r} ({place})" for place, problem in copies)
        log.warning("A problem has answers that differ, so it counts as having none: %s.", golds)
        return replace(answered[0], answer=None)
    return answered[0] if answered else copies[0][1]


def _table(path: Path, config: DataConfig) -> pd.DataFrame:
    """The file, with the fields of its objects as columns too, like `reward_model.ground_truth`."""
    table = read_table(path, [config.problem_column, config.answer_column])
    for column in list(table.columns):
        objects = [cell if isinstance(cell, dict) else {} for cell in table[column]]
        for field in islice(next(filter(None, objects), {}), MOST_FIELDS):
            cells = [each.get(field) for each in objects]
            table[f"{column}.{field}"] = pd.Series(cells, table.index, dtype=object)
    return table


def _rows(table: pd.DataFrame, config: DataConfig, need_answers: bool) -> list[tuple[int, Problem]]:
    problem_column, answer_column = _columns(table, config, need_answers)
    texts = read_texts(table, problem_column)
    answers = read_answers(table, answer_column) if answer_column else [None] * len(table)
    rows = list(zip(table.index, texts, answers, _levels(table), strict=True))

    if blank := [number for number, text, _, _ in rows if not text]:
        log.warning("%s: left out, with no problem text.", name_rows(table, *blank))
    unanswered = [number for number, text, answer, _ in rows if text and not answer]
    if unanswered and answer_column:
        fate = "left out" if need_answers else "kept"
        where = name_rows(table, *unanswered)
        log.warning("%s: %s, with no usable answer in %r.", where, fate, answer_column)
    return [(n, Problem.from_text(text, answer, level)) for n, text, answer, level in rows if text]


def _columns(table: pd.DataFrame, config: DataConfig, need_answers: bool) -> tuple[str, str | None]:
    problem, answer = config.problem_column, config.answer_column
    if len(table.columns) <= 2 and all(map(str.isdigit, table.columns)):
        by_length = sorted(table.columns, key=lambda c: -sum(len(str(x or "")) for x in table[c]))
        problem = problem or next((c for c in by_length if c != answer), None)
        answer = answer or next((c for c in by_length if c != problem), None)
        log.warning(
            "%s has no header; column %s holds the problems.", table.attrs["source"], problem
        )
    problem = find_column(table, *PROBLEM_COLUMNS, flag="--problem-column", chosen=problem)
    if not (need_answers or answer or columns_named(table, *chain(*ANSWER_COLUMNS))):
        return problem, None
    return problem, find_column(table, *ANSWER_COLUMNS, flag="--answer-column", chosen=answer)


def read_texts(table: pd.DataFrame, column: str) -> list[str | None]:
    not_problems = (column, *TOTAL_LABELS)  # joined files repeat their header
    return [None if cell in not_problems else problem_text(cell) for cell in table[column]]


def read_answers(table: pd.DataFrame, column: str) -> list[str | None]:
    worked = column in columns_named(table, *SOLUTION_COLUMNS)
    answers = []
    for number, cell in table[column].items():
        try:
            answers.append(gold_answer(cell, worked=worked))
        except UserError as error:
            raise UserError(f"{name_rows(table, number)}: {error}") from None
    if lists := [n for n, cell in table[column].items() if isinstance(cell, list) and cell[1:]]:
        log.warning("%s: a list is read as one answer of several parts.", name_rows(table, *lists))
    doubtful = [n for n, a in zip(table.index, answers, strict=True) if DOUBTFUL.fullmatch(a or "")]
    if doubtful and Path(table.attrs["source"]).suffix.lower() in (".csv", ".tsv", ".xlsx"):
        where = name_rows(table, *doubtful)
        log.warning("%s: the answer stays as typed; if it is a number, write it as -1.5.", where)
    if all(re.fullmatch(r"-?\d+\.\d+", answer) for answer in answers if answer):
        return [answer and answer.removesuffix(".0") for answer in answers]  # a column of floats
    return answers


def _levels(table: pd.DataFrame) -> list[str | None]:
    if columns := columns_named(table, *LEVEL_COLUMNS):
        return [level_of(cell) for cell in table[columns[0]]]
    of_file = named_level(Path(table.attrs["source"]).stem)
    ids = next((table[column] for column in columns_named(table, "id")), [None] * len(table))
    return [named_level(str(row_id)) or of_file for row_id in ids]
