"""vLLM as `vllm serve` runs it: an asynchronous engine in another process, with the hook in it."""

import asyncio
import logging
import os
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from thinktrim.configs.model import Sampling
from thinktrim.configs.serve import ServeConfig
from thinktrim.engines.interface import Request, Signals
from thinktrim.engines.on_vllm import routes
from thinktrim.engines.on_vllm.settings import prepare, sampling_params, starting
from thinktrim.engines.on_vllm.speculation import new_secret
from thinktrim.models.markers import Markers
from thinktrim.models.model import Model

type RuleSource = tuple[str, str, str]  # see `HookedWorker.start_serving`

log = logging.getLogger(__name__)
NO_ROUTES = "vLLM's own routes did not start, so only what the policy covers is served"


class VllmBackend:
    routes: ASGIApp  # once started

    def __init__(
        self, model: Model, name: str, config: ServeConfig, rule: RuleSource | None
    ) -> None:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA cannot be forked
        prompter, adapter = model.prompter, model.config.adapter
        arguments = prepare(model.config, model.context) | {
            "scheduler_cls": f"{__package__}.scheduler.SpeculativeScheduler",
            "async_scheduling": True,
            "served_model_name": name,
            "kv_cache_memory_bytes": config.cache_gib and int(config.cache_gib * 2**30),
            "skip_tokenizer_init": False,  # vLLM's own routes take text
            "reasoning_parser": config.reasoning_parser or routes.reasoning_parser(prompter) or "",
        }
        # Many of a server's steps take in a prompt, and only a compiled model has graphs for those.
        del arguments["compilation_config"]
        from vllm import AsyncEngineArgs
        from vllm.lora.request import LoRARequest
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.system_utils import set_ulimit
        from vllm.v1.engine.async_llm import AsyncLLM

        routes.check_parsers(config)
        set_ulimit()
        with starting(ValueError, RuntimeError):
            self.llm = AsyncLLM.from_engine_args(
                AsyncEngineArgs(model=str(model.folder), **arguments),
                usage_context=UsageContext.OPENAI_API_SERVER,
            )
        self.name, self.markers, self.rule, self.numbers = name, prompter.markers, rule, count()
        self.tool_parser = config.tool_call_parser or routes.tool_call_parser(prompter)
        self.lora = adapter and LoRARequest(name, 1, str(adapter))
        self.fields: dict[str, set[str]] = {}

    async def start(self) -> asyncio.Future[None]:
        self.llm._run_output_handler()
        await self.llm.collective_rpc("start_serving", args=(asdict(self.markers), self.rule))
        # The first request compiles the sampler and loads the adapter; no client should wait on it.
        await self.run(Request(self.markers.closing, 2, Sampling(), seed=0, budget=1))
        try:
            self.routes = await routes.stock_app(self.llm, self.name, self.tool_parser, self.lora)
            self.fields = routes.known_fields()
        except Exception:  # they import much that the policy does not need
            log.exception("%s.", NO_ROUTES)
            error = {"message": f"{NO_ROUTES}; the server's log says why.", "type": "server_error"}
            self.routes = JSONResponse({"error": error | {"param": None, "code": None}}, 501)
        return self.llm.output_handler

    async def run(self, request: Request) -> None:
        """`AsyncLLM.generate`, except that nothing is built and no task wakes for each token."""
        from vllm.v1.engine.output_processor import RequestOutputCollector

        wanted = bool(request.states_every or (self.rule and request.budget is not None))
        inner = self._inner(request, wanted)
        name, outputs = inner.request_id, self.llm.output_processor
        result = RequestOutputCollector(inner.params.output_kind, name)
        outputs.add_request(inner, None, queue=result)
        outputs.request_states[name].detokenizer = Follower(request, self.markers)
        try:
            await self.llm.engine_core.add_request_async(inner)
            await result.get()
        except asyncio.CancelledError:
            await self.llm.abort(name, internal=True)
            if wanted:
                await self._take_signals(name, 0)  # or the worker would keep them for ever
            raise
        if wanted:
            request.signals = await asyncio.shield(self._take_signals(name, len(request.ids)))

    async def _take_signals(self, name: str, length: int) -> Signals:
        taken = await self.llm.collective_rpc("take_plain_signals", args=(name, length))
        *vectors, scores, margin = taken[0]
        states, windows = ([np.frombuffer(v, np.float16) for v in kind] for kind in vectors)
        return Signals(states, windows, scores, margin)

    def _inner(self, request: Request, kept: bool) -> Any:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling = sampling_params(
            request,
            self.markers,
            kept,
            stop_token_ids=list(self.markers.ends),
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )
        # The requests of one reply share their drafts.
        secret = (request.parent and request.parent.cache) or new_secret()
        sampling.extra_args["secret"] = request.cache = secret
        name, prompt = str(next(self.numbers)), tokens_input(request.prompt + request.ids)
        inputs = self.llm.input_processor
        inner = inputs.process_inputs(name, prompt, sampling, ("generate",), lora_request=self.lora)
        inputs.assign_request_id(inner)
        return inner

    async def close(self) -> None:
        self.llm.shutdown()


class Follower:
    """Stands in for a request's detokenizer, so vLLM ends and counts it as for a stop string."""

    def __init__(self, request: Request, markers: Markers) -> None:
        self.request, self.ends = request, markers.ends

    @property
    def output_token_ids(self) -> list[int]:
        return self.request.ids[self.request.given :]

    def update(self, tokens: list[int], _stopped: bool) -> str | None:
        for token in tokens:
            if self.request.add(token, self.ends):
                return "stop"
        return None

    def get_next_output_text(self, _finished: bool, _delta: bool) -> str:
        return ""
