"""Turns run folders into arms: ways of solving one set of held-out problems."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.data.problems import Problem
from thinktrim.errors import UserError
from thinktrim.metrics import by_problem
from thinktrim.store.folders import MANIFEST, RunFolder, read_folder
from thinktrim.store.rollouts import Shards, read_shard


@dataclass(eq=False)
class Arm:
    name: str
    kind: Literal["base", "fixed", "baseline", "method"]
    rollouts: pd.DataFrame
    training_seconds: float | None = None  # labelling included
    checks: float = 0  # passes through the regressor for each solution
    token_share: float | None = None  # of the full budget's, on validation problems
    allowed_loss: float | None = None
    recommended: bool = False  # by its own fit

    @cached_property
    def scores(self) -> pd.DataFrame:
        return by_problem(self.rollouts)


@dataclass
class Trial:
    """Arms on the very same problems. The first is the one that the rest are set against."""

    reference: RunFolder
    problems: dict[str, Problem]
    transfer: bool
    arms: list[Arm] = field(default_factory=list)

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
            if any(arm.name == earlier.name for earlier in trial.arms):
                arm.name += f" ({folder.path})"
            trial.arms.append(arm)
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
    if not held_out or any(problem.answer is None for problem in held_out):
        raise UserError(
            f"{folder.path} lacks test problems with answers; use a file that has them."
        )
    return Trial(folder, {problem.id: problem for problem in held_out}, transfer)


def _sweep_arms(
    sweep: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Iterator[Arm]:
    *smaller, largest = sweep.settings["budgets"]
    full = rollouts[rollouts["budget"] == largest]
    yield Arm(f"Full budget ({largest:,})", "base" if first else "method", full)
    if not first:
        return
    for budget in smaller:
        yield Arm(f"Fixed {budget:,}", "fixed", rollouts[rollouts["budget"] == budget])

    def replay(chosen: pd.DataFrame) -> pd.DataFrame:
        return rollouts.merge(chosen[["problem_id", "budget"]])

    if fit := _find(folders, "fit", "trained_on", sweep.facts["id"]):
        chosen = read_shard(fit.path / "predictions.parquet", ["problem_id", "threshold_budget"])
        rule = replay(chosen.to_pandas().rename(columns={"threshold_budget": "budget"}))
        yield Arm("Threshold rule", "baseline", rule, _seconds(sweep, fit), checks=1)
    means = rollouts.groupby(["problem_id", "budget"])[["correct", "total_tokens"]].mean()
    best = means.sort_values(["correct", "total_tokens"], ascending=[False, True]).reset_index()
    yield Arm("Oracle", "baseline", replay(best.drop_duplicates("problem_id")))


def _generated_arm(
    folder: RunFolder, rollouts: pd.DataFrame, folders: list[RunFolder], first: bool
) -> Iterator[Arm]:
    arm = Arm("Model", "base" if first else "method", rollouts)
    if folder.stage == "solve":
        kind, every = folder.settings["type"], folder.facts["every"]
        arm.name = f"{kind.capitalize()} policy"
        if kind != "dynamic":
            arm.checks = 1
        elif every:
            arm.checks = (rollouts["thinking_tokens"] // every).mean()
        if fit := _find(folders, "fit", "regressor", folder.settings["regressor"]):
            arm.training_seconds = _seconds(
                fit, _find(folders, "sweep", "id", fit.facts["trained_on"])
            )
            arm.token_share = fit.facts["validation"].get(kind, {}).get("token_share")
            arm.recommended = fit.facts["recommended"] == kind
            if fit.settings["mean_tokens"] is None:
                arm.allowed_loss = fit.settings["max_accuracy_loss"] or MAX_ACCURACY_LOSS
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
