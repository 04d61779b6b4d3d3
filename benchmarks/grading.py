"""Compare the grader with stock math-verify on labelled answers.

    python -m benchmarks.grading labelled_answers.parquet

The table needs the columns subset, problem, gold, response, response_kind and correct.
"""

import argparse
import hashlib
import logging
from collections.abc import Callable

import pandas as pd
import psutil

from thinktrim.grading import Grader

UNDISPUTED = ["odyssey", "omni_judged", "qwen_math"]


type Marks = tuple[list[bool], float]  # the verdicts, and the CPU clock when the last one came


def cpu_clock() -> float:
    """CPU seconds of this process and its live workers; other jobs do not move it."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children(recursive=True)])


def thinktrim(rows: pd.DataFrame) -> Marks:
    with Grader(workers=1) as grader:  # one worker, as math-verify has one core
        verdicts = grader.grade(zip(rows.response, rows.gold, strict=True))
        end = cpu_clock()
    print(f"thinktrim timed out on {sum(verdict.timed_out for verdict in verdicts)} rows")
    return [verdict.correct for verdict in verdicts], end


def math_verify(rows: pd.DataFrame) -> Marks:
    from math_verify import parse, verify  # start-up counts on both sides

    def as_latex(answer: str) -> str:
        return answer if "$" in answer or r"\boxed" in answer else f"${answer}$"

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    responses = rows.response.where(rows.response_kind == "tail", rows.response.map(as_latex))
    pairs = zip(rows.gold.map(as_latex), responses, strict=True)
    return [verify(parse(gold), parse(response)) for gold, response in pairs], cpu_clock()


def measure(grade: Callable[[pd.DataFrame], Marks], rows: pd.DataFrame) -> pd.DataFrame:
    start = cpu_clock()
    accepted, end = grade(rows)
    rows = rows.assign(accepted=accepted)
    print(f"{grade.__name__}: {len(rows) / (end - start):.0f} rows a CPU second")
    parts = [("all", rows), *rows.groupby(rows.problem.map(half)), *rows.groupby("subset")]
    return pd.DataFrame([score(part) for _, part in parts], index=[name for name, _ in parts])


def score(rows: pd.DataFrame) -> dict[str, float]:
    return {
        "rows": len(rows),
        "agreement %": round(100 * (rows.accepted == rows.correct).mean(), 1),
        "false accepts": (rows.accepted & ~rows.correct).sum(),
    }


def half(problem: str) -> str:
    """The grader's rules are written from the development half first."""
    return "held out" if hashlib.sha256(problem.encode()).digest()[0] % 2 else "development"


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the grader with stock math-verify.")
    parser.add_argument("file", help="a Parquet table of labelled answers")
    parser.add_argument("--subsets", nargs="+", default=UNDISPUTED)
    arguments = parser.parse_args()
    rows = pd.read_parquet(arguments.file)
    rows = rows[rows.subset.isin(arguments.subsets)]
    scores = {grade.__name__: measure(grade, rows) for grade in (thinktrim, math_verify)}
    print(pd.concat(scores, axis="columns").to_string())


if __name__ == "__main__":
    main()
