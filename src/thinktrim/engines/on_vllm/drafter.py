"""Guesses each row's next tokens from what followed its last few before, in one GPU kernel.

One hash table holds, for each n-gram, the token that wins a running vote. A row has eight lanes:
its last 1, 2, 4 and 8 tokens, in requests with its seed and in all requests. Rows race to write
the table, which can only change a guess.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

ENTRIES = 1 << 23
LANES = tl.constexpr(8)
# An entry's bits, from the lowest: the token, its votes, whether another token has ever followed,
# and the high half of the n-gram's hash.
TOKENS = tl.constexpr(1 << 24)
MOST_VOTES = tl.constexpr(7)
CONTESTED = tl.constexpr(1 << 27)


class Step(NamedTuple):
    """A forward pass. A row's inputs run from its start to the next row's.

    The last `rejected` of them do not count, nor do that many of the tokens `drawn` for it.
    """

    inputs: torch.Tensor
    starts: torch.Tensor
    drawn: torch.Tensor
    rejected: torch.Tensor


class NgramDrafter:
    private = False

    def __init__(self, slots: int, drafts: int, device: torch.device) -> None:
        self.table = torch.zeros(ENTRIES, dtype=torch.long, device=device)
        self.contexts = torch.zeros(slots, LANES.value, dtype=torch.long, device=device)
        self.drafts = torch.zeros(slots, drafts, dtype=torch.long, device=device)

    def propose(self, slots: torch.Tensor, seeds: torch.Tensor, step: Step) -> None:
        """Learns from a forward pass, and writes its rows' `drafts`. Seeds are indexed by slot."""
        state = self.table, self.contexts, self.drafts
        sizes = step.drawn.shape[1], self.drafts.shape[1], len(self.table)
        _propose[(len(slots),)](*state, slots, seeds, *step, *sizes, int(self.private), num_warps=1)


class PrivateDrafter(NgramDrafter):
    """Drafts only from requests with the same secret, so one reply's speed betrays no other."""

    private = True

    def __init__(self, slots: int, drafts: int, device: torch.device) -> None:
        super().__init__(slots, drafts, device)
        self.secrets = torch.zeros(slots, dtype=torch.long, device=device)

    def admit(self, slots: torch.Tensor, secrets: torch.Tensor) -> None:
        self.secrets.index_copy_(0, slots, secrets)
        self.contexts.index_fill_(0, slots, 0)

    def propose(self, slots: torch.Tensor, seeds: torch.Tensor, step: Step) -> None:
        """Clients choose their seeds, and many choose the same."""
        super().propose(slots, self.secrets, step)


@triton.jit(do_not_specialize=["width"])
def _propose(
    table: tl.tensor,
    contexts: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    seeds: tl.tensor,
    inputs: tl.tensor,
    starts: tl.tensor,
    drawn: tl.tensor,
    rejected: tl.tensor,
    width: tl.tensor,
    DRAFTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    PRIVATE: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    slot, dropped = tl.load(slots + row), tl.load(rejected + row)
    own, shifts = (lanes | PRIVATE) % 2, 64 >> (lanes // 2)
    salts = _mix(own * _mix(tl.load(seeds + slot)) + lanes)
    context = tl.load(contexts + slot * LANES + lanes)

    at, end = tl.load(starts + row), tl.load(starts + row + 1) - dropped
    while at < end:
        token = tl.load(inputs + at).to(tl.int64)
        _vote(table, _mix(context + salts), token, ENTRIES)
        context = _extend(context, token, shifts)
        at += 1
    tl.store(contexts + slot * LANES + lanes, context)

    last = tl.load(drawn + (row + 1) * width - 1 - dropped).to(tl.int64)
    for place in range(DRAFTS):
        context = _extend(context, last, shifts)
        last = _guess(table, _mix(context + salts), own, ENTRIES)
        tl.store(drafts + slot * DRAFTS + place, last)


@triton.jit
def _vote(table: tl.tensor, keys: tl.tensor, token: tl.tensor, ENTRIES: tl.constexpr) -> None:
    leader, votes, contested = _look_up(table, keys, ENTRIES)
    against = (votes > 0) & (leader != token)
    leader = tl.where(against & (votes > 1), leader, token)
    votes = tl.where(against | (votes == 0), tl.maximum(votes - 1, 1), votes + 2)
    entries = leader + tl.minimum(votes, MOST_VOTES) * TOKENS + (keys >> 32 << 32)
    tl.store(table + (keys & (ENTRIES - 1)), entries + tl.where(contested | against, CONTESTED, 0))


@triton.jit
def _guess(table: tl.tensor, keys: tl.tensor, own: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """Lanes that agree add their weights, which were tuned by replaying real traces."""
    leaders, votes, contested = _look_up(table, keys, ENTRIES)
    weights = tl.where(votes > 0, votes + 3, 0) * tl.where(contested, 1, 2) * (1 + own)
    totals = tl.sum(tl.where(leaders[:, None] == leaders[None, :], weights[None, :], 0), 1)
    return tl.max(totals * TOKENS + leaders) % TOKENS


@triton.jit
def _look_up(table: tl.tensor, keys: tl.tensor, ENTRIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    entries = tl.load(table + (keys & (ENTRIES - 1)))
    fields = tl.where(entries >> 32 == keys >> 32, entries & (2 * CONTESTED - 1), 0)
    return fields % TOKENS, fields // TOKENS & MOST_VOTES, fields >= CONTESTED


@triton.jit
def _extend(context: tl.tensor, token: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """A rolling hash, out of which a token is shifted after `64 / shifts` more."""
    return (context << (shifts - 1) << 1) + _mix(token)  # one shift by 64 is undefined


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    value = (value + 1) * 0x2545F4914F6CDD1D
    value = (value ^ (value >> 32)) * 0x5851F42D4C957F2D
    return value ^ (value >> 29 & 0x7FFFFFFFF)
