"""Sorts the arms of some run folders into sets that solved the same held-out problems."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from thinktrim.data.problems import Problem
from thinktrim.errors import UserError
from thinktrim.grading import Grader
from thinktrim.grading.agreement import same_answers
from thinktrim.report.arms import Arm, generated_arm, sweep_arms
from thinktrim.store.checkpoints import TRACE
from thinktrim.store.folders import MANIFEST, RunFolder, read_folder
from thinktrim.store.rollouts import Shards


@dataclass
class ArmSet:
    """Arms on the very same problems. The first is the one that the rest are set against."""

    reference: RunFolder
    problems: dict[str, Problem]
    transfer: bool
    arms: list[Arm] = field(default_factory=list)

    @property
    def graded(self) -> bool:
        """Without golds, an answer counts as right if it is the same as the first arm's."""
        return all(problem.answer is not None for problem in self.problems.values())

    def add(self, arm: Arm, grader: Grader) -> None:
        first = (self.arms[0] if self.arms else arm).rollouts
        finals = arm.rollouts[TRACE].merge(
            first[[*TRACE, "prediction"]], how="left", indicator=True
        )
        same = same_answers(grader, arm.rollouts["prediction"], finals["prediction"])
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


def arrange(folders: list[RunFolder], grader: Grader) -> list[ArmSet]:
    sweeps = [folder for folder in folders if folder.stage == "sweep"]
    others = [folder for folder in folders if folder.stage in ("solve", "evaluate")]
    if not sweeps and not others:
        raise UserError("None of these folders holds solutions; add a run, sweep or evaluation.")
    arm_sets: list[ArmSet] = []
    for folder in sweeps + others:
        problems = Shards(folder).problems()
        arm_set = next((arm_set for arm_set in arm_sets if arm_set.covered_by(problems)), None)
        if arm_set is None and (folder.stage == "sweep" or not arm_sets):
            arm_set = _new_arm_set(folder, problems, folders)
            arm_sets.append(arm_set)
        if arm_set is None:
            raise UserError(
                f"{folder.path} and {arm_sets[0].reference.path} did not solve the same held-out"
                " problems; run both on the same --data and --limit, or report them apart."
            )
        rollouts = Shards(folder).rollouts(problem_ids=arm_set.problems)
        if folder.stage == "sweep":
            arms = sweep_arms(folder, rollouts, folders, grader, first=not arm_set.arms)
        else:
            arms = [generated_arm(folder, rollouts, folders, first=not arm_set.arms)]
        for arm in arms:
            # A policy that really generated takes the place of its replay.
            replays = [
                old for old in arm_set.arms if old.name == arm.name and old.kind == "baseline"
            ]
            arm_set.arms = [old for old in arm_set.arms if old not in replays]
            if any(arm.name == earlier.name for earlier in arm_set.arms):
                arm.name += f" ({folder.path})"
            arm_set.add(arm, grader)
    return arm_sets


def _new_arm_set(folder: RunFolder, problems: list[Problem], folders: list[RunFolder]) -> ArmSet:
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
    return ArmSet(folder, {problem.id: problem for problem in held_out}, transfer)
