"""Settings of the budget sweep."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.data import DataConfig
from thinktrim.configs.model import DrawConfig, ModelConfig, Sampling, ScaleConfig
from thinktrim.configs.options import Config, UserError, option

BUDGETS = (100, 366, 633, 900, 1166, 1433, 1700, 1966, 2233, 2500)

ANSWER_TOKENS = 48  # the longest forced answer; it ends sooner when its box closes
REPLY_TOKENS = 512  # the longest reply after thinking that ended by itself
OVERRUN_SHARE, OVERRUN_TOKENS = 0.1, 64  # how far a prompted budget may be overrun


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(Config):
    budgets: tuple[int, ...] = option(BUDGETS, "thinking budgets, in tokens")
    control: Literal["forced", "prompted"] | None = option(
        None, "cut the thinking, or ask for a length; prompted for L1 models when not given"
    )
    every: int = option(50, "tokens between hidden states", within=(1, inf))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.budgets or min(self.budgets) < 0 or len(set(self.budgets)) < len(self.budgets):
            raise UserError(
                f"--budgets is {list(self.budgets)}; give different token counts, none negative,"
                " as in --budgets 100 400 1600."
            )


@dataclass(frozen=True, kw_only=True)
class SweepConfig(DrawConfig, Sampling, BudgetConfig, DataConfig, ScaleConfig, ModelConfig):
    """Solve each problem at each budget, and keep the hidden states."""

    data: str | None = option("data/math.parquet", "problems: a file, a folder or a hub name")
    generated_dir: Path = option(Path("generated/math"), "where solutions go", aliases=["--out"])
    hidden_dir: Path | None = option(None, "where states go; GENERATED_DIR/_states when not given")


@dataclass(frozen=True, kw_only=True)
class AimeSweepConfig(SweepConfig):
    """Sweep AIME, a second data set to test on, with the model of the latest sweep."""

    data: str | None = option("data/aime.parquet", "problems: a file, a folder or a hub name")
    generated_dir: Path = option(Path("generated/aime"), "where solutions go", aliases=["--out"])
