"""Runs a batch of pairs as one row, with no padding, and with what a pair shares only once."""

from typing import Any

import torch
from torch.nn.functional import pad

from thinktrim.models.packing import Texts, packed_places

IGNORED = -100


def packed_forward(
    network: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    labels: torch.Tensor,
    **rest: Any,
) -> Any:
    """The fused forward of TRL, whose outputs have a value for each token that has a next one."""
    real = attention_mask.bool()
    own = own_tokens(input_ids, real)
    places = packed_places(own, lenders=torch.arange(len(own) // 2, device=own.device).repeat(2))
    # A row's first token of its own follows another row's last, and must not be scored on that.
    labels = labels.masked_fill(pad(real & ~own, (1, -1)), IGNORED)
    outputs = network(
        input_ids=input_ids[own][None],
        position_ids=(real.cumsum(1) - 1)[own][None],
        labels=labels[own][None],
        texts=Texts(places[real][None], own[real].nonzero()[:, 0], real.sum(1).tolist()),
        **rest,
    )
    for name, values in list(outputs.items()):
        if values.ndim == 2:
            outputs[name] = pad(values[0], (0, 1))[places].masked_fill(~real, 0)[:, :-1]
    return outputs


def own_tokens(input_ids: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """All but the rejected tokens that have the same past and next token as a chosen one."""
    alike = torch.eq(*input_ids.chunk(2)) & torch.logical_and(*real.chunk(2))
    shared = pad(alike.cumprod(1).bool(), (-1, 1))
    return real & ~torch.cat([torch.zeros_like(shared), shared])
