"""The dynamic policy of a format 1 regressor, which can be applied but is no longer fitted.

It reads the last layer at one token, and its stop is final.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from thinktrim.regressor.network import Array, with_position
from thinktrim.regressor.static import PricedPolicy

LEARNT_PRICES = np.array([0.005, 0.02, 0.06, 0.15, 0.4, 1.2])


@dataclass(frozen=True)
class ValuePolicy(PricedPolicy):
    """Once it has a price, it is the engines' `StopRule`."""

    every: int

    def to(self, device: Any) -> Self:
        import torch

        return replace(self, network=self.network.map(lambda a: torch.tensor(a, device=device)))

    def __call__(self, states: Array, windows: Array, positions: Array) -> Array:
        """How much more answering now is worth than going on and stopping well later.

        For each learnt price, a forecast is the chance that going on turns a wrong answer right,
        the chance that it turns a right one wrong, and the tokens that it costs.
        """
        import torch

        price = self.calibration.price
        assert price is not None
        forecast = self.network(with_position(states.float(), positions.float(), torch), torch)
        first = 3 * int(np.abs(np.log(LEARNT_PRICES / max(price, 1e-9))).argmin())
        rescued, spoilt, share = (forecast[:, first + offset] for offset in range(3))
        return price * self.token_scale * share - (rescued - spoilt)
