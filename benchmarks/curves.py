"""Scores the static policy on published curves of R1-Distill-1.5B on GSM8K.

python -m benchmarks.curves FOLDER, where FOLDER holds the two Parquet files made from
github.com/brownkat6/reasoning-scheduling. The score is accuracy as the price varies, averaged over
mean budgets of 32, 48, ... 224 tokens.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.commands import thinktrim

BUDGETS = np.arange(16, 257, 16)


def published_curves(folder: Path) -> pd.DataFrame:
    states = pd.read_parquet(folder / "gsm8k_r1_distill_1.5b_hidden_states.parquet")
    labels = pd.read_parquet(folder / "gsm8k_r1_distill_1.5b_early_stop.parquet")
    rows = states.merge(labels.drop(columns="split"), on="question_id")
    return pd.DataFrame(
        {
            "problem_id": rows["question_id"],
            "state": rows["hidden_state"],
            "budgets": [BUDGETS] * len(rows),
            "accuracy": rows["early_stop_correct_proportions"],
            "split": rows["split"],
        }
    )


def frontier_score(choices: list[np.ndarray], truth: np.ndarray) -> float:
    points = sorted((BUDGETS[c].mean(), truth[np.arange(len(c)), c].mean()) for c in choices)
    tokens, accuracy = np.transpose(points)
    return float(np.interp(BUDGETS[1:-2], tokens, accuracy).mean())


def priced_score(chances: np.ndarray, truth: np.ndarray) -> float:
    prices = [-1, 0, *np.geomspace(1e-6, 0.1, 300)]
    return frontier_score([(chances - price * BUDGETS).argmax(1) for price in prices], truth)


def threshold_score(chances: np.ndarray, truth: np.ndarray) -> float:
    last = BUDGETS[-1] == BUDGETS
    return frontier_score([((chances > t) | last).argmax(1) for t in np.linspace(0, 1, 201)], truth)


def measure(curves: pd.DataFrame, split: str, *flags: object) -> dict[str, float]:
    """Training rows are forecast by the members that left them out, so they serve for tuning."""
    with TemporaryDirectory() as scratch:
        curves.to_parquet(path := Path(scratch, "curves.parquet"))
        thinktrim("fit", "--curves", path, "--out", scratch, *flags)
        rows = pd.read_parquet(Path(scratch, "predictions.parquet"))[curves["split"] == split]
    chances, truth = np.stack(rows["predicted"]), np.stack(curves["accuracy"][rows.index])
    chosen = truth[np.arange(len(rows)), BUDGETS.searchsorted(rows["budget"])]
    fixed = [np.full(len(rows), column) for column in range(len(BUDGETS))]
    return {
        "priced": priced_score(chances, truth),
        "threshold": threshold_score(chances, truth),
        "fixed": frontier_score(fixed, truth),
        "oracle": priced_score(truth, truth),
        "brier": float(((chances - truth) ** 2).mean()),
        "default_policy_tokens": float(rows["budget"].mean()),
        "default_policy_loss": float((truth[:, -1] - chosen).mean()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=["train", "test"], default="test")
    arguments, flags = parser.parse_known_args()
    print(json.dumps(measure(published_curves(arguments.folder), arguments.split, *flags)))
