"""Teach a model to think less. The same as `thinktrim dpo`."""

from dataclasses import asdict, replace
from typing import Any

from thinktrim.cli import script
from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import BUDGETS, SweepConfig
from thinktrim.errors import UserError
from thinktrim.models.adapters import check_targets
from thinktrim.models.identity import Identity
from thinktrim.models.model import read_model
from thinktrim.report.conditions import FLAGGED, conditions, require_shared
from thinktrim.store.folders import RunFolder, predates, read_folder
from thinktrim.tasks import Task, recorded_task


def dpo(config: DpoConfig, sweeping: SweepConfig | None = None) -> RunFolder | None:
    """Learns from `config.sweep` or `.data`. Of several processes, the first gets the folder.

    With `sweeping`, each epoch is judged by such a sweep of the validation problems.
    """
    sweep = read_folder(config.sweep, "sweep") if config.sweep else None
    if sweep:
        swept = swept_with(sweep)
        config = replace(swept.fill_in(config), model=config.model or swept.name)
    if config.validation_problems is None and predates(config.out, "dpo", "least_progress"):
        config = replace(config, validation_problems=500)  # the default when that run began
    config = replace(config, **_conditions(config, sweep))
    if not sweep or sweep.settings["control"] == "prompted":  # it has short solutions already
        config = replace(config, pairing="shortest")

    # Each is imported only now, so that a mistake need not wait for pandas or TRL.
    from thinktrim.fine_tuning_dpo.plan import make_plan
    from thinktrim.fine_tuning_dpo.solutions import from_sweep, from_table

    if sweep:
        task, attempts = _swept_task(sweep, config), from_sweep(sweep, config.pairing == "shortest")
    else:
        task, attempts = from_table(config)
    model = read_model(config, task)
    if sweep:
        swept.require(model.identity, f"The sweep {sweep.path}")
    check_targets(config.lora_targets, model.folder, config.trust_remote_code, "see --lora-targets")
    plan = make_plan(config, model, attempts, sweep)
    from thinktrim.fine_tuning_dpo.training import train

    return train(config, model, plan, sweeping)


def swept_with(sweep: RunFolder) -> Identity:
    if "model" not in sweep.facts:
        raise UserError(f"{sweep.path} is unfinished; run its command again to finish it.")
    return Identity(**sweep.facts["model"])


def _swept_task(sweep: RunFolder, config: DpoConfig) -> Task:
    task, graded_by = recorded_task(sweep.settings, config), sweep.settings.get("grader")
    if task.settings["grader"] != graded_by:
        raise UserError(
            f"{sweep.path} was graded by {graded_by or 'its task'}, which must judge the adapter"
            " too; give --grader as the sweep had it."
        )
    return task


def _conditions(config: DpoConfig, sweep: RunFolder | None) -> dict[str, Any]:
    """The sweep's, or a saving could come from them and not from the adapter."""
    given = {name: value for name in FLAGGED if (value := getattr(config, name)) is not None}
    if sweep is None:
        return asdict(Sampling()) | {"budget": max(BUDGETS)} | given
    swept, remedy = conditions(sweep), "drop the flag, or sweep again with it"
    require_shared(f"The sweep {sweep.path}", swept, "DPO", given, remedy)
    return {name: swept[name] for name in FLAGGED}


if __name__ == "__main__":
    script("dpo")
