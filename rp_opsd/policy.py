"""The model with its adapter, as a function from tokens to the states that predict them."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from thinktrim.configs.distill import PROJECTIONS, DistillConfig
from thinktrim.errors import UserError, first_line
from thinktrim.models.model import Model
from thinktrim.models.packing import PACKED_ATTENTION, Texts, enable_packing, packed_places
from thinktrim.models.weights import ATTENTION_KERNELS, load_weights

type Pair = tuple[list[int], list[int]]  # a prompt and its completion


class Policy(nn.Module):
    """The adapter is kept in float32, where small updates survive, and computed like the base."""

    def __init__(self, config: DistillConfig, model: Model, device: torch.device) -> None:
        super().__init__()
        on_gpu = device.type == "cuda"
        flash = on_gpu and not config.float32 and find_spec("flash_attn")
        self.attention = config.attention or ("flash_attention_2" if flash else "sdpa")
        lora = LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=list(PROJECTIONS),
            task_type="CAUSAL_LM",
        )
        try:
            dtype = torch.float32 if config.float32 else None
            base = load_weights(model.config, model.folder, device, self.attention, dtype)
            torch.manual_seed(config.seed)
            self.network: Any = get_peft_model(base, lora)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"{config.model} cannot be trained ({first_line(error)[:200]});"
                " try --attention sdpa, or another model."
            ) from error
        self.network.active_peft_config.base_model_name_or_path = model.identity.name
        self.eval()
        if self.attention == "sdpa" and enable_packing(base):
            self.attention = PACKED_ATTENTION

        decoder = base.get_decoder()
        if base.dtype != torch.float32:
            decoder.forward = torch.autocast(device.type, base.dtype)(decoder.forward)
            for layer in self.adapted_layers().values():
                layer.cast_input_dtype_enabled = False
        self.compiled = False
        if on_gpu and config.compile:
            self.compile_layers()

    def compile_layers(self) -> None:
        """The layers are alike, so one is compiled for all."""
        self.compiled = True
        torch._dynamo.config.specialize_float = True  # only shapes vary, so scales stay constants
        for layer in self.network.get_decoder().layers:
            layer.compile(dynamic=True)

    def adapted_layers(self) -> dict[str, Any]:
        layers = self.network.get_base_model().named_modules()
        return {name: layer for name, layer in layers if isinstance(layer, LoraLayer)}

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """A state for each token of each completion, end to end.

        Padding is on the right, where no real token can see it, and is cut off by length.
        """
        rows = [torch.tensor(prompt + completion[:-1]) for prompt, completion in pairs]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        real = positions < torch.tensor([[len(row)] for row in rows])
        wanted = real & (positions >= torch.tensor([[len(prompt) - 1] for prompt, _ in pairs]))
        if self.attention != PACKED_ATTENTION:
            return self._states(ids)[wanted]

        # What all rows begin with, such as a system prompt, is computed in the first alone.
        own, device = real.clone(), self.network.device
        own[1:, (real & (ids == ids[0])).all(0).cumprod(0).bool()] = False
        places = packed_places(own, lenders=torch.tensor([0]))
        texts = Texts(places.to(device), own.flatten().nonzero()[:, 0].to(device))
        states = self._states(
            ids[own][None], position_ids=positions[own][None].to(device), texts=texts
        )
        return states[0, places[wanted]]

    def _states(self, ids: Tensor, **packing: Any) -> Tensor:
        embedded = self.network.get_input_embeddings()(ids.to(self.network.device))
        # With a gradient, the first layer's input is like the others', and they share one graph.
        embedded.requires_grad_(torch.is_grad_enabled())
        with sdpa_kernel(ATTENTION_KERNELS):
            return self.network.get_decoder()(inputs_embeds=embedded, use_cache=False, **packing)[0]
