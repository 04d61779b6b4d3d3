"""The main job: sweep, fit, solve held-out problems and report, on one loaded model."""

import logging
from dataclasses import replace
from pathlib import Path

from thinktrim.configs.data import DEMO_DATA
from thinktrim.configs.fit import FitConfig
from thinktrim.configs.hub import DEMO_MODEL, L1_MODEL, MATH_DATASET
from thinktrim.configs.run import DEMONSTRATION, RunConfig
from thinktrim.configs.sweep import SweepConfig
from thinktrim.data.problems import Problem, load_data
from thinktrim.engines import has_gpu
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.plan import NothingToLearn
from thinktrim.generation.runtime import Runtime
from thinktrim.models.adapters import learnt_from
from thinktrim.models.model import read_model
from thinktrim.regressor.fit import fit
from thinktrim.report.comparison import PAGE, write_report
from thinktrim.report.held_out import Learnt
from thinktrim.report.sources import TRANSFER, gather
from thinktrim.stages.result import RunResult
from thinktrim.stages.run.adapter import add_adapter
from thinktrim.stages.run.policies import solve_with, swept_alike, worth_generating
from thinktrim.stages.sweep import sweep
from thinktrim.stages.transfer import transfer_problems
from thinktrim.store.folders import write_folder

log = logging.getLogger(__name__)


def run(config: RunConfig) -> RunResult:
    config = _with_defaults(config)
    assert config.model and config.data
    out = config.out or Path(
        "runs", f"{Path(config.model).resolve().name}-{Path(config.data).stem}"
    )
    task, problems = load_data(config, need_answers=config.gold)
    tests = [problem for problem in problems if problem.split == "test"]
    if not tests or sum(problem.split == "train" for problem in problems) < 2:
        raise UserError(f"{len(problems)} problems are too few to both fit and test; use more.")
    demonstration = config.data == DEMO_DATA
    if demonstration:
        log.info("This is a demonstration on generated problems; --model and --data take your own.")

    second = transfer_problems(config, task)
    _require_held_out(config, problems, tests, second)

    swept, fitted, notes = config.sweep or out / "sweep", out / "regressor", []
    test_sets = {out: tests} | ({out / TRANSFER: second} if second else {})
    with Runtime(read_model(config, task)) as runtime, write_folder(out, "run", {}) as folder:
        sweep(config.to(SweepConfig, generated_dir=swept), runtime, problems)
        log.info("Fitting the policies.")
        regressor = fit(config.to(FitConfig, sweep=swept, out=fitted))
        parts, kinds = [swept, fitted], worth_generating(regressor)
        if second:
            parts.append(out / TRANSFER / "sweep")
            alike = swept_alike(config, regressor, generated_dir=parts[-1], data=config.transfer)
            sweep(alike, runtime, second)
        for into, held_out in test_sets.items():
            parts += solve_with(config, runtime, fitted, kinds, held_out, into)
        if config.dpo:
            runtime.close()  # training needs the memory
            try:
                parts += add_adapter(config, task, swept, regressor, test_sets, out)
            except NothingToLearn as reason:  # the other methods still deserve their report
                notes.append(f"DPO is left out: {reason}")
        folder.record_parts(parts, demonstration=demonstration, notes=notes)

    return RunResult(write_report(gather([out]), out), out / PAGE, out, swept, fitted)


def _require_held_out(
    config: RunConfig, problems: list[Problem], tests: list[Problem], second: list[Problem]
) -> None:
    """The report would refuse these too, but only after all the work."""
    learnt = Learnt.of(problems, learnt_from(config.adapter) if config.adapter else None)
    for name, scored in [(config.data, tests), (config.transfer, second)]:
        if scored and not learnt.held_out(scored):
            raise UserError(
                f"{name} has no problem to test on, since the policies or the adapter learn from"
                " them all; use other problems."
            )


def _with_defaults(config: RunConfig) -> RunConfig:
    if config.model and config.data:
        return config
    if has_gpu():
        return replace(config, model=config.model or L1_MODEL, data=config.data or MATH_DATASET)
    if not config.model and not config.data:
        untouched = {
            k: v for k, v in DEMONSTRATION.items() if getattr(config, k) == getattr(RunConfig, k)
        }
        if config.mean_tokens is not None:
            untouched.pop("max_accuracy_loss")
        if config.max_budget is not None:
            untouched.pop("budgets")
        config = replace(config, **untouched)  # type: ignore[arg-type]
    return replace(config, model=config.model or DEMO_MODEL, data=config.data or DEMO_DATA)
