"""Closes the thinking of rows inside a running batch, on either engine.

It works on the device and never reads a tensor back, so it does not stall the engine.
"""

from collections.abc import Iterator

import numpy as np
import torch

from thinktrim.engines.interface import Request, StopRule
from thinktrim.engines.replay import Replayed
from thinktrim.models.prompts import Markers

UNCUT = -1  # the ticket of a request that is left alone
TICKETS = 1 << 20  # reused in turn, long after their requests have ended
LONG_AGO = -(1 << 30)
FREE, BRACE = -1, -2  # in the script: the model's own token, and its pick among the braces


def cut_terms(request: Request, markers: Markers) -> tuple[int | None, float]:
    """The most tokens that a request generates before the closing starts, and its effort."""
    return -len(markers.closing) if request.answering else request.budget, request.effort


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Cutter:
    def __init__(self, markers: Markers, device: torch.device) -> None:
        self.markers, self.device = markers, device
        self.script = torch.tensor([*markers.closing, BRACE, FREE], device=device)
        self.braces = torch.tensor(markers.braces, device=device)
        self.cut_at = torch.zeros(TICKETS, dtype=torch.long, device=device)
        self.budgets = np.zeros(TICKETS, dtype=np.int64)  # `cut_at` as it began, on the host
        self.efforts = np.zeros(TICKETS)
        self.rule: StopRule | None = None
        self.replayed: Replayed | None = None
        self.issued = 0

    def use_rule(self, rule: StopRule | None) -> None:
        self.rule = rule and rule.to(self.device)
        self.replayed = Replayed(self.rule) if self.rule and self.device.type == "cuda" else None

    def admit(self, cut: tuple[int | None, float]) -> int:
        """A ticket that stands for a request for as long as it lives, through any preemption."""
        position, effort = cut
        if position is None:
            return UNCUT
        self.issued = (self.issued + 1) % TICKETS
        self.cut_at[self.issued].fill_(position)
        self.budgets[self.issued], self.efforts[self.issued] = position, effort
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
        tickets, generated = tickets[chosen], generated[chosen]
        may_be_closing, close = self._may_be_closing(tickets, generated), self.markers.close
        if close is None and not may_be_closing:
            return
        rows, slots, positions = to_device(np.stack([chosen, tickets, generated]), self.device)
        cut_at, sampled = self.cut_at[slots], tokens[rows]
        if may_be_closing:
            for rule, due in self._checks(tickets, generated):
                here, before = positions[due], cut_at[due]
                cut_at[due] = before.minimum(here).where(rule(states[rows[due]], here), before)
            scripted = self.script[(positions - cut_at).clamp(-1, len(self.script) - 1)]
            scripted = self.braces[brace_logits.argmax(1)[rows]].where(scripted == BRACE, scripted)
            tokens[rows] = sampled.where(scripted == FREE, scripted).to(tokens.dtype)
        if close is not None:  # a row that ends its own thinking is never cut
            cut_at.masked_fill_((sampled == close) & (positions < cut_at), LONG_AGO)
        self.cut_at[slots] = cut_at

    def _may_be_closing(self, tickets: np.ndarray, generated: np.ndarray) -> bool:
        """On most steps the host can tell that no row is, and spares itself the launches."""
        since = [generated - self.budgets[tickets]]
        since += [generated % self.rule.every] if self.rule else []
        return any(((steps >= 0) & (steps < len(self.script))).any() for steps in since)

    def _checks(
        self, tickets: np.ndarray, generated: np.ndarray
    ) -> Iterator[tuple[StopRule | Replayed, torch.Tensor]]:
        """The rows that are due to be asked, in groups of one effort, each with its rule."""
        if self.rule is None:
            return
        due = np.flatnonzero((generated % self.rule.every == 0) & (generated > 0))
        efforts = self.efforts[tickets[due]]
        for effort in set(efforts.tolist()) - {np.inf}:
            rule = self.rule.at(effort) if effort else self.replayed or self.rule
            yield rule, to_device(due[efforts == effort], self.device)
