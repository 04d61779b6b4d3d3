"""The vLLM engine: requests go straight to its core, in this process, as token ids."""

import gc
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

import torch

from thinktrim.configs.model import ModelConfig
from thinktrim.engines.interface import Request, StopRule
from thinktrim.engines.on_vllm.settings import MAX_REQUESTS, prepare, sampling_params, starting
from thinktrim.prompts import Markers
from thinktrim.weights import best_device, describe

BURST = 32
FULL_BATCH = 384  # rows past which reading the weights is a small part of a step
HEADROOM = 512  # tokens that each row can still grow by, before any has to be preempted


class VllmEngine:
    name = "vllm"

    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        markers: Markers,
        length: int,
        *,
        lora_rank: int = 0,
        **engine_args: Any,
    ) -> None:
        """`lora_rank` makes room for adapters to come; `engine_args` go to `vllm.LLM`."""
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        shared = prepare(config, length, lora_rank, engine_args.get("max_num_seqs", MAX_REQUESTS))
        from vllm import LLM

        defaults = shared | {
            "async_scheduling": False,  # `step` overlaps the host and the GPU itself
            "skip_tokenizer_init": True,
        }
        with starting(ValueError):
            self.llm = LLM(str(folder), **defaults | engine_args)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        self.burst = 1 if self.scheduler.has_mamba_layers else BURST
        self.scheduler.num_lookahead_tokens = self.burst - 1
        self.core.collective_rpc("install_tap", args=(markers,))
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.block_size = cache.block_size
        self.free_tokens = cache.num_gpu_blocks * cache.block_size  # if every row reached its limit
        self.markers, self.device_name = markers, describe(best_device())
        self.dtype: torch.dtype = self.llm.model_config.dtype
        self.running: dict[str, Request] = {}
        self.numbers = count(1)
        self.lora: Any = None
        self.use_adapter(config.adapter)
        gc.set_threshold(100_000)  # each collection walks every token of every waiting fork

    def has_room(self) -> bool:
        """Few traces reach their limit, so a thin batch is filled even if all of them might."""
        rows = len(self.running)
        if self.free_tokens > 0:
            return rows < MAX_REQUESTS
        unused = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        return rows < FULL_BATCH and unused > rows * HEADROOM

    def submit(self, request: Request) -> None:
        from vllm.v1.request import Request as InnerRequest

        assert len(request.prompt) + request.max_tokens <= self.scheduler.max_model_len
        name = str(next(self.numbers))
        self.running[name] = request
        self.free_tokens -= _own_tokens(request)
        sampling = sampling_params(request, self.markers)
        inner = InnerRequest(name, request.prompt, sampling, None, lora_request=self.lora)
        if request.answering and (parent := request.parent) and parent.cache:
            # Hashing a long trunk again for each of its forks would cost more than their answers.
            shared = max(len(request.prompt) - len(self.markers.closing), 0)
            inner.block_hashes += parent.cache[: shared // self.scheduler.hash_block_size]
        inner._block_hasher = self.core.request_block_hasher
        inner.update_block_hashes()
        request.cache = inner.block_hashes if request.forkable else None
        self.core.add_request(inner)
        if request.answering:
            # The cache drops its oldest first, so the newest trunk's forks go first. In the other
            # order, each trunk that had to be computed again would push out the next.
            self.scheduler.waiting.rotate(1)

    def step(self) -> list[Request]:
        """Schedules once, then decodes a burst of tokens in the blocks that were set aside.

        With a small model, vLLM's scheduler takes longer over each token than the GPU does.
        """
        plan = self.scheduler.schedule()
        if not plan.total_num_scheduled_tokens:
            self.executor.execute_model(plan)
            return []
        inner, ends = self.scheduler.requests, self.markers.ends
        rows = {
            n: self.running[n] for n in plan.num_scheduled_tokens if not inner[n].is_prefill_chunk
        }
        finished: list[str] = []
        pending = self._launch(plan)
        for left in reversed(range(self.burst)):
            # The next step is launched before this one is read, so the GPU does not wait.
            worthwhile = left and len(finished) <= len(rows) // 2
            following = self._launch_next(rows) if worthwhile else None
            output = pending.result()
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if name in rows and rows[name].add(tokens[0], ends):
                    del rows[name]
                    finished.append(name)
            if (pending := following) is None:
                break
        self._report(plan, rows, finished)
        return self._collect(finished)

    def _launch(self, plan: Any) -> Any:
        self.executor.execute_model(plan, non_block=True)
        return self.executor.sample_tokens(None, non_block=True)

    def _launch_next(self, rows: dict[str, Request]) -> Any:
        """One more token for each row that has room for it after the one now on its way."""
        from vllm.v1.core.sched.output import SchedulerOutput

        going = {name: row for name, row in rows.items() if len(row.ids) + 1 < row.max_tokens}
        if not going:
            return None
        plan = SchedulerOutput.make_empty()
        plan.num_scheduled_tokens = dict.fromkeys(going, 1)
        plan.total_num_scheduled_tokens = len(going)
        cached = plan.scheduled_cached_reqs
        cached.req_ids, cached.new_block_ids = list(going), [None] * len(going)
        cached.num_output_tokens = [len(row.ids) + 1 for row in going.values()]
        cached.num_computed_tokens = [len(row.prompt) + len(row.ids) for row in going.values()]
        return self._launch(plan)

    def _report(self, plan: Any, rows: dict[str, Request], finished: list[str]) -> None:
        """Brings the scheduler up to date, as if the burst's last token had been its only one."""
        from vllm.v1.outputs import ModelRunnerOutput

        for name in finished:
            if self.running[name].answering:
                self._uncache_answer(name)
        self.core.abort_requests(finished)
        for name, row in rows.items():
            inner = self.scheduler.requests[name]
            skipped = row.ids[inner.num_output_tokens : -1]
            inner.append_output_token_ids(skipped)
            inner.num_computed_tokens += len(skipped)
        names = list(plan.num_scheduled_tokens)
        last = [rows[name].ids[-1:] if name in rows else [] for name in names]
        order = {name: index for index, name in enumerate(names)}
        self.scheduler.update_from_output(plan, ModelRunnerOutput(names, order, last))

    def _uncache_answer(self, name: str) -> None:
        """No request will begin with it, and it would push out trunks that wait for their forks."""
        blocks = self.scheduler.kv_cache_manager
        first = (len(self.running[name].prompt) - len(self.markers.asking)) // self.block_size
        for group in blocks.get_blocks(name).blocks:
            blocks.evict_blocks({block.block_id for block in group[first:]})

    def _collect(self, names: list[str]) -> list[Request]:
        lengths = {name: len(self.running[name].ids) for name in names}
        for name, states in self.core.collective_rpc("take_states", args=(lengths,))[0].items():
            self.running[name].states = states
        finished = [self.running.pop(name) for name in names]
        self.free_tokens += sum(map(_own_tokens, finished))
        return finished

    def use_rule(self, rule: StopRule | None) -> None:
        self.core.collective_rpc("use_rule", args=(rule,))

    def use_adapter(self, folder: Path | None) -> None:
        from vllm.lora.request import LoRARequest

        # vLLM keys both loaded adapters and cached prefixes by this number, so it is never reused.
        number = next(self.numbers)
        self.lora = folder and LoRARequest(f"adapter-{number}", number, str(folder))

    def overwrite(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Replaces some of the model's weights, which are named as in its checkpoint."""
        self.llm.apply_model(lambda served: served.load_weights(weights))
        self.core.reset_prefix_cache()

    def close(self) -> None:
        self.core.shutdown()
        del self.core, self.scheduler, self.executor, self.llm
        gc.collect()
        torch.cuda.empty_cache()


def _own_tokens(request: Request) -> int:
    """The cache that a request may come to fill; a fork's prompt is its parent's."""
    return request.max_tokens + (0 if request.parent else len(request.prompt))
