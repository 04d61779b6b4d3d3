"""Turns run folders into arms: ways of solving one set of held-out problems."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.metrics import by_problem
from thinktrim.report.choice import keeps_promise
from thinktrim.report.sources import dpo_behind, find, is_on_adapter, sweep_behind
from thinktrim.store.checkpoints import DECISIONS, TRACE, agreeing, settled, stopped_at
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Shards, read_shard
from thinktrim.tasks.judge import Judge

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


def policy_name(kind: str) -> str:
    return POLICY_NAMES.get(kind, "Best fixed budget")


@dataclass(eq=False)
class Arm:
    name: str
    kind: Literal["base", "fixed", "baseline", "method"]
    rollouts: pd.DataFrame
    policy: str | None = None  # the --type that serves it
    full_reply: bool = False
    replayed: bool = False  # put together from the sweep's traces, with no generation of its own
    folder: RunFolder | None = None  # where it alone was generated
    trials: pd.DataFrame | None = None  # what a stop at each checkpoint of its traces gives
    training_seconds: float | None = None  # labelling included
    checks: float = 0  # passes through the regressor for each solution
    allowed_loss: float | None = None
    promises_changes: bool = False  # its promise is on answers that change, not on accuracy
    recommended_by: RunFolder | None = None  # its own fit or DPO run

    @cached_property
    def scores(self) -> pd.DataFrame:
        means = self.rollouts.groupby("problem_id")[["thinking_tokens", "changed"]].mean()
        return by_problem(self.rollouts).join(means)

    def calibrated_by(self, fit: RunFolder) -> None:
        self.recommended_by = fit if fit.facts["recommended"] == self.policy else None
        self.promises_changes = not fit.settings.get("gold", True)
        if fit.settings["mean_tokens"] is None:
            self.allowed_loss = fit.settings["max_accuracy_loss"] or MAX_ACCURACY_LOSS


def sweep_arms(
    sweep: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], judge: Judge, first: bool
) -> list[Arm]:
    shards, fit = Shards(sweep), find(folders, "fit", "trained_on", sweep.facts["id"])
    *smaller, largest = shards.budgets
    full = rollouts[rollouts["budget"] == largest]
    arms = [Arm(f"Full budget ({largest:,})", "base" if first else "method", full, "full")]
    if not first:
        return arms

    stops = shards.stops().merge(full[TRACE])
    stops = stops[stops["position"] > 0]
    arms[0].trials = stops = stops.assign(agrees=agreeing(judge, stops, full).astype(bool))
    forced = sweep.settings["control"] == "forced"  # a prompted budget has traces of its own
    fixed = {budget: rollouts[rollouts["budget"] == budget] for budget in smaller}
    replayed = {name: _replay(full, stops, rows) for name, rows in _decisions(fit).items()}
    best = fit and fit.facts["calibration"].get("fixed", {}).get("price")
    if "fixed" in replayed:  # a checkpoint between the sweep's budgets
        fixed[int(best or 0)] = replayed.pop("fixed")
    for budget, rows in sorted(fixed.items()):
        policy = "fixed" if budget == best else None
        arms.append(Arm(f"Fixed {budget:,}", "fixed", rows, policy, replayed=forced))

    if fit and "static" in fit.facts["calibration"]:
        chosen = read_shard(fit.path / "predictions.parquet", ["problem_id", "threshold_budget"])
        rule = rollouts.merge(chosen.to_pandas().rename(columns={"threshold_budget": "budget"}))
        arms.append(Arm("Threshold rule", "baseline", rule, replayed=True, checks=1))
        arms[-1].training_seconds = _seconds(sweep, fit)
    for name, rows in (replayed | shards.baselines(set(full["problem_id"]))).items():
        label = POLICY_NAMES[name] + ", replayed" * (name == "dynamic")
        arms.append(Arm(label, "baseline", rows, name, replayed=name != "no-thinking"))
    hindsight = full[TRACE].join(settled(stops), on=TRACE).assign(trial_tokens=0)
    arms.append(Arm("Oracle", "baseline", _replay(full, stops, hindsight), replayed=True))
    for arm in arms:
        if fit and arm.policy:
            arm.calibrated_by(fit)
    return arms


def _replay(full: pd.DataFrame, stops: pd.DataFrame, decisions: pd.DataFrame) -> pd.DataFrame:
    rows = stopped_at(full, stops, decisions)
    whole = rows[TRACE].merge(full)["thinking_tokens"]
    return rows.assign(ended=rows["ended"].mask(rows["thinking_tokens"] < whole, "policy"))


def _decisions(fit: RunFolder | None) -> dict[str, pd.DataFrame]:
    """Where each calibrated rule would have stopped the sweep's traces."""
    if fit is None or DECISIONS not in fit.facts.get("tables", []):
        return {}
    return dict(list(read_shard(fit.path / DECISIONS).to_pandas().groupby("policy", sort=False)))


def generated_arm(
    folder: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Arm:
    arm = Arm("Model", "base" if first else "method", rollouts, folder=folder)
    if folder.stage == "solve":
        kind, every = folder.settings["type"], folder.facts["every"]
        arm.policy, arm.full_reply = kind, folder.settings.get("reply") == "full"
        name = POLICY_NAMES.get(kind) or f"Fixed {rollouts['budget'].max():,}, generated"
        arm.name = name + ", full reply" * arm.full_reply
        if kind in ("static", "threshold"):
            arm.checks = 1
        elif every:
            arm.checks = (rollouts["thinking_tokens"] // every).mean()
        if fit := find(folders, "fit", "regressor", folder.settings["regressor"]):
            arm.training_seconds = _seconds(fit, sweep_behind(fit, folders))
            arm.calibrated_by(fit)
            if arm.full_reply != (fit.settings.get("reply") == "full"):
                arm.recommended_by = None
            if is_on_adapter(fit):
                on_top = arm.name.lower().replace("full thinking, ", "").replace(", generated", "")
                arm.name, arm.policy = f"DPO + {on_top}", None  # no --type serves it
                # DPO's time has the adapter's sweep in it.
                arm.training_seconds = _seconds(fit) + _dpo_seconds(dpo_behind(folder, folders))
    elif adapter := folder.facts["model"]["adapter"]:
        arm.name = f"Adapter {Path(adapter).name}"
        if dpo := dpo_behind(folder, folders):
            arm.name, arm.recommended_by = "DPO", dpo if keeps_promise(dpo) else None
            arm.allowed_loss = dpo.facts["max_accuracy_loss"]
            arm.training_seconds = _dpo_seconds(dpo)
    return arm


def _dpo_seconds(dpo: RunFolder | None) -> float:
    return dpo.facts["seconds"] + (dpo.facts["labelling_seconds"] or 0) if dpo else 0


def _seconds(*folders: RunFolder | None) -> float:
    return sum(folder.facts["seconds"] for folder in folders if folder)
