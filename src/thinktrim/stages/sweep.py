"""The sweep: each problem solved at each budget, with the states that a policy learns from."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from thinktrim.configs.hub import L1_MODEL
from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import AimeSweepConfig, SweepConfig
from thinktrim.data.problems import Problem, load_problems
from thinktrim.engines import Job, alone, together
from thinktrim.errors import UserError
from thinktrim.generation.generate import generate, run_settings
from thinktrim.generation.jobs import Outcome, Stop, Task
from thinktrim.generation.thinking import Thinker
from thinktrim.models.model import Model
from thinktrim.store import latest
from thinktrim.store.folders import MANIFEST, RunFolder, read_folder, write_folder
from thinktrim.store.rollouts import Shards


def main(config: SweepConfig) -> None:
    second_set = isinstance(config, AimeSweepConfig) and latest.recall("sweep")
    if config.model is None:
        first = second_set and read_folder(latest.require("sweep", "sweep"))
        model_name = first.facts["model"]["name"] if first else L1_MODEL
        config = replace(config, model=model_name)
    problems = load_problems(config)
    with Model(config) as model:
        sweep(config, model, problems)
    if not second_set:
        latest.remember("sweep", config.generated_dir)
    print(f"Swept {len(problems):,} problems into {config.generated_dir}")


def sweep(config: SweepConfig, model: Model, problems: Sequence[Problem]) -> None:
    control = config.control or ("prompted" if model.identity.style.startswith("l1") else "forced")
    thinker = Thinker(model, config.to(Sampling), prompted=control == "prompted")
    budgets = sorted(config.budgets)
    thinker.reserve(problems, budgets[-1])
    settings = run_settings(model, problems, thinker.sampling, config)
    settings |= {"budgets": budgets, "control": control, "every": config.every}
    job = partial(prompted if thinker.prompted else forced, thinker, budgets, config.every)
    with (
        write_folder(config.generated_dir, "sweep", settings) as folder,
        _states_folder(folder, config.hidden_dir),
    ):
        side_by_side = len(budgets) if thinker.prompted else 1
        generate(folder, model, problems, job, requests_a_task=side_by_side)


def forced(thinker: Thinker, budgets: list[int], every: int, task: Task) -> Job[Outcome]:
    """One trunk, forked at each budget and at each state."""
    trunk = yield from thinker.solve(task.problem, budgets[-1], task.seed, states_every=every)
    positions = range(0, trunk.thinking_tokens + 1, every)
    forks = yield from thinker.fork(trunk, sorted({*budgets, *positions[1:]}))
    stops = [Stop(at, trunk.states[at // every], forks.get(at)) for at in positions]
    return Outcome(task, {budget: forks[budget] for budget in budgets}, stops)


def prompted(thinker: Thinker, budgets: list[int], every: int, task: Task) -> Job[Outcome]:
    """One generation a budget. States follow the largest, but the first names no budget."""
    neutral = thinker.first_state(task.problem)
    solving = [
        thinker.solve(task.problem, b, task.seed, states_every=every if b == budgets[-1] else None)
        for b in budgets
    ]
    # All are sent at once, so that the engine sees how much room a problem takes.
    _, *solutions = yield from together([alone(neutral), *solving])
    trunk = solutions[-1]
    positions = range(every, trunk.thinking_tokens + 1, every)
    forks = yield from thinker.fork(trunk, positions)
    stops = [Stop(at, trunk.states[at // every], forks[at]) for at in positions]
    by_budget = dict(zip(budgets, solutions, strict=True))
    return Outcome(task, by_budget, [Stop(0, neutral.states[0], None), *stops])


@contextmanager
def _states_folder(folder: RunFolder, chosen: Path | None) -> Iterator[None]:
    """Ties a folder of states to this sweep alone, by a path that survives moving them together."""
    home = folder.path.resolve()
    path = chosen.resolve() if chosen else home / folder.facts.get("states", "_states")
    if path == home:
        path = home / "_states"
    if (
        (known := folder.facts.get("states"))
        and not (path / MANIFEST).exists()
        and Shards(folder).names()
    ):
        raise UserError(
            f"{folder.path} keeps its states in {(home / known).resolve()}, and {path} does not"
            " hold them; give --hidden-dir the folder that does."
        )
    folder.record(id=folder.facts.get("id", uuid4().hex[:12]))
    with write_folder(path, "states", {"sweep": folder.facts["id"]}):
        folder.record(states=os.path.relpath(path, home))
        yield
