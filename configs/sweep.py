"""Settings of the budget sweep."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal

from thinktrim.configs.data import DataConfig
from thinktrim.configs.fit import GoldConfig
from thinktrim.configs.model import DrawConfig, ModelConfig, Sampling, ScaleConfig
from thinktrim.configs.options import Config, UserError, option

BUDGETS = (100, 366, 633, 900, 1166, 1433, 1700, 1966, 2233, 2500)  # L1's, for prompted sweeps
MAX_BUDGET = 8192  # a forced sweep lets traces finish within this, or within the model's context
PICKED_BUDGETS = 10  # the most that it then picks from their lengths
EVERY, EVERY_IN_LONG_TRACES = 50, 100  # long ones are allowed more than the largest of BUDGETS

ANSWER_TOKENS, JSON_ANSWER_TOKENS = 48, 256  # the longest forced answer; most end sooner
REPLY_TOKENS = 4096  # a reply may take this or the largest budget, which stops only one that loops
OVERRUN_SHARE, OVERRUN_TOKENS = 0.1, 64  # how far a prompted budget may be overrun


def longest_reply(budget: int) -> int:
    return max(REPLY_TOKENS, budget)


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(Config):
    budgets: tuple[int, ...] | None = option(
        None,
        "thinking budgets, in tokens (default: picked from the traces' lengths; when prompted,"
        f" {' '.join(map(str, BUDGETS))})",
    )
    max_budget: int | None = option(
        None,
        f"the limit on thinking, without --budgets (default: {MAX_BUDGET}, within the context)",
        within=(1, inf),
    )
    control: Literal["forced", "prompted"] | None = option(
        None, "cut the thinking, or ask for a length; prompted for L1 models when not given"
    )
    every: int | None = option(
        None,
        f"tokens between checkpoints (default: {EVERY}, or {EVERY_IN_LONG_TRACES} with a budget"
        f" over {max(BUDGETS)})",
        within=(1, inf),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (budgets := self.budgets) is None:
            return
        if not budgets or min(budgets) < 0 or len(set(budgets)) < len(budgets):
            raise UserError(
                f"--budgets is {list(budgets)}; give different token counts, none negative,"
                " as in --budgets 100 400 1600."
            )
        if self.max_budget is not None:
            raise UserError("--budgets and --max-budget both set the largest budget; give one.")


@dataclass(frozen=True, kw_only=True)
class SweepConfig(
    GoldConfig, DrawConfig, Sampling, BudgetConfig, DataConfig, ScaleConfig, ModelConfig
):
    """Solve each problem at each budget, and keep the hidden states."""

    data: str | None = option("data/math.parquet", "problems: a file, a folder or a hub name")
    generated_dir: Path = option(Path("generated/math"), "where solutions go", aliases=["--out"])
    hidden_dir: Path | None = option(None, "where states go; GENERATED_DIR/_states when not given")


@dataclass(frozen=True, kw_only=True)
class AimeSweepConfig(SweepConfig):
    """Sweep AIME, a second data set to test on, with the model of the latest sweep."""

    data: str | None = option("data/aime.parquet", "problems: a file, a folder or a hub name")
    generated_dir: Path = option(Path("generated/aime"), "where solutions go", aliases=["--out"])
