"""What both local engines do at each token: record signals, run the stop rule, close thinking.

Each monitored request has a ticket: its index in the per-request arrays here and on the device.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf
from typing import NamedTuple, Self

import numpy as np
import torch

from thinktrim.engines.forcer import REJECTED, BudgetForcer, CloseMatcher
from thinktrim.engines.interface import Request, Signals, StopRule
from thinktrim.engines.signals import HostCopy, Record, WindowSums, to_device, to_host, token_scores
from thinktrim.models.markers import Markers

IDLE = -1  # the ticket of a row that is left alone
TICKETS = 1 << 17  # requests that are running or preempted at once
NEVER = 1 << 30


class Terms(NamedTuple):
    """What the monitor must know of a request, in values that can cross to another process."""

    cut: int  # the position at which the closing starts, unless the rule comes first
    effort: float
    given: int
    states_every: int
    matched: int  # how much of the closing marker the given tokens end with

    @classmethod
    def of(cls, request: Request, markers: Markers) -> Self:
        budget = NEVER if request.budget is None else request.budget
        cut = -len(markers.closing) if request.answering else budget
        matched = CloseMatcher.start(markers, request.ids)
        return cls(cut, request.effort, request.given, request.states_every or 0, matched)


@dataclass
class Rows:
    """Some rows of a batch: their places in it, their tickets and their positions."""

    host: np.ndarray
    on: torch.device

    def __post_init__(self) -> None:
        _, self.tickets, self.positions = self.host

    @cached_property
    def device(self) -> torch.Tensor:
        return to_device(self.host, self.on)

    def where(self, wanted: np.ndarray) -> "Rows":
        return Rows(self.host.compress(wanted, axis=1), self.on)

    def __len__(self) -> int:
        return len(self.tickets)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.tickets.tolist(), self.positions.tolist(), strict=True)


@dataclass
class Verdicts:
    """The rule's margins on their way to the host: NaN where it did not cut."""

    step: int
    rows: list[tuple[int, int, Record]]  # ticket, position, record
    margins: HostCopy


