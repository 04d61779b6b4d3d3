"""`thinktrim grade`: adds `correct` to a table of responses, or hands a run over to `regrade`."""

import logging
from itertools import chain
from typing import Any

import pandas as pd

from thinktrim.configs.data import ANSWER_COLUMNS, TOTAL_LABELS
from thinktrim.configs.grade import RESPONSE_COLUMNS, GradeConfig
from thinktrim.data.problems.reader import read_answers
from thinktrim.data.tables import (
    columns_named,
    find_column,
    name_rows,
    read_table,
    table_suffix,
    write_table,
)
from thinktrim.errors import UserError
from thinktrim.generation.workers.tabulation import grade_rows
from thinktrim.grading import Grader
from thinktrim.stages.regrade import regrade

log = logging.getLogger(__name__)


def main(config: GradeConfig) -> None:
    with Grader() as grader:
        verdicts = (regrade if config.source.is_dir() else grade_table)(config, grader)
    graded = verdicts.dropna(subset="correct")
    print(
        f"{graded['correct'].sum():,} of {len(graded):,} right;"
        f" {graded['timed_out'].sum():,} timed out and count as wrong. Wrote {config.out}"
    )


def grade_table(config: GradeConfig, grader: Grader) -> pd.DataFrame:
    """Returns each row's `correct` and `timed_out`."""
    table_suffix(config.out)
    chosen = config.response_column, config.answer_column
    table = read_table(config.source, [*chain(*RESPONSE_COLUMNS), *chosen])
    response, answer = _columns(table, config)

    golds = dict(zip(table.index, read_answers(table, answer), strict=True))
    if not any(golds.values()):
        raise UserError(
            f"{config.source} has no usable answer in {answer!r}; pick another --answer-column."
        )
    texts, endings = _responses(table, response), table.get("ended", {})
    rows = [{"problem_id": n, "text": texts[n], "ended": endings.get(n)} for n in table.index]
    log.info("Grading %r against %r.", response, answer)
    grade_rows(grader, rows, golds)
    verdicts = pd.DataFrame(rows, table.index, ["correct", "timed_out"]).astype("boolean")

    for faulty, fate in [
        (verdicts["correct"].isna(), "not graded, with no usable answer"),
        (verdicts["correct"].notna() & (texts == ""), "wrong, with no response"),
        (verdicts["timed_out"], "timed out"),
        (texts.isin(TOTAL_LABELS), "counted as a response; if it is a sum of the rest, delete it"),
    ]:
        if faulty.any():
            log.warning("%s: %s.", name_rows(table, *table[faulty].index), fate)
    write_table(_without_correct(table).assign(correct=verdicts["correct"]), config.out)
    return verdicts


def _columns(table: pd.DataFrame, config: GradeConfig) -> tuple[str, str]:
    """`solution` may be either of the two, but never both: it would always be right."""
    answer = find_column(
        table, *ANSWER_COLUMNS, flag="--answer-column", chosen=config.answer_column
    )
    response = find_column(
        table, *RESPONSE_COLUMNS, flag="--response-column", chosen=config.response_column
    )
    if response == answer:
        raise UserError(
            f"{answer!r} of {config.source} would be graded against itself;"
            " pick the two columns with --response-column and --answer-column."
        )
    return response, answer


def _responses(table: pd.DataFrame, column: str) -> pd.Series:
    """Text goes to the grader whole. A number or a list is read as it would be as an answer."""
    cells = pd.Series(map(_reply, table[column]), table.index, dtype=object)
    others = table[[not isinstance(cell, str) for cell in cells]]
    cells.loc[others.index] = [text or "" for text in read_answers(others, column)]
    return cells


def _reply(cell: Any) -> Any:
    """A chat stands for its last turn, and a list of one for its member."""
    if isinstance(cell, list) and cell and (len(cell) == 1 or isinstance(cell[-1], dict)):
        cell = cell[-1]
    is_reply = isinstance(cell, dict) and cell.get("role") == "assistant"
    return cell.get("content") if is_reply else cell


def _without_correct(table: pd.DataFrame) -> pd.DataFrame:
    for column in columns_named(table, "correct"):
        name = column
        while name in table:
            name = f"previous_{name}"
        log.warning("The table's own column %r is kept as %r.", column, name)
        table = table.rename(columns={column: name})
    return table
