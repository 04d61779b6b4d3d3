"""A stop rule as one CUDA graph. In an uneven batch some row is due at every step, and launching
the rule's thirty small kernels would take the host longer than they take to run.
"""

import torch

from thinktrim.engines.interface import StopRule

ROWS = 64


class Replayed:
    def __init__(self, rule: StopRule) -> None:
        self.rule, self.graph = rule, torch.cuda.CUDAGraph()
        self.stops: torch.Tensor | None = None

    def __call__(self, states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The result holds until the next call."""
        if (rows := len(states)) > ROWS:
            return self.rule(states, positions)
        if self.stops is None:
            self.stops = self._record(states, positions)
        self.states[:rows], self.positions[:rows] = states, positions
        self.graph.replay()
        return self.stops[:rows]

    def _record(self, states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        self.states = states.new_zeros(ROWS, states.shape[1])
        self.positions = positions.new_ones(ROWS)
        self.rule(self.states, self.positions)  # libraries set themselves up on their first call
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            return self.rule(self.states, self.positions)
