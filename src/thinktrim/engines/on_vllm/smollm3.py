"""SmolLM3 on vLLM's Llama layers, whose kernels are fused without compiling.

vLLM itself runs this model's transformers code, which needs a compile to be as quick.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.llama import LlamaForCausalLM


class SmolLM3ForCausalLM(LlamaForCausalLM):
    """Llama, except that some layers have no rotary embedding."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Despite its name, the list holds 1 for a layer that has one.
        for layer, has_rope in zip(self.model.layers, self.config.no_rope_layers, strict=False):
            if not has_rope:
                layer.self_attn.rotary_emb = NoRope()


class NoRope(nn.Module):
    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return query, key
