"""What the main job does with a fitted policy: solve with it, and sweep again as it was swept."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from thinktrim.configs.run import RunConfig
from thinktrim.configs.solve import PolicyName, SolveConfig
from thinktrim.configs.sweep import SweepConfig
from thinktrim.data.problems import Problem
from thinktrim.generation.runtime import Runtime
from thinktrim.regressor.solve import solve
from thinktrim.regressor.storage import FILE, Regressor, load_regressor


def worth_generating(regressor: Regressor) -> list[PolicyName]:
    """The learnt policies, and whichever is recommended. The others are replayed."""
    learnt: dict[PolicyName, object] = {"static": regressor.static, "dynamic": regressor.dynamic}
    kinds = [kind for kind, policy in learnt.items() if policy]
    if regressor.recommended not in (*kinds, "full"):
        kinds.append(regressor.recommended)
    return kinds


def solve_with(
    config: RunConfig,
    runtime: Runtime,
    fitted: Path,
    kinds: Iterable[PolicyName],
    problems: Sequence[Problem],
    into: Path,
) -> list[Path]:
    regressor, folders = load_regressor(fitted / FILE), []
    for kind in kinds:
        folders.append(into / f"{kind}_{fitted.name}_results")
        solving = config.to(SolveConfig, type=kind, regressor=fitted / FILE, out=folders[-1])
        solve(solving, runtime, problems, regressor)
    return folders


def swept_alike(config: RunConfig, regressor: Regressor, **changes: Any) -> SweepConfig:
    budgets, every = tuple(regressor.budgets), regressor.settings["every"]
    return config.to(SweepConfig, budgets=budgets, max_budget=None, every=every, **changes)
