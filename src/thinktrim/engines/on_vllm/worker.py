"""vLLM's GPU worker, with the middle layer's states kept and calls that reach the hook."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from thinktrim.engines.interface import Signals, StopRule
from thinktrim.engines.on_vllm.hook import RunnerHook, ServingHook
from thinktrim.engines.on_vllm.speculation import DraftSchedule, prepare_drafting
from thinktrim.engines.on_vllm.speculative_hook import SpeculativeHook, SpeculativeServingHook
from thinktrim.engines.signals import middle_layer, residual_stream
from thinktrim.models.markers import Markers


class HookedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        """The copy is added before the model is compiled or captured, so it is in every graph."""
        super().load_model(**options)
        shape, tokens = self.model_config.hf_text_config, self.model_runner.max_num_tokens
        layer = middle_layer(self.model_runner.get_model(), shape.num_hidden_layers)
        layer.kept_states = self.middle = torch.zeros(
            tokens, shape.hidden_size, dtype=self.model_config.dtype, device=self.device
        )
        layer.register_forward_hook(_keep_states)

    def compile_or_warm_up_model(self) -> Any:
        if self.vllm_config.additional_config["speculate"]:
            prepare_drafting(self.model_runner)
        self.speculates = bool(DraftSchedule.of(self.vllm_config).graphs)
        return super().compile_or_warm_up_model()

    def install_hook(self, markers: Markers) -> None:
        hook = SpeculativeHook if self.speculates else RunnerHook
        self.hook = hook(self.model_runner, markers, self.middle)

    def use_rule(self, rule: StopRule | None) -> None:
        self.hook.monitor.use_rule(rule)

    def take_signals(self, lengths: dict[str, int]) -> dict[str, Signals]:
        return {name: self.hook.release(name, length) for name, length in lengths.items()}

    # A server's calls come from another process, so these take and return only plain values.

    def start_serving(self, markers: dict[str, Any], rule: list[str] | None) -> None:
        """`rule` is a function's name, and the path and the policy that it loads a rule from."""
        ends = frozenset(markers.pop("ends"))
        hook = SpeculativeServingHook if self.speculates else ServingHook
        self.hook = hook(self.model_runner, Markers(ends=ends, **markers), self.middle)
        self.use_rule(resolve_name(rule[0])(Path(rule[1]), rule[2]) if rule else None)

    def take_plain_signals(self, name: str, length: int) -> list[Any]:
        taken = self.hook.release(name, length)
        vectors = [[each.tobytes() for each in kind] for kind in (taken.states, taken.windows)]
        return [*vectors, taken.token_scores, taken.margin]


def _keep_states(layer: Any, _: Any, output: Any) -> None:
    states = residual_stream(output).flatten(0, -2)
    layer.kept_states[: states.shape[0]].copy_(states)
