"""Inside vLLM's worker: copies out states and closes thinking as each token is sampled."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thinktrim.engines.cutter import UNCUT, Cutter, to_device
from thinktrim.engines.interface import StopRule
from thinktrim.models.prompts import Markers


class WorkerExtension:
    """Methods that vLLM adds to each worker."""

    model_runner: Any

    def install_tap(self, markers: Markers) -> None:
        self._tap = Tap(self.model_runner, markers)

    def use_rule(self, rule: StopRule | None) -> None:
        self._tap.cutter.use_rule(rule)

    def take_states(self, lengths: dict[str, int]) -> dict[str, list[np.ndarray]]:
        return {name: self._tap.release(name, length) for name, length in lengths.items()}


class Tap:
    """Stands in for the model runner's `sample`, which gets the final-norm states at every step."""

    def __init__(self, runner: Any, markers: Markers) -> None:
        self.runner, self.cutter = runner, Cutter(markers, runner.device)
        # A preempted request loses its slot, so what must outlive that is kept by name.
        self.tickets: dict[str, int] = {}
        self.states: dict[str, dict[int, np.ndarray]] = {}
        self.slot_tickets = np.full(runner.max_num_reqs, UNCUT)
        self.slot_every = np.zeros(runner.max_num_reqs, dtype=np.int64)
        self.add_to_runner: Callable[[Any], None] = runner.add_requests
        self.stock_draw: Callable[..., Any] = runner.sampler.sample
        runner.add_requests, runner.sample = self.add_requests, self.sample
        runner.sampler.sample = self.draw
        tokens = runner.req_states.all_token_ids
        self.stage_tokens, tokens.stage_write = tokens.stage_write, self.stage_uncached

    def add_requests(self, scheduled: Any) -> None:
        if not scheduled.scheduled_new_reqs:
            return  # vLLM would upload its unchanged settings again
        self.cached = iter([new.num_computed_tokens for new in scheduled.scheduled_new_reqs])
        self.add_to_runner(scheduled)
        for new in scheduled.scheduled_new_reqs:
            terms, every = new.sampling_params.extra_args["tap"]
            if new.req_id not in self.tickets:
                self.tickets[new.req_id] = self.cutter.admit(terms)
                self.states[new.req_id] = {}
            slot = self.runner.req_states.req_id_to_index[new.req_id]
            self.slot_tickets[slot], self.slot_every[slot] = self.tickets[new.req_id], every

    def stage_uncached(self, slot: int, _start: int, ids: list[int]) -> None:
        """Only penalties read a request's cached tokens, and a fork has thousands of them."""
        cached = next(self.cached)
        self.stage_tokens(slot, cached, ids[cached:])

    def sample(self, hidden: torch.Tensor, batch: Any, _grammar: None) -> tuple[Any, Any, Any]:
        states = hidden[batch.logits_indices]
        logits = self.runner.model.compute_logits(states)
        brace_logits = self.cutter.before_sampling(logits)
        output = self.runner.sampler(logits, batch)

        slots = batch.idx_mapping_np
        seen = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        # After preemption the "prefill" holds generated tokens too, so count from the prompt.
        generated = seen - self.runner.req_states.prompt_len.np[slots]
        sampling = seen >= batch.prefill_len_np  # not part-way through a chunked prefill
        tickets = np.where(sampling, self.slot_tickets[slots], UNCUT)
        tokens = output.sampled_token_ids[:, 0]
        self.cutter.after_sampling(tokens, brace_logits, states, tickets, generated)

        every = self.slot_every[slots]
        due = np.flatnonzero(sampling & (every > 0) & (generated % np.maximum(every, 1) == 0))
        if due.size:
            # The copy ends before this step's tokens reach the host, and is read only after that.
            copies = states[to_device(due, states.device)].half().to("cpu", non_blocking=True)
            for row, state in zip(due.tolist(), copies.numpy(), strict=True):
                self.states[batch.req_ids[row]][int(generated[row])] = state
        return output, output.num_sampled, output.num_rejected

    def draw(self, logits: torch.Tensor, *batch: Any, **options: Any) -> tuple[Any, Any]:
        """Requests here use no penalties or biases, so few batches need vLLM's own draw."""
        from thinktrim.engines.on_vllm.nucleus import draw

        (slots, host_slots, positions, *_), known = batch, self.runner.sampler.sampling_states
        top_k = known.top_k.np[host_slots]
        if known.any_greedy(host_slots) or (top_k != top_k[0]).any():
            return self.stock_draw(logits, *batch, **options)
        settings = known.temperature.gpu, known.top_p.gpu, known.seeds.gpu
        return draw(logits, slots, positions, *settings, int(top_k[0])), logits

    def release(self, name: str, length: int) -> list[np.ndarray]:
        """The engine runs a step ahead, so there may be a state from after the last token."""
        del self.tickets[name]
        states = self.states.pop(name)
        return [states[position].copy() for position in sorted(states) if position < length]
