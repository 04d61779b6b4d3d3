"""Inside vLLM's model runner: calls the monitor at each sampling step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from thinktrim.engines.interface import Signals
from thinktrim.engines.monitor import IDLE, Monitor, Terms
from thinktrim.engines.on_vllm.settings import extra_arg
from thinktrim.engines.signals import to_device
from thinktrim.models.markers import Markers


class RunnerHook:
    """Stands in for the model runner's `sample`, which gets the final-norm states at every step.

    Each forward pass leaves the middle layer's states in `middle`. A request with no terms came
    through vLLM's own routes, and is treated as if there were no hook.
    """

    def __init__(self, runner: Any, markers: Markers, middle: torch.Tensor) -> None:
        self.runner, self.monitor, self.middle = runner, Monitor(markers, runner.device), middle
        # A preempted request loses its slot, so what must outlive that is kept by name.
        self.tickets: dict[str, int] = {}
        self.slot_tickets = np.full(runner.max_num_reqs, IDLE)
        self.stock_slots = np.zeros(runner.max_num_reqs, bool)
        self.add_to_runner: Callable[[Any], None] = runner.add_requests
        self.stock_draw: Callable[..., Any] = runner.sampler.sample
        runner.add_requests, runner.sample = self.add_requests, self.sample
        runner.sampler.sample = self.draw
        tokens = runner.req_states.all_token_ids
        self.stage_tokens, tokens.stage_write = tokens.stage_write, self.stage_uncached

    def add_requests(self, scheduled: Any) -> None:
        if not scheduled.scheduled_new_reqs:
            return  # vLLM would upload its unchanged settings again
        self.arriving = iter(scheduled.scheduled_new_reqs)
        self.add_to_runner(scheduled)
        for new in scheduled.scheduled_new_reqs:
            if (terms := extra_arg(new, "terms")) and new.req_id not in self.tickets:
                self.tickets[new.req_id] = self.monitor.admit(Terms(*terms))
            slot = self.runner.req_states.req_id_to_index[new.req_id]
            self.slot_tickets[slot] = self.tickets.get(new.req_id, IDLE)
            self.stock_slots[slot] = not terms

    def stage_uncached(self, slot: int, _start: int, ids: list[int]) -> None:
        """Only penalties read a request's cached tokens, and a fork has thousands of them."""
        new = next(self.arriving)
        skipped = new.num_computed_tokens if extra_arg(new, "terms") else 0
        self.stage_tokens(slot, skipped, ids[skipped:])

    def sample(self, hidden: torch.Tensor, batch: Any, grammar: Any) -> tuple[Any, Any, Any]:
        slots = batch.idx_mapping_np
        states, middle = hidden[batch.logits_indices], self.middle[batch.logits_indices]
        logits, outputs = self.runner.model.compute_logits(states), []
        if grammar is not None:
            self.runner.structured_outputs_worker.apply_grammar_bitmask(
                logits, batch, grammar.structured_output_request_ids, grammar.grammar_bitmask
            )
        restore = self._keep_stock_logits(logits, slots)

        def draw() -> torch.Tensor:
            restore()
            outputs.append(self.runner.sampler(logits, batch))
            return outputs[0].sampled_token_ids[:, 0]

        self.monitor.sample(draw, logits, states, middle, *self.progress(batch))
        return outputs[0], outputs[0].num_sampled, outputs[0].num_rejected

    def progress(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's ticket, and the tokens that it has generated."""
        slots, drafts = batch.idx_mapping_np, batch.num_draft_tokens // batch.num_reqs
        seen = batch.num_computed_tokens_np + batch.num_scheduled_tokens - drafts
        # After preemption the "prefill" holds generated tokens too, so count from the prompt.
        generated = seen - self.runner.req_states.prompt_len.np[slots]
        sampling = seen >= batch.prefill_len_np  # not part-way through a chunked prefill
        return np.where(sampling, self.slot_tickets[slots], IDLE), generated

    def _keep_stock_logits(self, logits: torch.Tensor, slots: np.ndarray) -> Callable[[], Any]:
        """Returns a function that restores them: the monitor masks the opening tag in every row."""
        if not (rows := np.flatnonzero(self.stock_slots[slots])).size:
            return lambda: None
        index = to_device(rows, logits.device)
        return partial(logits.index_copy_, 0, index, logits[index])

    def draw(self, logits: torch.Tensor, *batch: Any, **options: Any) -> tuple[Any, Any]:
        """Our own requests use no penalties or biases, so few batches need vLLM's own sampler."""
        (slots, host_slots, positions, *_), known = batch, self.runner.sampler.sampling_states
        top_k = known.top_k.np[host_slots]
        unusual = self.stock_slots[host_slots] | (top_k != top_k[0])
        if unusual.any() or known.any_greedy(host_slots):
            return self.stock_draw(logits, *batch, **options)
        from thinktrim.engines.on_vllm.nucleus import draw

        settings = known.temperature.gpu, known.top_p.gpu, known.seeds.gpu
        return draw(logits, slots, positions, *settings, int(top_k[0])), logits

    def release(self, name: str, length: int) -> Signals:
        ticket = self.tickets.pop(name, IDLE)  # a request may be dropped before it is scheduled
        # A server may not have stopped it yet.
        self.slot_tickets[self.slot_tickets == ticket] = IDLE
        return self.monitor.release(ticket, length)


class ServingHook(RunnerHook):
    """Forgets requests as they end, except those whose signals are still to be taken."""

    def __init__(self, runner: Any, markers: Markers, middle: torch.Tensor) -> None:
        super().__init__(runner, markers, middle)
        self.unwanted: set[str] = set()

    def add_requests(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids & self.unwanted:
            self.unwanted.remove(name)
            self.release(name, 0)
        for new in scheduled.scheduled_new_reqs:
            if extra_arg(new, "kept") is False:
                self.unwanted.add(new.req_id)
        super().add_requests(scheduled)
