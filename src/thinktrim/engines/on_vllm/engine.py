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
from thinktrim.engines.on_vllm.isolation import transformers_classes_kept
from thinktrim.engines.on_vllm.multi_step import MultiStepDecode
from thinktrim.engines.on_vllm.settings import MAX_REQUESTS, prepare, sampling_params, starting
from thinktrim.engines.on_vllm.speculation import DraftSchedule
from thinktrim.engines.on_vllm.startup import collect_rarely, quick_start
from thinktrim.models.markers import Markers
from thinktrim.models.weights import best_device, describe

DECODE_STEPS = 32
PLAN_TOKENS = 8192  # small, so that many forks take several overlapping steps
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
        defaults = shared | {
            "async_scheduling": False,  # `step` overlaps the host and the GPU itself
            "max_num_batched_tokens": PLAN_TOKENS,
        }
        self.collect_as_usual = collect_rarely()
        with starting(ValueError), quick_start(), transformers_classes_kept():
            from vllm import LLM

            self.llm = LLM(str(folder), **defaults | engine_args)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        self.decode_steps = 1 if self.scheduler.has_mamba_layers else DECODE_STEPS
        self.speculation = DraftSchedule.of(self.scheduler.vllm_config)
        self.core.collective_rpc("install_hook", args=(markers,))
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.block_size = cache.block_size
        self.free_tokens = cache.num_gpu_blocks * cache.block_size  # if every row reached its limit
        self.markers, self.device_name = markers, describe(best_device())
        self.dtype: torch.dtype = self.llm.model_config.dtype
        self.running: dict[str, Request] = {}
        self.numbers = count(1)
        self.lora: Any = None
        self.use_adapter(config.adapter)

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
        prompt = request.prompt + request.ids
        inner = InnerRequest(name, prompt, sampling, None, lora_request=self.lora)
        if request.parent and (hashes := request.parent.cache):
            # Hashing a long trunk again for each of its forks would cost more than their answers.
            inner.block_hashes += hashes[: request.inherited // self.scheduler.hash_block_size]
        inner._block_hasher = self.core.request_block_hasher
        inner.update_block_hashes()
        request.cache = inner.block_hashes if request.forkable else None
        self.core.add_request(inner)
        if request.inherited:
            # The cache drops its oldest first, so the newest trunk's forks go first. In the other
            # order, each trunk that had to be computed again would push out the next.
            self.scheduler.waiting.rotate(1)

    def step(self) -> list[Request]:
        """Prefills waiting requests, then decodes several tokens into reserved KV blocks.

        With a small model, vLLM's scheduler takes longer over each token than the GPU does.
        """
        decode = MultiStepDecode(
            self.scheduler, self.executor, self.speculation, self.running, self.markers.ends
        )
        finished = decode.run(self.decode_steps)
        for name in finished:
            if self.running[name].answering:
                self._uncache_answer(name)
        self.core.abort_requests(finished)
        decode.report()
        return self._collect(finished)

    def _uncache_answer(self, name: str) -> None:
        """No request will begin with it, and it would push out trunks that wait for their forks."""
        blocks = self.scheduler.kv_cache_manager
        first = (len(self.running[name].prompt) - len(self.markers.asking)) // self.block_size
        for group in blocks.get_blocks(name).blocks:
            blocks.evict_blocks({block.block_id for block in group[first:]})

    def _collect(self, names: list[str]) -> list[Request]:
        lengths = {name: len(self.running[name].ids) for name in names}
        for name, signals in self.core.collective_rpc("take_signals", args=(lengths,))[0].items():
            self.running[name].signals = signals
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
        from vllm.platforms import current_platform

        self.core.shutdown()
        # Its CUDA graphs' memory pool dies with it, and a later engine here would be given that.
        type(current_platform)._global_graph_pool = None
        del self.core, self.scheduler, self.executor, self.llm
        self.collect_as_usual()
        gc.collect()
        torch.cuda.empty_cache()


def _own_tokens(request: Request) -> int:
    """The cache that a request may come to fill; a forced answer's prompt is its parent's."""
    tokens = max(request.likely_tokens or request.max_tokens, request.given)
    return tokens + (0 if request.answering else len(request.prompt))
