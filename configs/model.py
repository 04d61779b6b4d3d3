"""Which model generates, on which engine, and how it samples."""

from dataclasses import dataclass
from datetime import date
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.options import Config, UserError, option

type StyleName = Literal["r1", "l1-exact", "l1-max", "qwen3", "plain"]
# What a template is told that today is. It is fixed, so that runs on different days compare.
TEMPLATE_DATE = "2027-01-02"
SPECULATE_HELP = "on vLLM, verify n-gram drafts: the same distribution, sooner"
LONG_PROMPTS_HELP = "leave out, and count, the problems whose prompts have more tokens"


@dataclass(frozen=True, kw_only=True)
class PromptConfig(Config):
    style: StyleName | None = option(None, "the prompt style; read from the model when not given")
    think_open: str | None = option(None, "what opens the thinking; read from the template")
    think_close: str | None = option(None, "what closes the thinking; read from the template")
    template_date: str | None = option(
        None, f"today, for a template that writes it; a run's own, or else {TEMPLATE_DATE}"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        markers = self.think_open, self.think_close
        if markers != (None, None) and not all(each and each.strip() for each in markers):
            raise UserError(
                "One marker of the thinking is missing; give --think-open and --think-close."
            )
        if self.think_open and self.style == "plain":
            raise UserError("--style plain has no thinking to mark; drop it, or the markers.")
        try:
            date.fromisoformat(self.template_date or TEMPLATE_DATE)
        except ValueError:
            raise UserError(
                f"--template-date {self.template_date} is not a date; write it as {TEMPLATE_DATE}."
            ) from None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(PromptConfig):
    model: str | None = option(None, "a hub name or a folder", aliases=["--model-path"])
    adapter: Path | None = option(None, "a LoRA adapter to apply to the model", existing=True)
    max_prompt_tokens: int | None = option(None, LONG_PROMPTS_HELP, within=(1, inf))
    engine: Literal["auto", "vllm", "transformers"] = option("auto", "auto takes vLLM on a GPU")
    endpoint: str | None = option(
        None, "generate on this OpenAI-compatible server, such as http://localhost:8000/v1"
    )
    batch_size: int = option(
        64,
        "rows that transformers generates at once; vLLM fills the GPU whatever this is",
        aliases=["--batch"],
        within=(1, inf),
    )
    gpu_memory_utilization: float = option(0.85, "vLLM's share of GPU memory", within=(0.01, 1))
    tensor_parallel_size: int = option(1, "GPUs that vLLM splits a model over", within=(1, inf))
    speculate: bool = option(True, SPECULATE_HELP)
    trust_remote_code: bool = option(False, "run the code in the model's folder")


@dataclass(frozen=True, kw_only=True)
class ScaleConfig(Config):
    replicas: int | None = option(
        None,
        "engines on each GPU, or processes on a CPU; sized to the job when not given",
        within=(1, 64),
    )
    ray_address: str | None = option(None, "generate on this Ray cluster: HOST:PORT, or auto")


@dataclass(frozen=True, kw_only=True)
class Sampling(Config):
    temperature: float = option(0.6, "0 is greedy", within=(0, 2))
    top_p: float = option(0.95, "sample from the likeliest tokens with this mass", within=(0.01, 1))
    top_k: int = option(-1, "sample from this many tokens; -1 is all", within=(-1, inf))

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.temperature < 0.01:
            raise UserError("--temperature is too small to sample with; use 0 for greedy decoding.")


@dataclass(frozen=True, kw_only=True)
class DrawConfig(Config):
    samples: int = option(1, "solutions for each problem", within=(1, inf))
    seed: int = option(0, "the seed of every random choice", within=(0, 2**31 - 1))
