"""Short solutions in the model's own words: it is asked to be brief, and trained unasked."""

import logging
from dataclasses import replace
from pathlib import Path

from thinktrim.configs.dpo import CLEARLY_LONGER, DpoConfig
from thinktrim.fine_tuning_dpo.evaluator import Evaluator
from thinktrim.fine_tuning_dpo.solutions import Attempts, by_problem
from thinktrim.models.model import read_model
from thinktrim.store.folders import MANIFEST, read_folder

log = logging.getLogger(__name__)

BRIEF = "brief"  # their folder, in the run's


def with_brief_solutions(config: DpoConfig, evaluator: Evaluator, usual: Attempts) -> Attempts:
    task, training = evaluator.model.task, [p for p in usual if p.split == "train"]
    instruction = f"{task.instruction}\n\n{config.brevity}".lstrip()
    asked = read_model(config, replace(task, instruction=instruction))
    budget = int((config.budget or 0) / CLEARLY_LONGER)  # any longer would hardly be chosen
    log.info("Asking for brief solutions to %s training problems.", f"{len(training):,}")
    rollouts = evaluator.solve_untrained(asked, training, budget, config.out / BRIEF)
    brief = by_problem({problem.id: problem for problem in usual}, rollouts.to_dict("records"))
    return {problem: attempts + brief[problem] for problem, attempts in usual.items()}


def brief_seconds(run: Path) -> float:
    """How long they took, in the slowest process."""
    folders = (read_folder(manifest.parent) for manifest in (run / BRIEF).rglob(MANIFEST))
    return max((folder.facts.get("seconds", 0) for folder in folders), default=0)
