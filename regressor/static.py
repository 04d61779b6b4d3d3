"""Budgets that are chosen before the thinking starts. Fitting and solving share them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from thinktrim.configs.fit import THRESHOLD
from thinktrim.regressor.calibration import PRICES, Calibration
from thinktrim.regressor.network import Network

EFFORT_PRICES = 16  # a step of effort moves this far along PRICES: mostly a factor of three


def priced_choice(forecast: np.ndarray, price: float, token_scale: float) -> np.ndarray:
    """The index of the budget with the best `chance - price x expected tokens`.

    A forecast is a chance for each budget, then the tokens for each as a share of the most.
    `token_scale` is that most, in average full solutions.
    """
    chance, share = np.split(forecast, 2, axis=1)
    return (chance - price * token_scale * np.maximum.accumulate(share, axis=1)).argmax(1)


def threshold_choice(forecast: np.ndarray) -> np.ndarray:
    """The original rule: the smallest budget whose chance passes the threshold, or the largest."""
    passes = np.split(forecast, 2, axis=1)[0] > THRESHOLD
    passes[:, -1] = True
    return passes.argmax(1)


@dataclass(frozen=True)
class PricedPolicy:
    network: Network
    token_scale: float
    calibration: Calibration

    def at(self, effort: float) -> Self:
        """With cheaper tokens at an effort above 0, and dearer below. No promise covers either."""
        if not effort or self.calibration.price is None:
            return self
        index = np.searchsorted(PRICES, self.calibration.price) - effort * EFFORT_PRICES
        price = float(PRICES[int(np.clip(index, 0, len(PRICES) - 1))])
        return replace(self, calibration=replace(self.calibration, price=price))


@dataclass(frozen=True)
class StaticPolicy(PricedPolicy):
    fixed: bool = False  # one budget for all did better, and the price is that budget

    def choose(self, forecast: np.ndarray) -> np.ndarray:
        if self.calibration.price is None:
            return np.full(len(forecast), forecast.shape[1] // 2 - 1)
        return priced_choice(forecast, self.calibration.price, self.token_scale)


@dataclass(frozen=True)
class PlainPolicy:
    """One that learns nothing, such as a fixed budget. Calibration only says whether it may run."""

    calibration: Calibration
