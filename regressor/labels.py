"""What the policies learn from, read from a sweep or from a file of curves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from thinktrim.configs.fit import MAX_CURVE_VALUES
from thinktrim.data.problems import split_of
from thinktrim.data.tables.parquet import measure_parquet
from thinktrim.errors import UserError, first_line
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Shards

SPLIT_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"}


@dataclass(frozen=True)
class Curves:
    """A row a problem, and a column a budget, smallest first."""

    problem_ids: np.ndarray
    splits: np.ndarray
    states: np.ndarray
    budgets: list[int]
    accuracy: np.ndarray
    tokens: np.ndarray


@dataclass(frozen=True)
class Traces:
    """A row a trace, and a column a place to stop. The last column is never stopping."""

    problems: np.ndarray  # each trace's row in the curves
    correct: np.ndarray
    tokens: np.ndarray
    # The places that traces really reached, each with its state:
    trace: np.ndarray
    column: np.ndarray
    states: np.ndarray


def read_sweep(folder: RunFolder) -> tuple[Curves, Traces]:
    shards, budgets = Shards(folder), folder.settings["budgets"]
    rollouts = shards.rollouts(
        ["problem_id", "sample", "budget", "split", "correct", "total_tokens"]
    )
    by_budget = rollouts.groupby(["problem_id", "budget"])
    accuracy = by_budget["correct"].mean().unstack()
    problem_ids = accuracy.index

    stops = shards.stops().sort_values(["problem_id", "sample", "position"])
    first = stops[stops["position"] == 0].drop_duplicates("problem_id")
    stops = stops[stops["position"] > 0]
    states = shards.vectors(np.concatenate([first.index, stops.index]))
    curves = Curves(
        problem_ids.to_numpy(),
        rollouts.groupby("problem_id")["split"].first().to_numpy(),
        states[: len(first)],
        budgets,
        accuracy.to_numpy(np.float32),
        by_budget["total_tokens"].mean().unstack().to_numpy(np.float32),
    )

    full = rollouts[rollouts["budget"] == budgets[-1]].set_index(["problem_id", "sample"])
    trace = full.index.get_indexer(pd.MultiIndex.from_frame(stops[["problem_id", "sample"]]))
    column = stops["position"].to_numpy() // folder.settings["every"] - 1

    def table(name: str) -> np.ndarray:
        values = np.tile(full[[name]].to_numpy(np.float32), column.max(initial=-1) + 2)
        values[trace, column] = stops[name]
        return values

    problems = problem_ids.get_indexer(full.index.get_level_values(0))
    outcomes = table("correct"), table("total_tokens")
    return curves, Traces(problems, *outcomes, trace, column, states[len(first) :])


def read_curves(path: Path) -> Curves:
    try:
        measure_parquet(path, MAX_CURVE_VALUES)
        frame = pd.read_parquet(path).rename(columns=lambda name: name.strip().lower())
    except UserError as error:
        raise UserError(f"{path} {error}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not Parquet ({first_line(error)}); save it so.") from error
    if missing := {"problem_id", "state", "budgets", "accuracy"} - set(frame):
        raise UserError(f"{path} has {', '.join(frame)}; add {' and '.join(sorted(missing))}.")
    if frame.empty:
        raise UserError(f"{path} has no rows; give it a row for each problem.")

    def refuse(bad: np.ndarray | pd.Series, fault: str) -> None:
        if bad.any():
            problem = frame["problem_id"].iloc[np.argmax(bad)]
            raise UserError(f"{path}: problem {problem} has {fault}; mend or remove its row.")

    def matrix(name: str) -> np.ndarray:
        sizes = frame[name].map(np.size)
        refuse(sizes != sizes.mode()[0], f"a list of another length than the rest in `{name}`")
        try:
            values = np.array(frame[name].tolist(), np.float32).reshape(len(frame), -1)
        except (TypeError, ValueError):
            raise UserError(f"{path}: `{name}` is not lists of numbers; save it so.") from None
        refuse(~np.isfinite(values).all(1), f"a missing or infinite value in `{name}`")
        return values

    refuse(frame["problem_id"].duplicated(), "more than one row")
    states, budgets, accuracy = matrix("state"), matrix("budgets"), matrix("accuracy")
    if accuracy.shape != budgets.shape:
        raise UserError(f"{path}: `accuracy` and `budgets` differ in length; give one for each.")
    order = budgets.argsort(1)
    budgets, accuracy = (np.take_along_axis(values, order, 1) for values in (budgets, accuracy))
    refuse((budgets != budgets[0]).any(1), "other budgets than the first row")
    refuse((np.diff(budgets, prepend=-1) <= 0).any(1), "a repeated or negative budget")
    refuse(((accuracy < 0) | (accuracy > 1)).any(1), "an accuracy outside 0 to 1")

    if "split" in frame:
        splits = frame["split"].astype(str).str.strip().str.lower().replace(SPLIT_NAMES)
        refuse(
            ~splits.isin(["train", "validation", "test"]), "no split of train, validation or test"
        )
    else:
        splits = frame["problem_id"].astype(str).map(split_of)
    listed = budgets[0].astype(int).tolist()
    return Curves(
        frame["problem_id"].to_numpy(), splits.to_numpy(), states, listed, accuracy, budgets
    )
