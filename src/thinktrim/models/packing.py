"""Runs texts as one packed row, with no padding, and with a beginning that they share only once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from thinktrim.models.weights import ATTENTION_KERNELS

PACKED_ATTENTION = "packed_sdpa"


@dataclass(frozen=True)
class Texts:
    """The whole texts, as attention sees them: a row each, or end to end in one with `lengths`."""

    places: Tensor  # of their tokens in the packed row
    own: Tensor  # which of those tokens the packed row holds, counting row by row
    lengths: list[int] | None = None


def enable_packing(network: Any) -> bool:
    """Says whether it could: windows and recurrent layers need the model's own masks.

    The network's forward pass then takes `texts`.
    """
    kinds = set(getattr(network.config, "layer_types", None) or ["full_attention"])
    if kinds != {"full_attention"} or getattr(network.config, "sliding_window", None):
        return False
    if network.config._attn_implementation == "eager":  # SDPA would not give its results
        return False
    AttentionInterface.register(PACKED_ATTENTION, _attend)
    network.set_attn_implementation(PACKED_ATTENTION)
    return network.config._attn_implementation == PACKED_ATTENTION


def packed_places(own: Tensor, lenders: Tensor) -> Tensor:
    """Each token's place in the packed row. One that is not a text's `own` is its lender's."""
    places = own.flatten().cumsum(0).view_as(own) - 1
    return torch.where(own, places, places[lenders])


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    texts: Texts | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each text. It needs no mask, so the quickest kernel takes it."""
    if texts is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)

    def unpack(states: Tensor) -> tuple[Tensor, ...]:
        tokens = states[0].transpose(0, 1).index_select(0, texts.places.flatten())
        rows = tokens.unflatten(0, texts.places.shape).transpose(1, 2)
        return rows.split(texts.lengths, 2) if texts.lengths else (rows,)

    with sdpa_kernel(ATTENTION_KERNELS):
        attended = [
            sdpa_attention_forward(module, q, k, v, None, **rest)[0]
            for q, k, v in zip(unpack(query), unpack(key), unpack(value), strict=True)
        ]
    return torch.cat(attended, dim=1).flatten(0, 1).index_select(0, texts.own)[None], None
