"""Reads off a running batch what a stopping policy needs: states, windows and confidence."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from thinktrim.engines.interface import Signals


def middle_layer(model: torch.nn.Module, layers: int) -> torch.nn.Module:
    """The decoder layer whose output is half-way through the model."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return [each for each in lists if len(each) == layers][-1][max(layers // 2, 1) - 1]


def residual_stream(output: Any) -> torch.Tensor:
    """The state after a decoder layer. vLLM's layers return the residual separately."""
    if isinstance(output, torch.Tensor):
        return output
    return output[0] if len(output) == 1 or output[1] is None else output[0] + output[1]


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """The copy ends before this step's tokens reach the host; read it only after that."""
    return tensor.to("cpu", non_blocking=True).numpy()


class HostCopy:
    """A tensor on its way to the host, for a reader that cannot know whether it has arrived."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.array = to_host(tensor)
        self.copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        if self.copied is not None:
            self.copied.synchronize()
        return self.array


@dataclass
class Record:
    """One request's signals so far, by position."""

    states: dict[int, np.ndarray] = field(default_factory=dict)  # each with its window
    token_scores: dict[int, np.ndarray] = field(default_factory=dict)
    margin: float | None = None

    def until(self, length: int) -> Signals:
        """An engine may run a step ahead, and so have read past the last token."""
        pairs = [pair.copy() for at, pair in sorted(self.states.items()) if at < length]
        scores = [each.tolist() for at, each in sorted(self.token_scores.items()) if at < length]
        return Signals([p[0] for p in pairs], [p[1] for p in pairs], scores, self.margin)


class WindowSums:
    """For each ticket, the sum of the middle layer's states since its last checkpoint."""

    def __init__(self) -> None:
        self.sums = torch.empty(0)

    def add(self, tickets: torch.Tensor, states: torch.Tensor, issued: int) -> None:
        if len(self.sums) < issued:
            grown = states.new_zeros(2 * issued, states.shape[1], dtype=torch.float32)
            grown.view(-1)[: self.sums.numel()] = self.sums.view(-1)
            self.sums = grown
        self.sums.index_add_(0, tickets, states.float())

    def take(self, tickets: torch.Tensor) -> torch.Tensor:
        sums = self.sums[tickets]
        self.sums.index_fill_(0, tickets, 0)
        return sums


def token_scores(log_probs: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Each token's log-probability, and the entropy at its position, at temperature 1."""
    chosen = log_probs.gather(1, tokens[:, None].long())[:, 0]
    return torch.stack([chosen, torch.special.entr(log_probs.exp()).sum(1)], dim=1)
