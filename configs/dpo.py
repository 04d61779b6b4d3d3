"""Settings of DPO."""

import os
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, Literal

from thinktrim.configs.data import DataConfig
from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.configs.model import DrawConfig, ModelConfig, Sampling
from thinktrim.configs.options import Config, UserError, option

CLEARLY_LONGER = 1.2  # a right solution is rejected only at this many times the chosen one's length
LEAST_PROGRESS = 0.02  # an epoch helps if it saves this share of the best checkpoint's tokens
MOST_VALIDATION = 0.7  # of the problems that are not for testing
BREVITY = (
    "Keep your thinking very short: go straight to the solution, write only the essential steps,"
    " never restate the problem, never double-check, and stop thinking as soon as you have the"
    " answer. Keep the final reply short too."
)


type RecipeName = Literal["careful", "original"]
# What a setting is when it is not given.
RECIPES: dict[RecipeName, dict[str, Any]] = {
    "careful": {"pairing": "brief", "learning_rate": 2e-4, "epochs": 1}
    | {"lora_dropout": 0.0, "min_validation": 2000},
    "original": {"pairing": "shortest", "learning_rate": 1e-5, "epochs": 20}
    | {"lora_dropout": 0.05, "min_validation": 0},
}


def by_recipe(setting: str, help: str, **how: Any) -> Any:
    careful, original = (values[setting] for values in RECIPES.values())
    return option(None, f"{help} (default: {careful}; {original} with --recipe original)", **how)


def _as_swept(setting: str, help: str) -> Any:
    return option(None, f"{help} (default: the sweep's; {getattr(Sampling, setting)} with --data)")


@dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """What decides the weights, besides the model, the solutions and the seed."""

    pairing: Literal["brief", "shortest"] = by_recipe(
        "pairing", "pair a sweep's solutions with new, brief ones, or only with each other"
    )
    brevity: str = option(BREVITY, "the words that ask for a brief solution")
    min_validation: int = by_recipe(
        "min_validation",
        "hold out training problems until this many, or most of them, judge the adapter",
        within=(0, inf),
    )
    lora_rank: int = option(8, "the adapter's rank", within=(1, 512))
    lora_alpha: int = option(16, "the adapter is scaled by this over its rank", within=(1, inf))
    lora_dropout: float = by_recipe("lora_dropout", "on the adapter's input", within=(0, 0.9))
    lora_targets: tuple[str, ...] = option(
        ("q_proj", "k_proj", "v_proj", "o_proj"), "the layers to adapt"
    )
    learning_rate: float = by_recipe("learning_rate", "it falls linearly to 0", within=(0, 1))
    pairs_per_step: int = option(8, "pairs in an update, over all processes", within=(1, inf))
    epochs: int = by_recipe("epochs", "the most passes over the pairs", within=(1, inf))
    beta: float = option(0.1, "how firmly the model is held to its start", within=(1e-6, 100))
    dpo_weight: float = option(
        1.0, "the weight of DPO's loss; 0 trains on the chosen texts alone", within=(0, 1000)
    )
    likelihood_weight: float = option(
        1.0, "the weight of the chosen text's likelihood; 0 is plain DPO", within=(0, 1000)
    )


@dataclass(frozen=True, kw_only=True)
class DpoConfig(Recipe, DrawConfig, DataConfig, ModelConfig):
    """Train an adapter that thinks less, and keep it only if its accuracy holds."""

    recipe: RecipeName = option("careful", "the defaults; `original` has the original study's")
    model: str | None = option(
        None, "a hub name or a folder; the sweep's when not given", aliases=["--model-path"]
    )
    adapter: Path | None = option(None, "not supported: training starts from the plain model")
    gpu_memory_utilization: float = option(
        0.45, "vLLM's share of GPU memory, beside the trainer", within=(0.01, 1)
    )
    data: str | None = option(None, "a table with a row a solution, in place of a sweep")
    samples: int = option(1, "solutions for each held-out problem", within=(1, inf))
    temperature: float | None = _as_swept("temperature", "0 is greedy")
    top_p: float | None = _as_swept("top_p", "sample from the likeliest tokens with this mass")
    top_k: int | None = _as_swept("top_k", "sample from this many tokens; -1 is all")

    sweep: Path | None = option(
        None, "the sweep to make pairs from; the latest when not given", existing=True
    )
    solution_column: str | None = option(None, "the column of --data that holds the solutions")
    out: Path = option(Path("qwen-1.5B-dpo-lora"), "where the adapter and its checkpoints go")
    max_length: int | None = option(
        None, "leave out solutions past this many tokens, prompt included", within=(2, inf)
    )
    accumulation: int = option(1, "the fewest parts to split an update into", within=(1, inf))
    save_every: int = option(50, "updates between saves, besides each epoch's", within=(1, inf))

    max_accuracy_loss: float = option(
        MAX_ACCURACY_LOSS, "the accuracy that may be given up", within=(0.0001, 1)
    )
    patience: int = option(3, "stop after this many epochs that do not help", within=(1, inf))
    validation_problems: int | None = option(
        None, "the most problems to judge an epoch on; all when not given", within=(1, inf)
    )
    budget: int | None = option(
        None, "the most thinking tokens when judging; the sweep's largest", within=(0, inf)
    )
    test: bool = option(True, "score the model and the chosen adapter on the test problems")

    def __post_init__(self) -> None:
        self._default_to(RECIPES[self.recipe])
        super().__post_init__()
        if not (self.dpo_weight or self.likelihood_weight):
            raise UserError("--dpo-weight and --likelihood-weight are both 0; raise one.")
        if self.sweep and self.data:
            raise UserError("--sweep and --data both name solutions to learn from; give only one.")
        if self.endpoint:
            raise UserError("DPO trains weights, which a server keeps; drop --endpoint.")
        if self.adapter:
            raise UserError("DPO cannot start from --adapter; merge it into the model first.")
        if self.pairs_per_step % self.parts:
            raise UserError(
                f"{self.pairs_per_step} pairs a step do not split into {self.parts} equal parts;"
                " change --pairs-per-step, --accumulation or the number of processes."
            )

    @property
    def source(self) -> Path | str | None:
        return self.sweep or self.data

    @property
    def parts(self) -> int:
        """The batches that make one update, over all the processes that a launcher started."""
        return self.accumulation * int(os.environ.get("WORLD_SIZE", 1))
