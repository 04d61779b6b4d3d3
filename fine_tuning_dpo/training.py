"""From a plan to a chosen adapter, in a run folder."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from thinktrim.configs.dpo import CLEARLY_LONGER, LEAST_PROGRESS, DpoConfig, Recipe
from thinktrim.configs.fit import CONFIDENCE
from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import SweepConfig
from thinktrim.fine_tuning_dpo.brief import brief_seconds, with_brief_solutions
from thinktrim.fine_tuning_dpo.checkpoints import hand_over
from thinktrim.fine_tuning_dpo.choice import Result, choose
from thinktrim.fine_tuning_dpo.epochs import Epochs
from thinktrim.fine_tuning_dpo.evaluator import Evaluator
from thinktrim.fine_tuning_dpo.plan import Plan
from thinktrim.fine_tuning_dpo.preferences import Preferences, pair_up
from thinktrim.fine_tuning_dpo.trainer import PackedTrainer, processes
from thinktrim.fine_tuning_dpo.verdict import verdict
from thinktrim.generation.generate import run_settings
from thinktrim.models.model import Model
from thinktrim.models.weights import best_device, describe
from thinktrim.store.folders import (
    RESUME,
    RunFolder,
    epoch_folder,
    predates,
    require_resumable,
    write_folder,
)
from thinktrim.store.rollouts import write_shard


def train(
    config: DpoConfig, model: Model, plan: Plan, sweeping: SweepConfig | None
) -> RunFolder | None:
    if not processes().is_main_process:
        logging.getLogger("thinktrim").setLevel(logging.ERROR)
    settings = run_settings(model, plan.validation, config.to(Sampling), config)
    settings |= asdict(config.to(Recipe)) | {"budget": config.budget}
    if config.pairing != "brief":
        del settings["brevity"]
    settings |= {"clearly_longer": CLEARLY_LONGER, "least_progress": LEAST_PROGRESS}
    older = " (--recipe original has 0.1.0's defaults)" * predates(config.out, "dpo", "pairing")
    require_resumable(config.out, "dpo", settings, RESUME + older)  # brief solutions take minutes

    with closing(Evaluator(config, model, plan.longest_request, sweeping)) as evaluator:
        attempts = plan.attempts
        if config.pairing == "brief":
            attempts = with_brief_solutions(config, evaluator, attempts)
        preferences = pair_up(config, model, attempts)
        if not processes().is_main_process:
            processes().wait_for_everyone()  # until the first process holds the folder
            _train(config, evaluator, plan, preferences, on_progress=lambda: None)
            return None

        with write_folder(
            config.out, "dpo", settings | {"pairs": preferences.describe()}
        ) as folder:
            processes().wait_for_everyone()
            _record_inputs(folder, config, model, plan, preferences)
            started = time.monotonic() - folder.facts.get("seconds", brief_seconds(config.out))

            def on_progress() -> None:
                folder.record(seconds=time.monotonic() - started)

            facts = _train(config, evaluator, plan, preferences, on_progress)
            hand_over(facts["chosen"] and epoch_folder(config.out, facts["chosen"]), config.out)
            folder.record(**facts)
            return folder


def _record_inputs(
    folder: RunFolder, config: DpoConfig, model: Model, plan: Plan, preferences: Preferences
) -> None:
    rows = list(map(vars, preferences.pairs))
    write_shard(pa.Table.from_pylist(rows), folder.path / "pairs.parquet")
    folder.record(
        sweep=config.sweep and os.path.relpath(config.sweep.resolve(), folder.path.resolve()),
        model=asdict(model.identity),
        device=describe(best_device()),
        labelling_seconds=plan.labelling_seconds,
        pairs=len(rows),
        counts=preferences.counts,
        long_prompts=plan.long_prompts,
    )


def _train(
    config: DpoConfig,
    evaluator: Evaluator,
    plan: Plan,
    preferences: Preferences,
    on_progress: Callable[[], None],
) -> dict[str, Any]:
    model, saves = evaluator.model, config.out / "checkpoints"
    trainer = PackedTrainer(
        evaluator.network, model.prompter.tokenizer, preferences.pairs, config, saves
    )
    trainer.model.active_peft_config.base_model_name_or_path = model.identity.name
    evaluator.network = trainer.model
    # Validation problems choose the epoch, so they are not held out either.
    seen = [problem.text for problem in preferences.problems + plan.validation]
    results = Epochs(config, trainer, evaluator, plan, seen, on_progress).run()
    chosen, tested = choose(results, config.max_accuracy_loss), None
    if chosen and plan.test:  # being picked flatters the validation score
        adapter = epoch_folder(config.out, chosen)
        if (base := plan.swept_scores(plan.test)) is None:
            base = evaluator.score(None, plan.test, epoch_folder(config.out, 0) / "test")
        tested = Result.of(evaluator.score(adapter, plan.test, adapter / "test"), base)
    return {
        "checkpoints": [{"epoch": epoch} | asdict(result) for epoch, result in results.items()],
        "max_accuracy_loss": config.max_accuracy_loss,
        "confidence": CONFIDENCE,
        "against_sweep": plan.full_budget is not None,
        "chosen": chosen,
        "test": tested and asdict(tested),
        "verdict": verdict(results, chosen, tested, config.max_accuracy_loss),
    }