class Monitor:
    def __init__(self, markers: Markers, device: torch.device) -> None:
        self.markers, self.device = markers, device
        self.forcer, self.windows = BudgetForcer(markers, TICKETS, device), WindowSums()
        self.forced_tokens = len(markers.closing) + markers.answer_tokens  # or scored, from a cut
        self.rule: StopRule | None = None
        # By ticket. `cuts` follows the forcer's own positions, a few steps late.
        self.cuts, self.given, self.every, self.recorded = np.zeros((4, TICKETS), np.int64)
        self.efforts = np.zeros(TICKETS)  # infinite where the rule is not asked
        self.records: dict[int, Record] = {}
        self.free: list[int] = []
        self.verdicts: deque[Verdicts] = deque()
        self.steps = 0

    def use_rule(self, rule: StopRule | None) -> None:
        self.rule = rule and rule.to(self.device)

    def admit(self, terms: Terms) -> int:
        """A ticket that stands for a request for as long as it lives, through any preemption."""
        if terms.cut == NEVER and not terms.states_every:
            return IDLE
        ticket = self.free.pop() if self.free else len(self.records)
        rule = self.rule if 0 <= terms.cut < NEVER and terms.effort < inf else None
        self.records[ticket] = Record()
        self.cuts[ticket], self.given[ticket] = terms.cut, terms.given
        self.every[ticket] = rule.every if rule else terms.states_every
        self.recorded[ticket] = terms.states_every
        self.efforts[ticket] = terms.effort if rule else inf
        self.forcer.admit(ticket, terms.cut, terms.matched)
        return ticket

    def release(self, ticket: int, length: int) -> Signals:
        if ticket == IDLE:
            return Signals()
        self.free.append(ticket)
        return self.records.pop(ticket).until(length)

    def sample(
        self,
        draw: Callable[[], torch.Tensor],
        logits: torch.Tensor,
        states: torch.Tensor,
        middle: torch.Tensor,
        tickets: np.ndarray,
        generated: np.ndarray,
    ) -> torch.Tensor:
        """Samples a token per row, and overwrites in place those of rows that are being closed.

        `states` are the last layer's, `middle` the middle layer's, and `generated` counts each
        row's tokens since it was submitted.
        """
        closing = len(self.markers.closing)
        self.steps += 1
        self._take_verdicts(self.steps - closing)  # not needed until the closing is written
        self.forcer.bar_reopening(logits)
        if not (batch := self._monitored(tickets, generated)):
            return draw()

        tickets, every = batch.tickets, self.every[batch.tickets]
        since_cut = batch.positions - self.cuts[tickets]
        answering = batch.where((closing <= since_cut) & (since_cut < self.forced_tokens))
        # Samplers overwrite the logits.
        log_probs = logits[answering.device[0]].float().log_softmax(1) if answering else None
        opener_logits = self.forcer.opener_logits(logits)
        tokens = draw()

        rows, device_tickets, positions = batch.device
        since_checkpoint = self._since_checkpoint(batch)
        if every.any():
            self.windows.add(device_tickets, middle[rows], len(self.records) + len(self.free))
        if due := batch.where(since_checkpoint == 0):
            self._checkpoint(due, states)
        sampled = tokens[rows]
        # On many steps the host can tell that no row is being closed, and skips the kernels.
        maybe_cut = (self.efforts[tickets] < inf) & (since_checkpoint <= closing)
        if (maybe_cut | ((since_cut >= 0) & (since_cut <= closing))).any():
            tokens[rows] = self.forcer.force(
                sampled, opener_logits[rows], device_tickets, positions
            )
        self.forcer.spare_closed(sampled[:, None], device_tickets, positions)

        if log_probs is not None:
            scores = to_host(token_scores(log_probs, tokens[answering.device[0]]))
            for (ticket, position), score in zip(answering, scores, strict=True):
                self.records[ticket].token_scores[position] = score
        return tokens

    def verify(
        self,
        drafts: torch.Tensor,
        draw: Callable[[], torch.Tensor],
        logits: torch.Tensor,
        states: torch.Tensor,
        middle: torch.Tensor,
        tickets: np.ndarray,
        generated: np.ndarray,
    ) -> torch.Tensor:
        """`sample`, where a row has a column for its next token and one after each of its `drafts`.

        Returns how many drafts each row accepts: those that are the very tokens drawn. A position
        that needs more than a draw is left to be the first of the next step.
        """
        self._take_verdicts(self.steps)
        self.forcer.bar_reopening(logits)
        draw = cache(draw)
        first = logits[:, 0], states[:, 0], middle[:, 0]
        self.sample(lambda: draw()[:, 0], *first, tickets, generated)

        batch, room = self._monitored(tickets, generated), np.full(len(tickets), NEVER)
        room[batch.host[0]] = self._plain_draws_ahead(batch)
        allowed = to_device(np.arange(drafts.shape[1]) < room[:, None], self.device)
        accepted = (allowed & (drafts == draw()[:, :-1])).cummin(1).values
        if batch:
            rows, device_tickets, positions = batch.device
            if self.every[batch.tickets].any():
                sums = middle[:, 1:].where(accepted[..., None], 0).sum(1, dtype=torch.float32)
                self.windows.add(device_tickets, sums[rows], len(self.records) + len(self.free))
            later = draw()[:, 1:].where(accepted, REJECTED)
            self.forcer.spare_closed(later[rows], device_tickets, positions)
        return accepted.sum(1)

    def _monitored(self, tickets: np.ndarray, generated: np.ndarray) -> Rows:
        chosen = np.flatnonzero(tickets != IDLE)
        positions = generated[chosen] + self.given[tickets[chosen]]
        return Rows(np.stack([chosen, tickets[chosen], positions]), self.device)

    def _since_checkpoint(self, batch: Rows) -> np.ndarray:
        every = self.every[batch.tickets]
        return np.where(every > 0, batch.positions % np.maximum(every, 1), NEVER)

    def _plain_draws_ahead(self, batch: Rows) -> np.ndarray:
        """The positions after each row's own, before one is a checkpoint, forced or scored."""
        every, since_checkpoint = self.every[batch.tickets], self._since_checkpoint(batch)
        since_cut = batch.positions - self.cuts[batch.tickets]
        to_checkpoint = np.where(every > 0, every - since_checkpoint, NEVER)
        to_cut = np.where(since_cut < self.forced_tokens, np.maximum(-since_cut, 1), NEVER)
        maybe_cut = (self.efforts[batch.tickets] < inf) & (since_checkpoint == 0)
        return np.where(maybe_cut, 0, np.minimum(to_checkpoint, to_cut) - 1)

    def _checkpoint(self, due: Rows, states: torch.Tensor) -> None:
        rows, tickets, _ = due.device
        last = states[rows]
        windows = self.windows.take(tickets) / to_device(self.every[due.tickets, None], self.device)
        if self.recorded[due.tickets].any():
            pairs = to_host(torch.stack([last.half(), windows.clamp(-6e4, 6e4).half()], dim=1))
            for (ticket, position), pair in zip(due, pairs, strict=True):
                if self.recorded[ticket]:
                    self.records[ticket].states[position] = pair

        # A resumed trace has had its trial at the position that it starts from.
        efforts = np.where(due.positions > self.given[due.tickets], self.efforts[due.tickets], inf)
        for effort in set(efforts.tolist()) - {inf}:
            assert self.rule is not None
            among = to_device(np.flatnonzero(efforts == effort), self.device)
            _, asked, positions = due.device[:, among]
            margins = self.rule.at(effort)(last[among], windows[among], positions)
            margins = margins.where(self.forcer.cut(asked, positions, margins >= 0), torch.nan)
            self._send_verdicts(due.where(efforts == effort), margins)

    def _send_verdicts(self, asked: Rows, margins: torch.Tensor) -> None:
        rows = [(ticket, position, self.records[ticket]) for ticket, position in asked]
        self.verdicts.append(Verdicts(self.steps, rows, HostCopy(margins)))

    def _take_verdicts(self, last_step: int) -> None:
        while self.verdicts and self.verdicts[0].step <= last_step:
            verdicts = self.verdicts.popleft()
            for (ticket, position, record), margin in zip(
                verdicts.rows, verdicts.margins.wait().tolist(), strict=True
            ):
                if margin >= 0 and self.records.get(ticket) is record:
                    self.cuts[ticket], record.margin = position, margin
