"""Settings of RP-OPSD."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.languages import LanguageFileConfig
from thinktrim.configs.model import LONG_PROMPTS_HELP, SPECULATE_HELP, PromptConfig, Sampling
from thinktrim.configs.options import Config, option

DISTILL_MODEL = "Qwen/Qwen3-1.7B"
PROGRESS, REPORT = "progress.json", "report.html"
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

# The guard stops a run when a score is below the base model's both by this much and by this many
# standard errors. It looks many times, so a 95% interval would stop sound runs.
GUARD_MARGIN = 0.1
GUARD_STANDARD_ERRORS = 3


@dataclass(frozen=True, kw_only=True)
class Objective(Config):
    teacher: Literal["policy", "frozen"] = option("policy", "frozen teaches with the adapter off")
    gate: bool = option(True, "weight tokens by the difference that the solution makes")
    gate_beta: float = option(2.0, "the gate's steepness", within=(0, 100))
    gate_tau: float = option(0.0, "the z-score at which the gate is half open", within=(-5, 5))
    gate_floor: float = option(0.05, "the least weight of a token", within=(0, 1))
    gate_decay: float = option(0.99, "the decay of the gate's moving averages", within=(0, 1))
    gate_warmup: float = option(
        0.05, "the share of steps with the gate off, and then phased in", within=(0, 1)
    )
    reference_weight: float = option(0.2, "the pull towards the base model", within=(0, 100))
    loss_temperature: float = option(1.1, "what the loss divides logits by", within=(0.01, 100))


@dataclass(frozen=True, kw_only=True)
class Recipe(Objective, Sampling):
    """What decides a run's result, and so cannot change when it is resumed."""

    language: str = option("swa", "the language to reason in, as a three-letter code")
    steps: int = option(100, "updates", within=(1, inf))
    effective_batch_size: int = option(32, "problems a step, over all processes", within=(1, inf))
    learning_rate: float = option(5e-6, "AdamW's rate, which decays linearly", within=(0, 1))
    max_grad_norm: float = option(0.1, "the gradient is clipped to this norm", within=(1e-9, 1e9))
    lora_rank: int = option(64, "the adapter's rank", within=(1, 512))
    lora_alpha: int = option(128, "the adapter's scale, times its rank", within=(1, inf))
    max_new_tokens: int = option(2048, "the longest completion", within=(1, inf))
    temperature: float = option(1.1, "of sampling; 0 is greedy", within=(0, 2))
    top_k: int = option(20, "sample from this many tokens; -1 is all", within=(-1, inf))
    guard_problems: int = option(
        32, "problems kept out of training for the guard, up to a fifth of them", within=(0, inf)
    )
    train_on_test: bool = option(False, "also train on test rows, when you score on other data")
    tidy_solutions: bool = option(
        True, "hide GSM8K's `####` and calculator notes, which a teacher would copy"
    )
    seed: int = option(42, "the seed of every random choice", within=(0, 2**31 - 1))


def training_file(language: str) -> str:
    return f"data/translated_{language}.json"


@dataclass(frozen=True, kw_only=True)
class RowsConfig(Config):
    problem_column: str | None = option(None, "the column of English problems")
    solution_column: str | None = option(None, "the column of English solutions")
    ignore_columns: tuple[str, ...] = option((), "columns not to use, whatever their names")


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RowsConfig, PromptConfig, LanguageFileConfig, Recipe):
    """Carry a model's English reasoning into another language, by gated self-distillation."""

    model: str = option(DISTILL_MODEL, "a hub name or a folder", aliases=["--model-path"])
    data: str | None = option(
        None, "rows of problem, problem_<language> and solution (default: data/translated_swa.json)"
    )
    translation_column: str | None = option(None, "the column of translated problems")
    max_prompt_tokens: int | None = option(None, LONG_PROMPTS_HELP, within=(1, inf))
    out: Path | None = option(None, "where checkpoints go (default: outputs/rp-opsd-<language>)")
    save_every: int = option(5, "steps between checkpoints", within=(1, inf))
    guard_every: int = option(10, "steps between checks for collapse; 0 is never", within=(0, inf))
    check: bool = option(False, "check the rows and the settings, and do not train")
    wandb: bool = option(False, "log to Weights & Biases too")

    batch_size: int = option(
        2, "completions in one backward pass", aliases=["--per-device-batch-size"], within=(1, inf)
    )
    engine: Literal["auto", "vllm", "transformers"] = option("auto", "auto takes vLLM on a GPU")
    gpu_memory_utilization: float = option(0.4, "vLLM's share of GPU memory", within=(0.01, 1))
    speculate: bool = option(True, SPECULATE_HELP)
    attention: str | None = option(None, "flash_attention_2 when it is installed, else sdpa")
    compile: bool = option(True, "on a GPU, compile the layers and the loss")
    float32: bool = option(False, "compute in float32 even where bfloat16 is faster")
    trust_remote_code: bool = option(False, "run the code in the model's folder")

    @property
    def source(self) -> str:
        return self.data or training_file(self.language)

    @property
    def folder(self) -> Path:
        return self.out or Path(f"outputs/rp-opsd-{self.language}")
