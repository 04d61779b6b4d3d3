"""The decisions that a fitted regressor makes. Fitting and solving share them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from thinktrim.configs.fit import THRESHOLD
from thinktrim.regressor.calibration import PRICES, Calibration
from thinktrim.regressor.network import Array, Network

# What going on is worth depends on how readily one stops later, so it is learnt at these prices.
LEARNT_PRICES = np.array([0.005, 0.02, 0.06, 0.15, 0.4, 1.2])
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


def should_stop(forecast: Array, price: float, token_scale: float) -> Array:
    """Whether answering now is worth more than going on and stopping well later.

    For each learnt price, a forecast is the chance that going on turns a wrong answer right, the
    chance that it turns a right one wrong, and the tokens that it costs.
    """
    first = 3 * int(np.abs(np.log(LEARNT_PRICES / max(price, 1e-9))).argmin())
    rescued, spoilt, share = (forecast[:, first + offset] for offset in range(3))
    return rescued - spoilt <= price * token_scale * share


def with_position(states: Array, positions: Array, xp: Any) -> Array:
    """The dynamic network's inputs. Both terms stay small enough for half precision."""
    positions = positions[:, None]
    return xp.hstack([states, positions / 1000, xp.log(positions)])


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
    def choose(self, forecast: np.ndarray) -> np.ndarray:
        if self.calibration.price is None:
            return np.full(len(forecast), forecast.shape[1] // 2 - 1)
        return priced_choice(forecast, self.calibration.price, self.token_scale)


@dataclass(frozen=True)
class DynamicPolicy(PricedPolicy):
    """Once it has a price, it is the engines' `StopRule`."""

    every: int

    def to(self, device: Any) -> Self:
        import torch

        return replace(self, network=self.network.map(lambda a: torch.tensor(a, device=device)))

    def __call__(self, states: Array, positions: Array) -> Array:
        import torch

        assert self.calibration.price is not None
        forecast = self.network(with_position(states.float(), positions.float(), torch), torch)
        return should_stop(forecast, self.calibration.price, self.token_scale)
