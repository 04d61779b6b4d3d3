"""Closes the thinking of rows inside a running batch, on either engine.

It works on the device and never reads a tensor back, so it does not stall the engine.
"""

import numpy as np
import torch

from thinktrim.engines.interface import Request, StopRule
from thinktrim.prompts import Markers

UNCUT = -1  # the ticket of a request that is left alone
TICKETS = 1 << 20  # reused in turn, long after their requests have ended
LONG_AGO = -(1 << 30)
FREE, BRACE = -1, -2  # in the script: the model's own token, and its pick among the braces


def cut_position(request: Request, markers: Markers) -> int | None:
    """How many tokens a request generates before the closing starts."""
    return -len(markers.closing) if request.answering else request.budget


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Cutter:
    def __init__(self, markers: Markers, device: torch.device) -> None:
        self.markers, self.device = markers, device
        self.script = torch.tensor([*markers.closing, BRACE, FREE], device=device)
        self.braces = torch.tensor(markers.braces, device=device)
        self.cut_at = torch.zeros(TICKETS, dtype=torch.long, device=device)
        self.rule: StopRule | None = None
        self.issued = 0

    def use_rule(self, rule: StopRule | None) -> None:
        self.rule = rule and rule.to(self.device)

    def admit(self, position: int | None) -> int:
        """A ticket that stands for a request for as long as it lives, through any preemption."""
        if position is None:
            return UNCUT
        self.issued = (self.issued + 1) % TICKETS
        self.cut_at[self.issued].fill_(position)
        return self.issued

    def before_sampling(self, logits: torch.Tensor) -> torch.Tensor:
        """Bars reopening the thinking. Returns the braces' logits, which samplers overwrite."""
        if self.markers.open is not None:
            logits[:, self.markers.open].fill_(-torch.inf)
        return logits.index_select(1, self.braces)

    def after_sampling(
        self,
        tokens: torch.Tensor,
        brace_logits: torch.Tensor,
        states: torch.Tensor,
        tickets: np.ndarray,
        generated: np.ndarray,
    ) -> None:
        """Overwrites the sampled `tokens` of the rows whose thinking is being closed."""
        chosen = np.flatnonzero(tickets != UNCUT)
        if not chosen.size:
            return
        due = 0
        if self.rule is not None:
            is_due = (generated[chosen] > 0) & (generated[chosen] % self.rule.every == 0)
            chosen, due = chosen[np.argsort(~is_due)], int(is_due.sum())
        rows, slots, positions = to_device(
            np.stack([chosen, tickets[chosen], generated[chosen]]), self.device
        )

        cut_at = self.cut_at[slots]
        if self.rule is not None and due:
            stop = self.rule(states[rows[:due]], positions[:due])
            cut_at[:due].clamp_(max=torch.where(stop, positions[:due], -LONG_AGO))

        into_script = positions - cut_at
        scripted = self.script[into_script.clamp(-1, len(self.script) - 1)]
        scripted = torch.where(
            scripted == BRACE, self.braces[brace_logits.argmax(1)[rows]], scripted
        )
        sampled = tokens[rows]
        tokens[rows] = torch.where(scripted == FREE, sampled, scripted).to(tokens.dtype)
        if self.markers.close is not None:
            cut_at.masked_fill_((sampled == self.markers.close) & (into_script < 0), LONG_AGO)
        self.cut_at[slots] = cut_at
