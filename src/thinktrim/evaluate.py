"""Scores a model or an adapter, writing the same rollouts as every other stage."""

from collections.abc import Sequence

import pandas as pd

from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.model import Sampling
from thinktrim.engines import Job
from thinktrim.errors import UserError
from thinktrim.folders import write_folder
from thinktrim.generation import Outcome, Task, generate, run_settings
from thinktrim.metrics import describe
from thinktrim.model import Model
from thinktrim.problems import Problem, load_problems
from thinktrim.rollouts import Shards
from thinktrim.thinking import Thinker


def main(config: EvaluateConfig) -> None:
    problems = [p for p in load_problems(config) if config.split in ("all", p.split)]
    if not problems:
        raise UserError(f"{config.data} has no {config.split} problems; use --split all.")
    with Model(config) as model:
        print(describe(evaluate(config, model, problems)))


def evaluate(config: EvaluateConfig, model: Model, problems: Sequence[Problem]) -> pd.DataFrame:
    thinker = Thinker(model, config.to(Sampling))
    thinker.reserve(problems, config.budget)

    def job(task: Task) -> Job[Outcome]:
        solution = yield from thinker.solve(task.problem, config.budget, task.seed)
        return Outcome(task, {config.budget: solution})

    settings = run_settings(model, problems, thinker.sampling, config) | {"budget": config.budget}
    with write_folder(config.out, "evaluate", settings) as folder:
        generate(folder, model, problems, job)
        return Shards(folder).rollouts()
