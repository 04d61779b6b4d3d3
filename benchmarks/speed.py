"""Times each feature beside the best stock way to do its work, and prints a line of JSON for each.

Sweeps and evaluation are timed as whole commands, each side a process from start to exit:
`whole_seconds`. `seconds` leaves out the start-up, and keeps the grading and the writing. On a GPU
the weights are random. A stock engine compiles its model the first time, so keep `--models` and
run twice to see its usual start-up. The other features have modules of their own, which this runs.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.processes import measure
from benchmarks.random_models import FOR_TIMING, random_model
from thinktrim.configs.sweep import BUDGETS, OVERRUN_SHARE, OVERRUN_TOKENS
from thinktrim.engines import has_gpu
from thinktrim.store.folders import MANIFEST

CPU_MODEL, CPU_BUDGETS = "HuggingFaceTB/SmolLM2-135M-Instruct", (24, 48, 72, 96, 120)
# Random weights always overrun a length that is asked for. These end where the default budgets do.
ASKED = [min(round(b / (1 + OVERRUN_SHARE)), max(b - OVERRUN_TOKENS, b // 2)) for b in BUDGETS]


@dataclass(frozen=True)
class Work:
    model: str
    problems: int  # the usual number
    ours: tuple[object, ...]
    stock: tuple[object, ...]
    uneven: bool = False


FORCED, PROMPTED = (
    ("sweep", "--budgets", *BUDGETS),
    ("sweep", "--control", "prompted", "--budgets", *ASKED),
)
STOCK_SWEEP = ("sweep_on_vllm", "--budgets", *BUDGETS)
WORKS = {
    "forced": Work("r1-1.5b", 256, FORCED, STOCK_SWEEP),
    "prompted": Work("r1-1.5b", 256, PROMPTED, STOCK_SWEEP),
    "forced-uneven": Work("r1-1.5b", 256, FORCED, STOCK_SWEEP, uneven=True),
    "prompted-uneven": Work("r1-1.5b", 256, PROMPTED, STOCK_SWEEP, uneven=True),
    "afrimgsm": Work("qwen3-1.7b", 250, ("evaluate", "afrimgsm"), ("afrimgsm",), uneven=True),
    "cpu": Work(
        CPU_MODEL,
        64,
        ("sweep", "--budgets", *CPU_BUDGETS),
        ("sweep_on_cpu", "--budgets", *CPU_BUDGETS),
    ),
}
MODULES = ("dpo", "distill")
FACTS = ("seconds", "labelling_seconds", "tokens", "engines")
MISTAKES = {
    "help": ["--help"],
    "flag": ["sweep", "--modle", "m"],
    "path": ["run", "--data", "x.csv"],
}


@cache  # forced and prompted sweeps have the same stock side
def run(module: str, *arguments: object, uneven: bool) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        whole = measure(".", module, *arguments, "--out", out)
        facts = json.loads(Path(out, MANIFEST).read_text())["facts"]
    return whole | {name: facts[name] for name in FACTS if name in facts}


def compare(work: Work, scale: float, given: argparse.Namespace) -> dict[str, Any]:
    model, count = work.model, round(work.problems * scale)
    if model in FOR_TIMING:
        model = str(folder := random_model(given.models, model))
        FOR_TIMING[work.model]["ending"].use(folder, work.uneven)
    inputs = "--model", model, "--data", given.data, "--limit", count
    ours = run("thinktrim", *work.ours, *inputs, *given.flags, uneven=work.uneven)
    result = {"problems": count, "thinktrim": ours}
    if scale <= given.stock_up_to:
        print(json.dumps(result), file=sys.stderr)
        stock = run("benchmarks.stock", *work.stock, *inputs, uneven=work.uneven)
        ratios = {name: stock[name] / ours[name] for name in ("seconds", "whole_seconds")}
        result |= {"stock": stock, "ratios": ratios}
    return result


def seconds_to_answer(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "thinktrim", *arguments], capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    names = ["help", *WORKS, *MODULES]
    usual = [name for name in names if name != "cpu"] if has_gpu() else ["help", "cpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("works", nargs="*", choices=names, help="all that suit this machine")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1, 10])
    parser.add_argument(
        "--stock-up-to", type=float, default=10, help="a scale; it is the slow side"
    )
    parser.add_argument("--data", default="demo", help="a file of problems")
    parser.add_argument("--models", type=Path, help="where to keep the random models")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="for thinktrim")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        given.models = (given.models or Path(scratch)).absolute()
        for name in given.works or usual:
            if name in MODULES:
                kept = [] if name == "dpo" else ["--models", given.models]
                subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *kept], check=True)
            elif name == "help":
                seconds = {kind: seconds_to_answer(typed) for kind, typed in MISTAKES.items()}
                print(json.dumps({"work": name, "seconds": seconds}), flush=True)
            else:
                for scale in given.scales:
                    result = compare(WORKS[name], scale, given)
                    print(json.dumps({"work": name} | result), flush=True)


if __name__ == "__main__":
    main()
