"""The routes, which are the same on both engines."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from thinktrim.configs.serve import CHUNK_SECONDS, MAX_BODY_BYTES
from thinktrim.data.problems import Problem
from thinktrim.engines import Request
from thinktrim.serve.protocol import Chat, Refusal, read_chat
from thinktrim.serve.reply import Reply
from thinktrim.serve.service import Service

type Json = dict[str, Any]


def make_app(service: Service, run: Callable[[Request], Awaitable[None]]) -> FastAPI:
    handlers: dict[Any, Any] = dict.fromkeys((Refusal, HTTPException, Exception), _error)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    name, started = service.name, int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/v1/models")
    async def models() -> Json:
        model = {"id": name, "object": "model", "created": started, "owned_by": "thinktrim"}
        return {"object": "list", "data": [model]}

    @app.post("/v1/chat/completions")
    async def complete(http: HttpRequest) -> Response:
        chat = read_chat(await _body(http))
        reply = _reply(service, chat)
        hung_up = asyncio.create_task(_disconnection(http))
        head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": name}
        generating = asyncio.create_task(reply.generate(run, hung_up.done))
        if chat.stream:
            chunks = _chunks(chat, reply, generating, hung_up)
            return StreamingResponse(_events(head, chunks), media_type="text/event-stream")
        await generating
        if hung_up.done():
            return Response(status_code=499)  # for the metrics only
        message = {"role": "assistant"} | _texts(*reply.rest())
        choice = {"index": 0, "message": message} | _ending(reply)
        body = {"object": "chat.completion", "choices": [choice], "usage": reply.usage}
        return JSONResponse(head | body)

    return app


def _reply(service: Service, chat: Chat) -> Reply:
    if not service.offers(chat.effort):
        raise Refusal(
            "This reasoning_effort needs a calibrated policy, and this run has none; use none,"
            " medium or off.",
            param="reasoning_effort",
        )
    thinker, problem = service.thinker, Problem.from_text(chat.problem)
    longest = service.longest_prompt
    if (length := len(thinker.prompt(problem, service.budget))) > longest:
        raise Refusal(
            f"The prompt has {length:,} tokens, and {longest:,} is the most; shorten the problem.",
            param="messages",
            code="context_length_exceeded",
        )
    job = service.solve(problem, chat.sampling(thinker.sampling), chat.engine_seed(), chat.effort)
    return Reply(job, thinker.model.prompter, chat.max_completion_tokens or chat.max_tokens)


async def _chunks(
    chat: Chat, reply: Reply, generating: asyncio.Task[None], hung_up: asyncio.Task[None]
) -> AsyncIterator[Json]:
    def chunk(delta: Json, **ending: Any) -> Json:
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": None} | ending]}

    def changes(texts: tuple[str, str]) -> Json:
        return {name: text for name, text in _texts(*texts).items() if text}

    yield chunk({"role": "assistant", "content": ""})
    while not generating.done():
        if delta := changes(reply.progress()):
            yield chunk(delta)
        await asyncio.wait([generating], timeout=CHUNK_SECONDS)
    await generating
    if hung_up.done():
        return
    yield chunk(changes(reply.rest()), **_ending(reply))
    if chat.stream_options and chat.stream_options.include_usage:
        yield {"choices": [], "usage": reply.usage}


async def _events(head: Json, chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _texts(reasoning: str, answer: str) -> Json:
    """Clients are split over what the reasoning is called."""
    return {"reasoning": reasoning, "reasoning_content": reasoning, "content": answer}


def _ending(reply: Reply) -> Json:
    return {"finish_reason": "length" if reply.ended == "length" else "stop", "ended": reply.ended}


async def _body(http: HttpRequest) -> bytes:
    body = b""
    with suppress(ClientDisconnect):
        async for piece in http.stream():
            if len(body := body + piece) > MAX_BODY_BYTES:
                raise Refusal(f"The body is over {MAX_BODY_BYTES:,} bytes; send less.", 413)
    return body


async def _disconnection(http: HttpRequest) -> None:
    """Returns when the client has gone, or has had its whole response."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _error(_: HttpRequest, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response
    if isinstance(error, HTTPException):
        return Refusal(error.detail, error.status_code).response
    return Refusal("The server failed; its log says why.", 500).response
