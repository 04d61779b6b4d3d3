"""The main job's `--dpo`: an adapter, and a policy on top of it under the same promise."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.fit import MAX_ACCURACY_LOSS, FitConfig
from thinktrim.configs.run import RunConfig
from thinktrim.data.problems import Problem
from thinktrim.fine_tuning_dpo.choice import own_confidence
from thinktrim.fine_tuning_dpo.fine_tuning import dpo
from thinktrim.generation.runtime import Runtime
from thinktrim.models.model import read_model
from thinktrim.regressor.fit import fit
from thinktrim.regressor.labels import Unmodified
from thinktrim.regressor.storage import Regressor
from thinktrim.report.sources import TRANSFER
from thinktrim.stages.evaluate import evaluate
from thinktrim.stages.run.policies import solve_with, swept_alike
from thinktrim.store.folders import EPOCH_SWEEP, RunFolder, epoch_folder, predates, read_folder
from thinktrim.tasks import Task

log = logging.getLogger(__name__)

type TestSets = Mapping[Path, Sequence[Problem]]  # by the folder that their solutions go in


def add_adapter(
    config: RunConfig, task: Task, swept: Path, regressor: Regressor, tests: TestSets, out: Path
) -> list[Path]:
    """Returns the folders that it wrote. `regressor` is the unmodified model's."""
    # A sweep of 0.1.0 cut its replies short, so a new one could not be set against it.
    on_top = config.mean_tokens is None and not predates(swept, "sweep", "signals")
    # The adapter learns from prompts that name no budget.
    sweeping = swept_alike(config, regressor, control="forced") if on_top else None
    trained = dpo(_training(config, swept, out / "dpo"), sweeping)
    assert trained
    parts = [trained.path]
    if not trained.facts["chosen"]:
        return parts
    scoring = config.to(
        EvaluateConfig,
        adapter=trained.path,
        budget=regressor.budgets[-1],
        out=out / TRANSFER / "dpo",
    )
    with Runtime(read_model(scoring, task)) as runtime:
        if second := tests.get(out / TRANSFER):
            evaluate(scoring, runtime, second)
            parts.append(scoring.out)
        if on_top:
            parts += _policy_on_top(config, runtime, trained, _unmodified(swept, trained), tests)
    return parts


def _training(config: RunConfig, swept: Path, out: Path) -> DpoConfig:
    return config.to(
        DpoConfig,
        data=None,
        limit=None,
        sweep=swept,
        out=out,
        recipe="original" if predates(out, "dpo", "pairing") else config.recipe,
        learning_rate=config.dpo_learning_rate,
        epochs=config.dpo_epochs,
        max_accuracy_loss=config.max_accuracy_loss or MAX_ACCURACY_LOSS,
        gpu_memory_utilization=min(config.gpu_memory_utilization, DpoConfig.gpu_memory_utilization),
    )


def _unmodified(swept: Path, trained: RunFolder) -> Unmodified:
    confidence = own_confidence(trained.facts["chosen"], trained.settings["epochs"])
    return Unmodified(read_folder(swept, "sweep"), confidence)


def _policy_on_top(
    config: RunConfig, runtime: Runtime, trained: RunFolder, base: Unmodified, tests: TestSets
) -> list[Path]:
    """It is calibrated on the traces that judged the adapter, so the two share one risk."""
    log.info("Fitting a policy on top of the adapter.")
    swept = epoch_folder(trained.path, trained.facts["chosen"]) / EPOCH_SWEEP
    fitted = trained.path.with_name("dpo_regressor")
    best = fit(config.to(FitConfig, sweep=swept, out=fitted), base).recommended
    parts = [swept, fitted]
    if best != "full":
        for into, held_out in tests.items():
            parts += solve_with(config, runtime, fitted, [best], held_out, into)
    return parts
