"""OpenAI's chat request, and the shape of its errors."""

import secrets
from dataclasses import replace
from typing import Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from thinktrim.configs.model import Sampling
from thinktrim.configs.serve import EFFORTS

# Fields that cannot change a reply, and fields that are taken only at the value that changes none.
IGNORED = {
    *("model", "user", "metadata", "store", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "parallel_tool_calls"),
}
NEUTRAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "logit_bias": {},
    "stop": [],
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.response = JSONResponse({"error": error}, status)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[TextPart]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Chat(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    messages: list[Message]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0.01, le=1)
    seed: int | None = None

    @property
    def problem(self) -> str:
        content = self.messages[0].content
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def effort(self) -> float:
        return EFFORTS[self.reasoning_effort or "medium"]

    def sampling(self, fitted: Sampling) -> Sampling:
        given: dict[str, Any] = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if given.get("temperature", 1) < 0.01:
            given["temperature"] = 0
        return replace(fitted, **given)

    def engine_seed(self) -> int:
        return secrets.randbits(63) if self.seed is None else self.seed % 2**63


def read_chat(body: bytes) -> Chat:
    try:
        chat = Chat.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        field = str(fault["loc"][0]) if fault["loc"] else None
        raise Refusal(f"{field or 'The body'}: {fault['msg']}.", param=field) from None
    for name, value in (chat.model_extra or {}).items():
        if name not in IGNORED and value not in (None, NEUTRAL.get(name)):
            raise Refusal(f"{name} is not supported; leave it out.", param=name)
    if [message.role for message in chat.messages] != ["user"] or not chat.problem.strip():
        raise Refusal(
            "Send one user message that holds the problem; the server writes the rest of the"
            " prompt, as it was in the run.",
            param="messages",
        )
    if chat.reasoning_effort not in (None, *EFFORTS):
        raise Refusal(f"Use one of {', '.join(EFFORTS)}.", param="reasoning_effort")
    return chat
