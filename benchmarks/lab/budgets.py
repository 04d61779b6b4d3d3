"""The budget policies on the laboratory reasoner."""

import json
from pathlib import Path

from benchmarks.commands import thinktrim
from benchmarks.lab.reasoner import english_lab

PROBLEMS = 2000
BUDGETS = (*range(4, 33, 2), 48, 64, 128)  # close together, to give fixed budgets their best chance


def study(seed: int, folder: Path) -> dict[str, dict[str, float]]:
    model, problems = english_lab(folder, seed, PROBLEMS)
    thinktrim(
        *("run", "--model", model, "--data", problems, "--out", folder / "run", "--seed", seed),
        *("--budgets", *BUDGETS, "--every", 2, "--batch-size", 512, "--max-accuracy-loss", 0.01),
    )
    scores = scores_of(folder / "run")
    base, dynamic = next(iter(scores.values())), scores["Dynamic policy"]
    fixed = [base, *(score for name, score in scores.items() if name.startswith("Fixed"))]
    matching = [
        arm for arm in fixed if arm["accuracy"] >= min(dynamic["accuracy"], base["accuracy"])
    ]
    return {
        "base": base,
        "fixed": min(matching, key=lambda arm: arm["tokens"]),
        "static": scores["Static policy"],
        "dynamic": dynamic,
    }


def scores_of(run: Path) -> dict[str, dict[str, float]]:
    """The arms by name. The first is the full budget."""
    (data_set,) = json.loads((run / "summary.json").read_text())["data_sets"]
    return {
        arm["name"]: {key: arm[key]["value"] for key in ("accuracy", "tokens")}
        for arm in data_set["arms"]
    }
