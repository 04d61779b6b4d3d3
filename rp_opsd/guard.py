"""Detects collapse: the teacher shares the student's weights, so both can degrade together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from thinktrim.configs.distill import GUARD_MARGIN, GUARD_STANDARD_ERRORS
from thinktrim.metrics import difference
from thinktrim.models.prompts import Prompter
from thinktrim.stages.scores import problem_scores
from thinktrim.stages.unforced import ending
from thinktrim.tasks.judge import Judge
from thinktrim.tasks.languages import Language

type Scores = dict[str, list[Any]]  # each held-out problem's; accuracy is None without a gold


def measure(
    completions: Sequence[list[int]],
    golds: Sequence[str | None],
    prompter: Prompter,
    language: Language,
) -> Scores:
    rows = [
        {
            "problem_id": f"{index:09}",
            "text": prompter.decode(ids),
            "total_tokens": len(ids),
            "ended": ending(ids, prompter.markers),
            "correct": np.nan,
        }
        for index, ids in enumerate(completions)
    ]
    with Judge(replace(prompter.task, language=language.short_code)) as judge:
        judge.grade(rows, {f"{index:09}": gold for index, gold in enumerate(golds)})
    scores = problem_scores(pd.DataFrame(rows), language)
    return scores.astype(object).where(scores.notna(), None).to_dict("list")


def means(scores: Scores) -> dict[str, float]:
    return pd.DataFrame(scores, dtype=float).mean().dropna().to_dict()


def teacher_verdict(student: Scores, teacher: Scores) -> str:
    """A sentence with both scores before training, and whether the teacher is better."""
    before, after = pd.DataFrame(student, dtype=float), pd.DataFrame(teacher, dtype=float)
    old, new = before.mean().dropna(), after.mean()
    names = {"accuracy": "right", "in_language": "in the language", "cut_off": "cut off"}
    first, second = (
        ", ".join(f"{mean[name]:.0%} {words}" for name, words in names.items() if name in old)
        for mean in (old, new)
    )
    said = f"On {len(before)} held-out problems, the student is {first}; the teacher is {second}."
    if "accuracy" not in old:
        return f"{said} With no answers, nothing shows that the teacher is better."
    gain = difference((after["accuracy"] - before["accuracy"]).dropna().to_numpy())
    if gain.value <= 0:
        return (
            f"{said} The teacher is no better, so expect no gain; check the solutions, raise"
            " --max-new-tokens if many are cut off, or use a stronger model."
        )
    return said if gain.differs_from_zero else f"{said} The teacher's lead may be chance."


def collapse(base: Scores, now: Scores) -> str | None:
    """What has fallen clearly below the base model's, in words."""
    before, after = pd.DataFrame(base, dtype=float), pd.DataFrame(now, dtype=float)
    old, new = before.mean(), after.mean()
    for name, worse, words in (
        ("accuracy", -1, "accuracy fell"),
        ("cut_off", 1, "the share cut off rose"),
        ("in_language", -1, "the share of reasoning in the language fell"),
    ):
        if _clearly_above(worse * (after[name] - before[name]).dropna(), GUARD_MARGIN):
            return f"{words} from {old[name]:.0%} to {new[name]:.0%}"
    # Shorter solutions are no fault when more of them are right.
    halved = _clearly_above(np.log2(before["tokens"] / after["tokens"]), 1)
    if halved and not new["accuracy"] > old["accuracy"]:
        return f"the length fell from {old['tokens']:.0f} to {new['tokens']:.0f} tokens"
    return None


def _clearly_above(changes: pd.Series, margin: float) -> bool:
    """A sign-flip test: with no real change, the sum's standard deviation would be `chance`."""
    chance = np.sqrt((changes**2).sum())
    return bool(changes.mean() >= margin and changes.sum() >= GUARD_STANDARD_ERRORS * chance)
