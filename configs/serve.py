"""Settings of the server."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

from thinktrim.configs.fit import REPLY_HELP, ReplyName
from thinktrim.configs.model import ModelConfig
from thinktrim.configs.options import UserError, flag, option
from thinktrim.configs.solve import PolicyName

KEY_VARIABLE = "THINKTRIM_API_KEY"
MAX_BODY_BYTES = 256 * 1024
MAX_PROXIED_BYTES = 32 * 2**20  # a proxy passes on long prompts and images
MAX_CHOICES = 128  # of a prompt, and prompts of a completion
CHUNK_SECONDS = 0.04  # a stream sends the tokens of this long together
AUDIT_BACKLOG = 256  # audits that may wait; more are skipped
REQUESTS_AN_AUDIT = 16  # one audit runs at a time, and one more for so many requests in flight

# What each `reasoning_effort` asks for, in steps from the calibrated price.
NO_THINKING, NO_POLICY = -inf, inf
EFFORTS = {
    "none": NO_THINKING,
    "minimal": -2,
    "low": -1,
    "medium": 0,
    "high": 1,
    "xhigh": NO_POLICY,
    "max": NO_POLICY,
}
PLAIN_EFFORT = "off"  # the model as it is: no added instruction, and no forced answer


@dataclass(frozen=True, kw_only=True)
class LoadConfig(ModelConfig):
    """What of a run generates, and on which engine."""

    run: Path = option(help="a folder that run, fit, dpo or distill wrote", existing=True)
    type: PolicyName | None = option(None, "the policy; the recommended one when not given")
    reply: ReplyName | None = option(None, f"{REPLY_HELP}; as fitted when not given")
    budget: int | None = option(
        None, "the most thinking tokens when there is no policy to set them", within=(0, inf)
    )
    max_prompt_tokens: int = option(2048, "longer prompts are refused", within=(1, 32768))


@dataclass(frozen=True, kw_only=True)
class ServeConfig(LoadConfig):
    """Serve a run's policy or adapter at an OpenAI-compatible endpoint.

    The model, the prompt and the sampling default to those of the run.
    """

    cache_gib: float | None = option(
        None, "a fixed size for vLLM's cache, for a GPU that others share", within=(0.01, inf)
    )
    tool_call_parser: str | None = option(
        None, "vLLM's parser of tool calls; read from the template when not given"
    )
    reasoning_parser: str | None = option(
        None, "vLLM's parser of the plain model's thinking; read from the model when not given"
    )
    max_requests: int = option(
        1024, "requests that may run or wait at once; more get a 429", within=(1, inf)
    )
    audit: float = option(
        0.0, "the share of early stops to check against full thinking", within=(0, 1)
    )
    host: str = option("127.0.0.1", "the address; any but loopback needs an API key")
    port: int = option(8000, "0 takes a free one", within=(0, 65535))
    api_key: str | None = option(None, f"what clients must send; ${KEY_VARIABLE} when not given")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("cache_gib", "tool_call_parser", "reasoning_parser"):
            if self.endpoint and getattr(self, name):
                raise UserError(f"{flag(name)} is for vLLM in this process; set it on the server.")
