"""Closes the thinking of rows inside a running batch, by overwriting their sampled tokens.

It works on the device and never reads a tensor back, so it does not stall the engine.
"""

import torch

from thinktrim.models.markers import Markers

LONG_AGO = -(1 << 30)
FREE, OPENER = -1, -2  # in the script: keep the sampled token; take the likeliest opener
REJECTED = -1  # in place of a token that was drawn after a wrong draft


class BudgetForcer:
    def __init__(self, markers: Markers, tickets: int, device: torch.device) -> None:
        self.markers = markers
        script = [*markers.closing, OPENER if markers.openers else FREE, FREE]
        self.script = torch.tensor(script, device=device)
        self.openers = torch.tensor(markers.openers or [0], device=device)
        self.cut_at = torch.zeros(tickets, dtype=torch.long, device=device)
        is_one_token = [len(fitting) for fitting in markers.close] in ([], [1])
        self.matcher = None if is_one_token else CloseMatcher(markers, tickets, device)

    def admit(self, ticket: int, cut: int, matched: int) -> None:
        self.cut_at[ticket].fill_(cut)
        if self.matcher:
            self.matcher.matched[ticket].fill_(matched)

    def bar_reopening(self, logits: torch.Tensor) -> None:
        """Masks the tag that reopens the thinking."""
        if self.markers.open is not None:
            logits[..., self.markers.open].fill_(-torch.inf)

    def opener_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """A copy of those of the tokens that can start a forced answer."""
        return logits.index_select(1, self.openers)

    def cut(
        self, tickets: torch.Tensor, positions: torch.Tensor, now: torch.Tensor
    ) -> torch.Tensor:
        """Starts the closing of the rows marked `now`. Returns those whose thinking was open."""
        before = self.cut_at[tickets]
        now = now & (positions < before)
        self.cut_at[tickets] = positions.where(now, before)
        return now

    def force(
        self,
        sampled: torch.Tensor,
        opener_logits: torch.Tensor,
        tickets: torch.Tensor,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        """The tokens that the rows get in place of those `sampled`."""
        scripted = self.script[(positions - self.cut_at[tickets]).clamp(-1, len(self.script) - 1)]
        scripted = self.openers[opener_logits.argmax(1)].where(scripted == OPENER, scripted)
        return sampled.where(scripted == FREE, scripted).to(sampled.dtype)

    def spare_closed(
        self, sampled: torch.Tensor, tickets: torch.Tensor, positions: torch.Tensor
    ) -> None:
        """A row that has written the whole closing marker by itself is never cut.

        `sampled` has each row's next tokens, padded with `REJECTED`.
        """
        if close := self.markers.close:
            closes = self.matcher.step(sampled, tickets) if self.matcher else sampled == close[0][0]
            cut_at, closed = self.cut_at[tickets], closes.any(1)
            self.cut_at[tickets] = cut_at.masked_fill_(closed & (positions < cut_at), LONG_AGO)


class CloseMatcher:
    """Finds a closing marker of several tokens by the shift-and algorithm, in one integer per row.

    Bit `i` of `matched` says that the row ends with the marker's first `i + 1` tokens.
    """

    def __init__(self, markers: Markers, tickets: int, device: torch.device) -> None:
        # The last entry stands for every token past those of the close.
        places = torch.zeros(max(map(max, markers.close)) + 2, dtype=torch.long)
        for place, fitting in enumerate(markers.close):
            places[fitting] |= 1 << place
        self.places, self.whole = places.to(device), 1 << (len(markers.close) - 1)
        self.matched = torch.zeros(tickets, dtype=torch.long, device=device)

    @staticmethod
    def start(markers: Markers, given: list[int]) -> int:
        """`matched` for a row that goes on from these tokens."""
        lengths = range(1, min(len(markers.close), len(given) + 1))
        return sum(markers.begins_close(given[-length:]) << (length - 1) for length in lengths)

    def step(self, sampled: torch.Tensor, tickets: torch.Tensor) -> torch.Tensor:
        """Takes each row's next tokens, and says which of them complete a close."""
        places = self.places[sampled.clamp(max=len(self.places) - 1)]
        matched = [self.matched[tickets]]
        for fitting, rejected in zip(places.T, sampled.T == REJECTED, strict=True):
            matched.append(matched[-1].where(rejected, (2 * matched[-1] + 1) & fitting))
        self.matched[tickets] = matched[-1]
        return torch.stack(matched[1:], dim=1) >= self.whole
