"""Turns run folders into arms: ways of solving one set of held-out problems."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.grading import Grader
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


def sweep_arms(
    sweep: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], grader: Grader, first: bool
) -> list[Arm]:
    shards, fit = Shards(sweep), _find(folders, "fit", "trained_on", sweep.facts["id"])
    *smaller, largest = shards.budgets
    full = rollouts[rollouts["budget"] == largest]
    arms = [Arm(f"Full budget ({largest:,})", "base" if first else "method", full, "full")]
    if not first:
        return arms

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
    stops["agrees"] = same_answers(grader, stops["prediction"], stops["prediction_final"])
    hindsight = full[TRACE].join(settled(stops), on=TRACE).assign(trial_tokens=0)
    arms.append(Arm("Oracle", "baseline", stopped_at(full, stops, hindsight)))
    for arm in arms:
        if fit and arm.policy:
            arm.calibrated_by(fit)
    return arms


def _decisions(fit: RunFolder | None) -> dict[str, pd.DataFrame]:
    """Where each calibrated rule would have stopped the sweep's traces."""
    if fit is None or DECISIONS not in fit.facts.get("tables", []):
        return {}
    return dict(list(read_shard(fit.path / DECISIONS).to_pandas().groupby("policy", sort=False)))


def generated_arm(
    folder: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Arm:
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
    return arm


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
