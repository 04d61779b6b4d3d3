"""The solve stage: really generates under a fitted policy."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from thinktrim.configs.model import DrawConfig
from thinktrim.configs.solve import PolicyName, SolveConfig
from thinktrim.data.problems import Problem, load_problems
from thinktrim.engines import Job, StopRule
from thinktrim.errors import UserError
from thinktrim.generation.generate import generate, run_settings
from thinktrim.generation.jobs import Outcome, Task
from thinktrim.generation.thinking import Solution, Thinker
from thinktrim.metrics import describe
from thinktrim.models.model import Model
from thinktrim.regressor.policies import threshold_choice
from thinktrim.regressor.storage import FILE, Regressor, load_regressor
from thinktrim.store import latest
from thinktrim.store.files import digest
from thinktrim.store.folders import read_folder, write_folder
from thinktrim.store.rollouts import Shards

log = logging.getLogger(__name__)


def main(config: SolveConfig) -> None:
    path = config.regressor or latest.require("regressor", "fit")
    path = path / FILE if path.is_dir() else path
    regressor = load_regressor(path)
    kind = config.type or regressor.recommended
    out = config.out or Path(f"{kind}_regressor_results")
    config = replace(regressor.fill_in(config), regressor=path, type=kind, out=out)
    problems = (
        load_problems(config, need_answers=False)
        if config.data
        else held_out(regressor)[: config.limit]
    )
    with Model(config) as model:
        rollouts = solve(config, model, problems, regressor)
    print(f"{kind}: {describe(rollouts)}. Solutions are in {out}")


def solve(
    config: SolveConfig, model: Model, problems: Sequence[Problem], regressor: Regressor
) -> pd.DataFrame:
    assert config.regressor and config.type and config.out
    policy = Policy.of(regressor, config.type, model)
    if config.every and policy.checks and config.every != policy.checks:
        raise UserError(
            f"The policy was calibrated to decide every {policy.checks} tokens, not"
            f" {config.every}; drop --every, or sweep with --every {config.every} and fit again."
        )
    policy.thinker.reserve(problems, regressor.budgets[-1])
    seed = regressor.settings.get("seed", 0) if config.seed is None else config.seed
    settings = run_settings(
        model, problems, policy.thinker.sampling, config.to(DrawConfig, seed=seed)
    )
    settings |= {"type": config.type, "regressor": digest(config.regressor.read_bytes())}
    with write_folder(config.out, "solve", settings) as folder:
        folder.record(trained_on=regressor.settings.get("id"), every=policy.checks)
        generate(folder, model, problems, policy.job, policy.rule)
        return Shards(folder).rollouts()


@dataclass(frozen=True)
class Policy:
    """A regressor at work on a model."""

    regressor: Regressor
    kind: PolicyName
    thinker: Thinker
    rule: StopRule | None

    @classmethod
    def of(cls, regressor: Regressor, kind: PolicyName, model: Model) -> "Policy":
        regressor.check(model.identity)
        fitted = regressor.dynamic if kind == "dynamic" else regressor.static
        if fitted is None:
            raise UserError(
                "This regressor had no mid-trace states to learn a dynamic policy from; use --type"
                " static, or fit on a sweep whose thinking is longer than its --every."
            )
        if kind != "threshold" and fitted.calibration.price is None:
            log.warning("%s: %s", kind, fitted.calibration)
        thinker = Thinker.recorded(model, regressor.settings)
        stops = kind == "dynamic" and fitted.calibration.price is not None
        return cls(regressor, kind, thinker, regressor.dynamic if stops else None)

    @property
    def checks(self) -> int | None:
        return self.rule.every if self.rule else None

    @property
    def priced(self) -> bool:
        """Whether it has a price for an effort to move."""
        static = self.kind == "static" and self.regressor.static.calibration.price is not None
        return static or self.rule is not None

    def budget(self, state: np.ndarray, effort: float = 0) -> int:
        static = self.regressor.static.at(effort)
        forecast = static.network(state[None].astype(np.float32), np)
        choose = threshold_choice if self.kind == "threshold" else static.choose
        return self.regressor.budgets[choose(forecast)[0]]

    def job(self, task: Task) -> Job[Outcome]:
        budget, solution = yield from self.solve(task.problem, task.seed)
        return Outcome(task, {budget: solution})

    def solve(self, problem: Problem, seed: int, effort: float = 0) -> Job[tuple[int, Solution]]:
        """A budget and its solution. The calibration is for effort 0."""
        budget, first = self.regressor.budgets[-1], None
        if self.kind != "dynamic":
            first = self.thinker.first_state(problem)
            yield [first]
            budget = self.budget(first.states[0], effort)
        solution = yield from self.thinker.solve(
            problem, budget, seed, checks=self.checks, effort=effort, parent=first
        )
        return budget, solution


def held_out(regressor: Regressor) -> list[Problem]:
    if regressor.sweep is None or not Path(regressor.sweep).is_dir():
        raise UserError("The regressor's sweep is not here to take problems from; give --data.")
    problems = Shards(read_folder(Path(regressor.sweep), "sweep")).problems()
    if tests := [problem for problem in problems if problem.split == "test"]:
        return tests
    raise UserError(f"{regressor.sweep} has no test problems; give --data.")
