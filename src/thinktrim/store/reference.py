"""A sweep's full thinking, which every promise is made against."""

import numpy as np
import pandas as pd

from thinktrim.metrics import by_problem
from thinktrim.store.checkpoints import TRACE
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Shards

LENGTH_BINS, SHIFT_STANDARD_ERRORS = 4, 3


def full_thinking(sweep: RunFolder) -> pd.DataFrame:
    """Each problem's `accuracy` and `tokens` at the largest budget, and any `importance`."""
    wanted = ["budget", "split", "correct", "thinking_tokens", "total_tokens"]
    full = Shards(sweep).full_rollouts([*TRACE, *wanted])
    scores, importance = by_problem(full), importance_of(full)
    return scores if importance is None else scores.assign(importance=importance)


def importance_of(full: pd.DataFrame) -> np.ndarray | None:
    each = full.groupby("problem_id").agg({"split": "first", "thinking_tokens": "mean"})
    return importance_weights(
        each["thinking_tokens"].to_numpy(), each["split"].eq("test").to_numpy()
    )


def importance_weights(lengths: np.ndarray, is_test: np.ndarray) -> np.ndarray | None:
    """Weights that give the other problems the test problems' mix of lengths, if that differs.

    A test set that was not drawn at random may be harder, and hard problems lose more by a stop.
    """
    test, rest = lengths[is_test], lengths[~is_test]
    if min(len(test), len(rest)) < LENGTH_BINS:
        return None
    error = lengths.std() * np.sqrt(1 / len(test) + 1 / len(rest))
    if abs(test.mean() - rest.mean()) <= SHIFT_STANDARD_ERRORS * error:
        return None
    bins = np.quantile(rest, np.arange(1, LENGTH_BINS) / LENGTH_BINS).searchsorted(lengths)
    wanted, found = (
        np.bincount(bins[s], minlength=LENGTH_BINS) / s.sum() for s in (is_test, ~is_test)
    )
    return wanted[bins] / found[bins].clip(1 / len(rest))
