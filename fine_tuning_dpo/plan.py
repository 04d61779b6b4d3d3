"""What a run learns from and is judged on, checked before any weights are loaded."""

from dataclasses import dataclass, replace

import pandas as pd

from thinktrim.configs.dpo import MOST_VALIDATION, DpoConfig
from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import longest_reply
from thinktrim.data.problems import Problem
from thinktrim.data.problems.sampling import sample
from thinktrim.data.problems.splits import fingerprint
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.solutions import Attempts
from thinktrim.generation.thinking import Thinker
from thinktrim.models.model import Model
from thinktrim.store.folders import RunFolder
from thinktrim.store.reference import full_thinking
from thinktrim.store.rollouts import Shards


class NothingToLearn(UserError):
    """The solutions give no pairs, or no problem to judge an adapter on."""


@dataclass(frozen=True)
class Plan:
    attempts: Attempts  # of every problem, held out or not
    validation: list[Problem]
    test: list[Problem]
    labelling_seconds: float | None  # unknown for solutions made elsewhere
    long_prompts: int  # problems left out
    longest_request: int
    full_budget: pd.DataFrame | None  # each problem's scores, where the sweep's are the base
    importance: pd.Series | None  # see `importance_weights`

    def swept_scores(self, problems: list[Problem]) -> pd.DataFrame | None:
        if self.full_budget is None:
            return None
        return self.full_budget.loc[sorted(p.id for p in problems), ["accuracy", "tokens"]]


def make_plan(config: DpoConfig, model: Model, attempts: Attempts, sweep: RunFolder | None) -> Plan:
    budget, given = config.budget or 0, sample(list(attempts), config.limit)
    thinker = Thinker(model, config.to(Sampling), reply_tokens=longest_reply(budget))
    unsplit = thinker.without_long_prompts(given)
    problems = with_validation(unsplit, config.min_validation)
    validation, test = (
        [problem for problem in problems if problem.split == split and problem.answer]
        for split in ("validation", "test")
    )
    if not validation:
        raise NothingToLearn(
            f"{config.source} has no validation problem with an answer, so no checkpoint could be"
            " judged; use more problems."
        )
    validation, test = sample(validation, config.validation_problems), test if config.test else []
    solved, asking = validation + test, 0
    if config.pairing == "brief":
        solved, asking = problems, len(model.prompter.encode(config.brevity))
    swept = full_thinking(sweep) if sweep else pd.DataFrame()
    return Plan(
        attempts={problem: attempts[was] for problem, was in zip(problems, unsplit, strict=True)},
        validation=validation,
        test=test,
        labelling_seconds=sweep.facts.get("seconds") if sweep else None,
        long_prompts=len(given) - len(problems),
        longest_request=thinker.longest_request(solved, budget) + asking,
        full_budget=swept if sweep and _is_base(sweep, config) else None,
        importance=swept.get("importance"),
    )


def with_validation(problems: list[Problem], wanted: int) -> list[Problem]:
    """An adapter is judged on new samples, whose noise takes many more problems than a replay."""
    training, held = ([p for p in problems if p.split == s] for s in ("train", "validation"))
    missing = min(wanted, int(MOST_VALIDATION * (len(training) + len(held)))) - len(held)
    # By the first turn, so that a conversation stays on one side.
    openings = {problem: fingerprint(problem.first_turn) for problem in training}
    moved = set(sorted(openings.values())[: max(0, missing)])
    return [replace(p, split="validation") if openings.get(p) in moved else p for p in problems]


def _is_base(sweep: RunFolder, config: DpoConfig) -> bool:
    """Whether the sweep's largest budget stands for the plain model.

    When prompted it is the policies' base, and the model that is asked for no length can be far
    from it. When forced it spares generating the same again, unless a server made it.
    """
    enough = Shards(sweep).has_states and sweep.settings["samples"] >= config.samples
    return enough or sweep.settings["control"] == "prompted"
