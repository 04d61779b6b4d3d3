"""vLLM as `vllm serve` runs it: an asynchronous engine in another process, with the tap in it."""

import asyncio
import os
from dataclasses import asdict
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from thinktrim.configs.model import ModelConfig, Sampling
from thinktrim.engines.interface import Request
from thinktrim.engines.on_vllm.settings import prepare, sampling_params, starting
from thinktrim.engines.on_vllm.tap import Tap, WorkerExtension
from thinktrim.models.prompts import Markers

if TYPE_CHECKING:
    from fastapi import FastAPI

type RuleSource = tuple[str, str]  # a function's name, and the path that it loads a rule from


class VllmBackend:
    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        markers: Markers,
        length: int,
        *,
        rule: RuleSource | None,
        **engine_args: Any,
    ) -> None:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA cannot be forked
        arguments = prepare(config, length) | {
            "worker_extension_cls": f"{__name__}.ServingExtension",
            "scheduler_cls": f"{__package__}.scheduler.GroupingScheduler",
            "async_scheduling": True,
        }
        # Many of a server's steps take in a prompt, and only a compiled model has graphs for those.
        del arguments["compilation_config"]
        from vllm import AsyncEngineArgs
        from vllm.lora.request import LoRARequest
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.system_utils import set_ulimit
        from vllm.v1.engine.async_llm import AsyncLLM

        set_ulimit()
        with starting(ValueError, RuntimeError):
            self.llm = AsyncLLM.from_engine_args(
                AsyncEngineArgs(model=str(folder), **arguments | engine_args),
                usage_context=UsageContext.OPENAI_API_SERVER,
            )
        self.markers, self.rule, self.numbers = markers, rule, count()
        self.lora = config.adapter and LoRARequest("adapter", 1, str(config.adapter))

    async def start(self, app: "FastAPI") -> asyncio.Task[None]:
        from vllm.entrypoints.serve.instrumentator.metrics import attach_router

        attach_router(app)
        self.llm._run_output_handler()
        await self.llm.collective_rpc("start_tap", args=(asdict(self.markers), self.rule))
        # The first request compiles the sampler and loads the adapter; no client should wait on it.
        await self.run(Request(self.markers.closing, 2, Sampling(), seed=0, budget=1))
        return self.llm.output_handler

    async def run(self, request: Request) -> None:
        """`AsyncLLM.generate`, except that nothing is built and no task wakes for each token."""
        from vllm.v1.engine.output_processor import RequestOutputCollector

        inner = self._inner(request)
        name, outputs = inner.request_id, self.llm.output_processor
        result = RequestOutputCollector(inner.params.output_kind, name)
        outputs.add_request(inner, None, queue=result)
        outputs.request_states[name].detokenizer = Follower(request, self.markers)
        await self.llm.engine_core.add_request_async(inner)
        await result.get()
        if request.states_every:
            taken = await self.llm.collective_rpc("state_bytes", args=(name, len(request.ids)))
            request.states = [np.frombuffer(state, np.float16) for state in taken[0]]

    def _inner(self, request: Request) -> Any:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling = sampling_params(
            request,
            self.markers,
            stop_token_ids=list(self.markers.ends),
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )
        name, prompt = str(next(self.numbers)), tokens_input(request.prompt)
        inputs = self.llm.input_processor
        inner = inputs.process_inputs(name, prompt, sampling, ("generate",), lora_request=self.lora)
        inputs.assign_request_id(inner)
        return inner

    def close(self) -> None:
        self.llm.shutdown()


class Follower:
    """Stands in for a request's detokenizer, so vLLM ends and counts it as for a stop string."""

    def __init__(self, request: Request, markers: Markers) -> None:
        self.request, self.ends, self.output_token_ids = request, markers.ends, request.ids

    def update(self, tokens: list[int], _stopped: bool) -> str | None:
        for token in tokens:
            if self.request.add(token, self.ends):
                return "stop"
        return None

    def get_next_output_text(self, _finished: bool, _delta: bool) -> str:
        return ""


class ServingExtension(WorkerExtension):
    """Calls reach these from another process, so they take and return only plain values."""

    def start_tap(self, markers: dict[str, Any], rule: RuleSource | None) -> None:
        ends = frozenset(markers.pop("ends"))
        self._tap = ServingTap(self.model_runner, Markers(ends=ends, **markers))
        self.use_rule(resolve_name(rule[0])(Path(rule[1])) if rule else None)

    def state_bytes(self, name: str, length: int) -> list[bytes]:
        return [state.tobytes() for state in self._tap.release(name, length)]


class ServingTap(Tap):
    """Forgets requests as they end, except those whose states are still to be taken."""

    def add_requests(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids:
            if name in self.tickets and not self.states[name]:
                self.release(name, 0)
        super().add_requests(scheduled)
