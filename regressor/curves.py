"""Reads labels that were made elsewhere: a file with a state and a curve for each problem."""

from pathlib import Path

import numpy as np
import pandas as pd

from thinktrim.configs.fit import MAX_CURVE_VALUES
from thinktrim.data.problems import split_of
from thinktrim.data.tables.parquet import measure_parquet
from thinktrim.errors import UserError, first_line
from thinktrim.regressor.labels import Curves

SPLIT_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"}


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
