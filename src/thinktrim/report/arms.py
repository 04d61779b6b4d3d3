"""Turns run folders into arms: ways of solving one set of held-out problems."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.data.problems import Problem
from thinktrim.errors import UserError
from thinktrim.grading.agreement import same_answers
from thinktrim.metrics import by_problem
from thinktrim.store.checkpoints import DECISIONS, TRACE, settled, stopped_at
from thinktrim.store.folders import MANIFEST, RunFolder, read_folder
from thinktrim.store.rollouts import Shards, read_shard

POLICY_NAMES = {
    "static": "Static policy",
    "dynamic": "Dynamic policy",
    "threshold": "Threshold policy",
    "confidence": "Confidence rule",
    "agreement": "Agreement rule",
    "answer-only": "Full thinking, answer only",
    "no-thinking": "No thinking",
    "full": "Full thinking",
}


@dataclass(eq=False)
class Arm:
    name: str
    kind: Literal["base", "fixed", "baseline", "method"]
    rollouts: pd.DataFrame
    policy: str | None = None  # the --type that serves it
    full_reply: bool = False
    training_seconds: float | None = None  # labelling included
    checks: float = 0  # passes through the regressor for each solution
    token_share: float | None = None  # of the full budget's, on the problems that calibrated it
    allowed_loss: float | None = None
    promises_changes: bool = False  # its promise is on answers that change, not on accuracy
    recommended: bool = False  # by its own fit

    @cached_property
    def scores(self) -> pd.DataFrame:
        means = self.rollouts.groupby("problem_id")[["thinking_tokens", "changed"]].mean()
        return by_problem(self.rollouts).join(means)

    def calibrated_by(self, fit: RunFolder) -> None:
        if calibration := fit.facts["calibration"].get(self.policy):
            self.token_share = (calibration["tokens"] or 1) / (calibration["full_tokens"] or 1)
        self.recommended = fit.facts["recommended"] == self.policy
        self.promises_changes = not fit.settings.get("gold", True)
        if fit.settings["mean_tokens"] is None:
            self.allowed_loss = fit.settings["max_accuracy_loss"] or MAX_ACCURACY_LOSS


@dataclass
class Trial:
    """Arms on the very same problems. The first is the one that the rest are set against."""

    reference: RunFolder
    problems: dict[str, Problem]
    transfer: bool
    arms: list[Arm] = field(default_factory=list)

    @property
    def graded(self) -> bool:
        """Without golds, an answer counts as right if it is the same as the first arm's."""
        return all(problem.answer is not None for problem in self.problems.values())

    def add(self, arm: Arm) -> None:
        first = (self.arms[0] if self.arms else arm).rollouts
        finals = arm.rollouts[TRACE].merge(
            first[[*TRACE, "prediction"]], how="left", indicator=True
        )
        same = np.array(same_answers(arm.rollouts["prediction"], finals["prediction"]))
        changed = np.where(finals["_merge"] == "both", ~same, np.nan)
        correct = arm.rollouts["correct"] if self.graded else 1 - changed
        arm.rollouts = arm.rollouts.assign(changed=changed, correct=correct)
        self.arms.append(arm)

    def covered_by(self, problems: Sequence[Problem]) -> bool:
        wanted = {(problem.id, problem.answer) for problem in self.problems.values()}
        return wanted <= {(problem.id, problem.answer) for problem in problems}


def gather(paths: Sequence[Path]) -> list[RunFolder]:
    """Each folder once, with the parts of a `run` in its place."""
    folders: dict[Path, RunFolder] = {}
    for folder in map(read_folder, paths):
        for part in [folder, *folder.parts()]:
            folders.setdefault(part.path.resolve(), part)
    swept = any(folder.stage == "sweep" for folder in folders.values())
    for dpo in [folder for folder in folders.values() if folder.stage == "dpo"]:
        # DPO scores its choice itself, and the plain model, which a sweep has scored as well.
        chosen = dpo.facts.get("chosen")
        for epoch in ([chosen] if swept else [0, chosen]) if chosen else []:
            if ((path := dpo.path / "epochs" / str(epoch) / "test") / MANIFEST).exists():
                folders.setdefault(path.resolve(), read_folder(path))
    return list(folders.values())


