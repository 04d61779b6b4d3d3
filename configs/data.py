"""Where problems come from."""

from dataclasses import dataclass
from math import inf

from thinktrim.configs.options import Config, option

DEMO_DATA = "demo"
DEMO_PROBLEMS = 2000
SPLIT_PERCENT = {"train": 70, "test": 20, "validation": 10}

TABLE_SUFFIXES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx")
MAX_FILE_BYTES = 2 * 2**30  # on disk, and again once unpacked
MAX_WORKBOOK_BYTES = 128 * 2**20  # unpacked; XML takes many times its size to parse
MAX_ROWS = 2_000_000
MAX_CELLS = 50_000_000
MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 32

# Column names, best first. The names of one group are equally good, so two of them are ambiguous.
PROBLEM_COLUMNS = (
    ("problem", "question", "problem_text", "question_text", "problem_statement"),
    ("prompt", "query", "instruction", "input"),
    ("text",),
)
SOLUTION_COLUMNS = ("solution", "worked_solution", "reference_solution")
ANSWER_COLUMNS = (
    ("answer_number",),  # the MGSM family keeps a worked solution, or nothing, in `answer`
    ("answer", "answers", "final_answer", "correct_answer", "expected_answer", "reference_answer"),
    ("gold", "gold_answer", "gt_answer", "ground_truth", "reward_model.ground_truth"),
    ("target", "label"),
    SOLUTION_COLUMNS,
)
LEVEL_COLUMNS = ("level", "difficulty")
NAMED_LEVELS = ("low", "medium", "high", "top")
TOTAL_LABELS = ("Total", "TOTAL")  # a spreadsheet's sum, under the last row


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    data: str | None = option(None, "problems: a file, a folder of files, a hub name or `demo`")
    problem_column: str | None = option(None, "the column that holds the problems")
    answer_column: str | None = option(None, "the column that holds the answers")
    limit: int | None = option(None, "use only this many problems", within=(1, inf))


@dataclass(frozen=True, kw_only=True)
class ProblemsConfig(DataConfig):
    """Print a file of problems as it was understood."""

    data: str = option(help="a file, a folder of files, a hub name or `demo`", positional=True)
