"""The hook, with speculative decoding: it verifies each row's drafts, and proposes the next.

A draw depends only on the logits, the seed and the position. So a row that keeps its draws for as
long as they equal its drafts gets the tokens of plain decoding, whatever the drafts are.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from thinktrim.engines.on_vllm.drafter import NgramDrafter, PrivateDrafter, Step
from thinktrim.engines.on_vllm.hook import RunnerHook, ServingHook
from thinktrim.engines.on_vllm.settings import extra_arg
from thinktrim.engines.on_vllm.speculation import DraftSchedule, new_secret
from thinktrim.engines.signals import HostCopy, to_device
from thinktrim.models.markers import Markers


class SpeculativeHook(RunnerHook):
    """In a step, all rows have the same number of drafts."""

    drafter_class = NgramDrafter

    def __init__(self, runner: Any, markers: Markers, middle: torch.Tensor) -> None:
        super().__init__(runner, markers, middle)
        drafts = DraftSchedule.of(runner.vllm_config).most(rows=1)
        self.drafter = self.drafter_class(runner.max_num_reqs, drafts, runner.device)
        runner.req_states.draft_tokens, runner.decode_query_len = self.drafter.drafts, 1 + drafts
        self.stock_lora_inputs = runner.lora_state.make_lora_inputs
        runner.lora_state.make_lora_inputs = self.lora_inputs

    def add_requests(self, scheduled: Any) -> None:
        super().add_requests(scheduled)
        self.verifying = bool(scheduled.scheduled_spec_decode_tokens)
        # A plan's lengths suppose that the step before it accepts every draft. This copy is queued
        # ahead of the forward pass, so the GPU has work while the host waits for it.
        self.lengths = HostCopy(self.runner.req_states.num_computed_tokens.gpu)

    def lora_inputs(self, *batch: Any) -> tuple[Any, Any, Any]:
        """The runner would apply an adapter of the output layer to one logit for each row."""
        by_row, by_token, adapters = self.stock_lora_inputs(*batch)
        return by_token if self.verifying else by_row, by_token, adapters

    def sample(self, hidden: torch.Tensor, batch: Any, grammar: Any) -> tuple[Any, Any, Any]:
        batch.num_computed_tokens_np = self.lengths.wait()[batch.idx_mapping_np]
        if batch.num_draft_tokens:
            output = self._verify(hidden[: batch.num_tokens], batch)
        else:
            output, *_ = super().sample(hidden, batch, grammar)
        drawn = output.sampled_token_ids
        step = Step(batch.input_ids, batch.query_start_loc, drawn, output.num_rejected)
        self.drafter.propose(batch.idx_mapping, self.runner.sampler.sampling_states.seeds.gpu, step)
        return output, output.num_sampled, output.num_rejected

    def _verify(self, states: torch.Tensor, batch: Any) -> Any:
        logits = self.runner.model.compute_logits(states)
        sample = cache(lambda: self.runner.sampler(logits, batch))

        def by_row(values: torch.Tensor) -> torch.Tensor:
            return values[: batch.num_tokens].unflatten(0, (batch.num_reqs, -1))

        def draw() -> torch.Tensor:
            return by_row(sample().sampled_token_ids[:, 0])

        outputs = by_row(logits), by_row(states), by_row(self.middle)
        drafts = by_row(batch.input_ids)[:, 1:]
        accepted = self.monitor.verify(drafts, draw, *outputs, *self.progress(batch))
        output = sample()  # which has counted every draft as rejected
        output.sampled_token_ids = draw()
        output.num_sampled += accepted
        output.num_rejected -= accepted
        return output


class SpeculativeServingHook(ServingHook, SpeculativeHook):
    """A server's. Its scheduler gives no drafts in a step that has a request with no terms."""

    drafter_class = PrivateDrafter
    drafter: PrivateDrafter

    def add_requests(self, scheduled: Any) -> None:
        super().add_requests(scheduled)
        if arrivals := scheduled.scheduled_new_reqs:
            slots = [self.runner.req_states.req_id_to_index[new.req_id] for new in arrivals]
            secrets = [extra_arg(new, "secret") or new_secret() for new in arrivals]
            self.drafter.admit(*to_device(np.array([slots, secrets]), self.runner.device))