def arrange(folders: list[RunFolder]) -> list[Trial]:
    sweeps = [folder for folder in folders if folder.stage == "sweep"]
    others = [folder for folder in folders if folder.stage in ("solve", "evaluate")]
    if not sweeps and not others:
        raise UserError("None of these folders holds solutions; add a run, sweep or evaluation.")
    trials: list[Trial] = []
    for folder in sweeps + others:
        problems = Shards(folder).problems()
        trial = next((trial for trial in trials if trial.covered_by(problems)), None)
        if trial is None and (folder.stage == "sweep" or not trials):
            trial = _new_trial(folder, problems, folders)
            trials.append(trial)
        if trial is None:
            raise UserError(
                f"{folder.path} and {trials[0].reference.path} did not solve the same held-out"
                " problems; run both on the same --data and --limit, or report them apart."
            )
        rollouts = Shards(folder).rollouts(problem_ids=trial.problems)
        read = _sweep_arms if folder.stage == "sweep" else _generated_arm
        for arm in read(folder, rollouts, folders, first=not trial.arms):
            # A policy that really generated takes the place of its replay.
            replays = [old for old in trial.arms if old.name == arm.name and old.kind == "baseline"]
            trial.arms = [old for old in trial.arms if old not in replays]
            if any(arm.name == earlier.name for earlier in trial.arms):
                arm.name += f" ({folder.path})"
            trial.add(arm)
    return trials


def _new_trial(folder: RunFolder, problems: list[Problem], folders: list[RunFolder]) -> Trial:
    """A second data set that nothing here learnt from is held out whole, less any overlap."""
    sources = {other.facts["trained_on"] for other in folders if "trained_on" in other.facts}
    learnt = [other for other in folders if other.stage == "sweep" and other.facts["id"] in sources]
    transfer = 0 < len(learnt) == len(sources) and folder not in learnt
    if transfer:
        seen = {p.id for sweep in learnt for p in Shards(sweep).problems() if p.split != "test"}
        held_out = [problem for problem in problems if problem.id not in seen]
    else:
        whole = "benchmark" in folder.settings
        held_out = [problem for problem in problems if whole or problem.split == "test"]
    ungraded = folder.stage != "sweep" and any(problem.answer is None for problem in held_out)
    if not held_out or ungraded:
        raise UserError(
            f"{folder.path} lacks test problems with answers; use a file that has them."
        )
    return Trial(folder, {problem.id: problem for problem in held_out}, transfer)


