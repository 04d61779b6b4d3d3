"""Settings for solving problems under a fitted policy."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.data import DataConfig
from thinktrim.configs.fit import REPLY_HELP, ReplyName
from thinktrim.configs.model import ModelConfig, ScaleConfig
from thinktrim.configs.options import option

type PolicyName = Literal[
    "static",
    "dynamic",
    "threshold",
    "fixed",
    "confidence",
    "agreement",
    "answer-only",
    "no-thinking",
    "full",
]


@dataclass(frozen=True, kw_only=True)
class SolveConfig(DataConfig, ScaleConfig, ModelConfig):
    """Solve problems under a fitted policy.

    The model, the sampling and the problems default to those of the regressor's sweep, of whose
    problems the test split is used.
    """

    type: PolicyName | None = option(None, "the policy; the recommended one when not given")
    regressor: Path | None = option(
        None, "regressor.pkl or its folder; the latest when not given", existing=True
    )
    reply: ReplyName | None = option(None, f"{REPLY_HELP}; as fitted when not given")
    every: int | None = option(None, "tokens between decisions, as fitted", within=(1, inf))
    samples: int = option(1, "solutions for each problem", within=(1, inf))
    seed: int | None = option(None, "the seed; the sweep's when not given", within=(0, 2**31 - 1))
    out: Path | None = option(None, "where solutions go; TYPE_regressor_results when not given")
