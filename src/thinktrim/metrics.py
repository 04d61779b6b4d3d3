"""Scores with bootstrap intervals. Problems are resampled, so a problem's samples stay together."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from thinktrim.configs.fit import CONFIDENCE

RESAMPLES = 2000
RESAMPLES_PAST_BOUND = 400  # so a higher confidence takes more resamples
VALUES_AT_ONCE = 2**16  # resampled, which keeps them in the processor's cache
LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, resampled: np.ndarray) -> "Estimate":
        low, high = np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return cls(float(value), float(low), float(high))

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low)

    def holding_its_value(self) -> "Estimate":
        """Problems that were added only for the interval can move it clear of the value."""
        return Estimate(self.value, min(self.low, self.value), max(self.high, self.value))

    @property
    def differs_from_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def whiskers(self) -> list[list[float]]:
        return [[max(0, self.value - self.low)], [max(0, self.high - self.value)]]


def resampled_means(values: np.ndarray) -> np.ndarray:
    """A row a resample. The draws depend only on the count, which pairs up separate calls."""
    rng, count = np.random.default_rng(0), len(values)
    rows = max(1, VALUES_AT_ONCE // max(1, values.size))
    sizes = (min(rows, RESAMPLES - done) for done in range(0, RESAMPLES, rows))
    return np.concatenate([values[rng.integers(count, size=(n, count))].mean(1) for n in sizes])


def mean(values: np.ndarray) -> Estimate:
    return Estimate.of(values.mean(), resampled_means(values))


def accuracy(scores: np.ndarray) -> Estimate:
    """With a right and a wrong problem added for the interval, or 0 of 10 would look certain."""
    return _widened(scores, 0, 1)


def difference(changes: np.ndarray) -> Estimate:
    """A paired change in accuracy, with a gain and a loss added for the interval likewise."""
    return _widened(changes, -1, 1)


def _widened(values: np.ndarray, *extremes: float) -> Estimate:
    resampled = resampled_means(np.append(values, extremes))
    return Estimate.of(values.mean(), resampled).holding_its_value()


def loss_bounds(
    losses: np.ndarray, confidence: float = CONFIDENCE, importance: np.ndarray | None = None
) -> np.ndarray:
    """An upper confidence bound on the mean of each column of values that are at most 1.

    This is Gaffke's bound: a Bayesian bootstrap with one more problem added, the worst possible.
    It is Clopper and Pearson's for 0/1 values, and is not fooled by seeing no loss in a few.
    `importance` weights the rows.
    """
    rng = np.random.default_rng(0)
    table = np.column_stack([losses, np.ones(len(losses)) if importance is None else importance])
    worst = [*np.ones(losses.shape[1]), table[:, -1].max(initial=1)]
    # Like rows share one draw: a sum of exponential weights is a gamma weight.
    table, counts = np.unique(np.vstack([table, worst], dtype="f4"), axis=0, return_counts=True)
    rows, scale = table[:, :-1].astype(np.float32), table[:, -1]
    means = []
    for _ in range(round(RESAMPLES_PAST_BOUND / (1 - confidence) / 500)):
        weights = (scale * rng.standard_gamma(counts, (500, len(rows)))).astype(np.float32)
        means.append(weights @ rows / weights.sum(1, keepdims=True))
    return np.quantile(np.concatenate(means), confidence, axis=0)


def promised_bounds(
    losses: np.ndarray, confidence: float, importance: np.ndarray | None
) -> np.ndarray:
    """Bounds that hold for these problems, and for the mix that `importance` describes."""
    bounds = loss_bounds(losses, confidence)
    if importance is None:
        return bounds
    return np.maximum(bounds, loss_bounds(losses, confidence, importance))


def by_problem(rollouts: pd.DataFrame) -> pd.DataFrame:
    """Each problem's `accuracy` and `tokens` over its samples; accuracy is NaN with no gold."""
    scores = pd.DataFrame(
        {"accuracy": rollouts["correct"].astype(float), "tokens": rollouts["total_tokens"]}
    )
    return scores.groupby(rollouts["problem_id"]).mean()


def describe(rollouts: pd.DataFrame) -> str:
    scores = by_problem(rollouts)
    spent = f"{len(scores):,} problems, {scores['tokens'].mean():,.0f} tokens each"
    graded = scores["accuracy"].dropna().to_numpy()
    if not len(graded):
        return spent
    right = accuracy(graded)
    return f"{spent}, {right.value:.1%} right ({right.low:.1%} to {right.high:.1%})"


def points(accuracy: float) -> str:
    return "1 point" if accuracy == 0.01 else f"{accuracy * 100:g} points"
