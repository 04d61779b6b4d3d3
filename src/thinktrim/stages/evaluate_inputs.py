"""An evaluation's model, prompts and problems: from its flags, its adapter or its benchmark."""

import json
from dataclasses import replace
from pathlib import Path

from thinktrim.configs.data import NAMED_LEVELS
from thinktrim.configs.distill import DISTILL_MODEL
from thinktrim.configs.evaluate import HUB_SETS, EvaluateConfig
from thinktrim.data.hub import typed_path
from thinktrim.data.problems import Problem, load_data
from thinktrim.errors import UserError
from thinktrim.models.adapters import ADAPTER_FILES, check_adapter
from thinktrim.models.identity import Identity
from thinktrim.models.model import Model, read_model
from thinktrim.store.folders import MANIFEST, RunFolder, read_folder
from thinktrim.tasks import Math, recorded_task
from thinktrim.tasks.languages import Language, named_language


def read_inputs(config: EvaluateConfig) -> tuple[EvaluateConfig, Model, list[Problem]]:
    """The config comes back with all that was left unsaid filled in."""
    run = training_run(config.adapter)
    if config.needs_language and not config.language:
        if not (run and run.stage == "distill"):
            raise UserError("No language was named; give --language a code, such as fra.")
        config = replace(config, language=run.settings["language"])
    config = replace(config, model=config.model or _default_model(config), data=_source(config))
    if run and run.stage == "dpo" and not config.language:
        config = _as_trained(config, run)

    task, problems = load_data(config)
    if not (problems := [p for p in problems if config.split in ("all", p.split)]):
        raise UserError(f"{config.data} has no {config.split} problems; use --split all.")
    if config.benchmark == "polymath" and any(p.difficulty not in NAMED_LEVELS for p in problems):
        raise UserError(
            f"{config.data} has problems with none of PolyMath's levels; name the files, or fill a"
            f" `level` column, with {', '.join(NAMED_LEVELS)}."
        )
    if config.language and config.instruction is None and not isinstance(task, Math):
        raise UserError(
            f"--language asks for mathematics, and the task is {task.name}; give --task math, or"
            " an --instruction in the language."
        )
    if language := asked_language(config):
        task = replace(task, language=language.short_code)
    model = read_model(config, task)
    return config, model.within(config.max_model_len) if language else model, problems


def asked_language(config: EvaluateConfig) -> Language | None:
    if config.language is None:
        return None
    run = training_run(config.adapter)
    prompts = run and run.facts.get("prompts")
    recorded = {run.settings["language"]: Language(**prompts)} if run and prompts else {}
    language = named_language(config.language, config.language_file, recorded)
    if config.instruction is None:
        return language
    return replace(language, instruction=config.instruction)


def training_run(adapter: Path | None) -> RunFolder | None:
    """The run that an adapter lies in, as far up as DPO's epochs/N."""
    above = (adapter, *adapter.resolve().parents[:2]) if adapter else ()
    return next((read_folder(folder) for folder in above if (folder / MANIFEST).exists()), None)


def _as_trained(config: EvaluateConfig, run: RunFolder) -> EvaluateConfig:
    """With the run's prompts wherever the flags give none. Another task brings its own words."""
    trained = recorded_task(run.settings)
    if (grader := run.settings.get("grader")) and not (config.grader or config.task):
        raise UserError(f"{run.path} was graded by {grader}; give --grader, or another --task.")
    recorded = {"task": trained.name, "system": trained.system}
    if config.task in (None, trained.name):
        recorded["instruction"] = trained.instruction
    unsaid = {name: value for name, value in recorded.items() if getattr(config, name) is None}
    return Identity(**run.facts["model"]).fill_in(config.to(EvaluateConfig, **unsaid))


def _default_model(config: EvaluateConfig) -> str | None:
    if config.adapter is None:
        return config.benchmark and DISTILL_MODEL
    description = check_adapter(config.adapter) / ADAPTER_FILES[0]
    try:
        return json.loads(description.read_text())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{description} names no model; give --model.") from None


def _source(config: EvaluateConfig) -> str | None:
    """A copy of a benchmark may hold a file or a folder for each language."""
    copy, language = config.data, asked_language(config)
    if not (config.benchmark and language):
        return copy
    code, short_code = str(config.language), language.short_code
    if not copy:
        return HUB_SETS[config.benchmark].format(code=code, short_code=short_code)
    folder = typed_path(copy)
    # MGSM's are as its authors publish them, and as the hub does, beside its worked examples.
    mgsm = [f"mgsm_{short_code}.tsv", f"{short_code}/test-*"] if config.benchmark == "mgsm" else []
    for pattern in (*mgsm, f"{code}/", f"{short_code}/"):
        if found := next(folder.glob(pattern), None):
            return str(found)
    if mgsm and any(folder.glob("mgsm_*.tsv")):
        raise UserError(f"{copy} has no mgsm_{short_code}.tsv; put it there, or drop --data.")
    return copy
