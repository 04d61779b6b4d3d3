"""Sets a policy's one free number, its price, on problems that it was not trained on."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, log
from statistics import NormalDist

import numpy as np

from thinktrim.configs.fit import CONFIDENCE, MAX_ACCURACY_LOSS, TargetConfig
from thinktrim.metrics import points, promised_bounds

# The static policy's price is the accuracy worth giving up to save an average full solution.
# Negative prices favour thinking, so the list leads smoothly from the full budget to the least.
PRICES = np.concatenate([-np.geomspace(1, 0.003, 12), [0], np.geomspace(0.003, 10, 120)])

MOST_TOKEN_SHARE = 0.995  # a policy that takes more saves nothing
SHIFTED = "The test problems differ in length from the rest, so the promise covers their mix too."


@dataclass(frozen=True)
class Calibration:
    price: float | None  # of a token, or a risk accepted, or a budget. None keeps the full budget
    problems: int
    loss: float
    loss_bound: float
    tokens: float
    full_tokens: float
    note: str | None = None

    @property
    def token_share(self) -> float:
        return self.tokens / self.full_tokens if self.full_tokens else 1

    def __str__(self) -> str:
        if self.price is None:
            return f"keeps the full budget. {self.note or ''}".strip()
        return (
            f"{self.tokens:,.0f} of {self.full_tokens:,.0f} tokens, losing {self.loss * 100:.1f}"
            f" points (at most {self.loss_bound * 100:.1f} with {CONFIDENCE:.0%} confidence), on"
            f" {self.problems:,} problems that it had not seen. {self.note or ''}"
        ).strip()


@dataclass(frozen=True)
class Evidence:
    """`losses` and `tokens` have a row a problem and a column a price, most cautious first.

    With `importance`, a promise must also hold for the mix of problems that it describes.
    """

    prices: np.ndarray
    losses: np.ndarray
    tokens: np.ndarray
    full_tokens: np.ndarray
    importance: np.ndarray | None = None
    confidence: float = CONFIDENCE

    @cached_property
    def bounds(self) -> np.ndarray:
        """The slow part, which every target shares."""
        return promised_bounds(self.losses, self.confidence, self.importance)


def calibrate(evidence: Evidence, target: TargetConfig) -> Calibration:
    allowed = target.max_accuracy_loss or MAX_ACCURACY_LOSS
    prices, losses, count = evidence.prices, evidence.losses, len(evidence.losses)
    fewest = ceil(log(1 - CONFIDENCE) / log(1 - allowed))
    if not count:
        return full_budget(0, 0, _too_few(count, fewest, allowed))
    loss, bound, spent = losses.mean(0), evidence.bounds, evidence.tokens.mean(0)
    full = float(evidence.full_tokens.mean())

    def at(index: np.intp, note: str | None = None) -> Calibration:
        price, lost, at_most, used = (float(v[index]) for v in (prices, loss, bound, spent))
        return Calibration(price, count, lost, at_most, used, full, note)

    if target.mean_tokens is not None:
        if full <= target.mean_tokens:
            return full_budget(count, full, "The full budget already spends less than was asked.")
        if (spent > target.mean_tokens).all():
            return at(spent.argmin(), f"No threshold gets down to {target.mean_tokens:g} tokens.")
        return at(np.argmax(spent <= target.mean_tokens))

    # Stopping at the first price that fails keeps the confidence, however many are tried.
    safe = np.logical_and.accumulate(bound <= allowed)
    cheapest = np.where(safe, spent, np.inf).argmin()
    if safe[cheapest] and spent[cheapest] < MOST_TOKEN_SHARE * full:
        return at(cheapest)
    promising = np.flatnonzero((loss <= allowed / 2) & (spent < 0.95 * full))
    if count >= fewest and not promising.size:
        return full_budget(count, full, "Every way to save tokens loses too much accuracy.")
    spread = losses[:, promising[0]].std() if promising.size else 0
    noisy = ceil((NormalDist().inv_cdf(CONFIDENCE) * spread / (allowed / 2)) ** 2)
    return full_budget(count, full, _too_few(count, max(2 * fewest + noisy, 2 * count), allowed))


def full_budget(problems: int, tokens: float, note: str | None) -> Calibration:
    return Calibration(None, problems, 0, 0, tokens, tokens, note)


def _too_few(count: int, needed: int, allowed: float) -> str:
    return (
        f"{count:,} problems are too few to promise a loss of at most {points(allowed)};"
        f" about {needed:,} are needed, not counting test problems."
    )