def _sweep_arms(
    sweep: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Iterator[Arm]:
    shards, fit = Shards(sweep), _find(folders, "fit", "trained_on", sweep.facts["id"])
    *smaller, largest = shards.budgets
    full = rollouts[rollouts["budget"] == largest]
    arms = [Arm(f"Full budget ({largest:,})", "base" if first else "method", full, "full")]
    if not first:
        yield arms[0]
        return

    stops = shards.stops().merge(full[[*TRACE, "prediction"]], on=TRACE, suffixes=("", "_final"))
    stops = stops[stops["position"] > 0]
    fixed = {budget: rollouts[rollouts["budget"] == budget] for budget in smaller}
    replayed = {name: stopped_at(full, stops, rows) for name, rows in _decisions(fit).items()}
    best = fit and fit.facts["calibration"].get("fixed", {}).get("price")
    if "fixed" in replayed:  # a checkpoint between the sweep's budgets
        fixed[int(best or 0)] = replayed.pop("fixed")
    for budget, rows in sorted(fixed.items()):
        arms.append(Arm(f"Fixed {budget:,}", "fixed", rows, "fixed" if budget == best else None))

    if fit and "static" in fit.facts["calibration"]:
        chosen = read_shard(fit.path / "predictions.parquet", ["problem_id", "threshold_budget"])
        rule = rollouts.merge(chosen.to_pandas().rename(columns={"threshold_budget": "budget"}))
        seconds = _seconds(sweep, fit)
        arms.append(Arm("Threshold rule", "baseline", rule, training_seconds=seconds, checks=1))
    for name, rows in (replayed | shards.baselines(set(full["problem_id"]))).items():
        label = POLICY_NAMES[name] + ", replayed" * (name == "dynamic")
        arms.append(Arm(label, "baseline", rows, name))
    stops["agrees"] = np.array(same_answers(stops["prediction"], stops["prediction_final"]), bool)
    hindsight = full[TRACE].join(settled(stops), on=TRACE).assign(trial_tokens=0)
    arms.append(Arm("Oracle", "baseline", stopped_at(full, stops, hindsight)))
    for arm in arms:
        if fit and arm.policy:
            arm.calibrated_by(fit)
        yield arm


def _decisions(fit: RunFolder | None) -> dict[str, pd.DataFrame]:
    """Where each calibrated rule would have stopped the sweep's traces."""
    if fit is None or DECISIONS not in fit.facts.get("tables", []):
        return {}
    return dict(list(read_shard(fit.path / DECISIONS).to_pandas().groupby("policy", sort=False)))


def _generated_arm(
    folder: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Iterator[Arm]:
    arm = Arm("Model", "base" if first else "method", rollouts)
    if folder.stage == "solve":
        kind, every = folder.settings["type"], folder.facts["every"]
        arm.policy, arm.full_reply = kind, folder.settings.get("reply") == "full"
        name = POLICY_NAMES.get(kind) or f"Fixed {rollouts['budget'].max():,}, generated"
        arm.name = name + ", full reply" * arm.full_reply
        if kind in ("static", "threshold"):
            arm.checks = 1
        elif every:
            arm.checks = (rollouts["thinking_tokens"] // every).mean()
        if fit := _find(folders, "fit", "regressor", folder.settings["regressor"]):
            arm.training_seconds = _seconds(
                fit, _find(folders, "sweep", "id", fit.facts["trained_on"])
            )
            arm.calibrated_by(fit)
            arm.recommended &= arm.full_reply == (fit.settings.get("reply") == "full")
    elif adapter := folder.facts["model"]["adapter"]:
        arm.name = f"Adapter {Path(adapter).name}"
        if dpo := _dpo_behind(Path(adapter), folder, folders):
            (best,) = (
                row for row in dpo.facts["checkpoints"] if row["epoch"] == dpo.facts["chosen"]
            )
            arm.name, arm.recommended = "DPO", True
            arm.allowed_loss = dpo.facts["max_accuracy_loss"]
            arm.token_share = best["tokens"] / best["base_tokens"]
            arm.training_seconds = dpo.facts["seconds"] + (dpo.facts["labelling_seconds"] or 0)
    yield arm


def _dpo_behind(adapter: Path, scored: RunFolder, folders: list[RunFolder]) -> RunFolder | None:
    """The DPO run that chose this adapter: it holds either scores of it, or the adapter."""
    weights = scored.settings["adapter_weights"]  # unlike its path, these survive a move
    alike = [each for each in folders if each.settings.get("adapter_weights") == weights]
    above = {parent for each in alike for parent in each.path.resolve().parents}
    holders = [other for other in folders if other.path.resolve() in above]
    if (adapter / MANIFEST).exists():
        holders.append(read_folder(adapter))
    return next((run for run in holders if run.stage == "dpo" and run.facts.get("chosen")), None)


def _find(folders: list[RunFolder], stage: str, fact: str, value: object) -> RunFolder | None:
    return next((f for f in folders if f.stage == stage and f.facts.get(fact) == value), None)


def _seconds(*folders: RunFolder | None) -> float:
    return sum(folder.facts["seconds"] for folder in folders if folder)
