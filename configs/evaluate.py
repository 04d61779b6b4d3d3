"""Settings of evaluation."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.data import DataConfig
from thinktrim.configs.model import DrawConfig, ModelConfig, Sampling
from thinktrim.configs.options import option
from thinktrim.configs.sweep import BUDGETS


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(DrawConfig, Sampling, DataConfig, ModelConfig):
    """Score a model or an adapter on a file of problems."""

    budget: int = option(max(BUDGETS), "the most thinking tokens", within=(0, inf))
    split: Literal["all", "train", "validation", "test"] = option("all", "the problems to use")
    out: Path = option(Path("outputs/evaluation"), "where solutions and scores go")
