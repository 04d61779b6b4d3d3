"""Which epoch to keep, when to stop, and what can honestly be said of the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Self

import pandas as pd

from thinktrim.configs.dpo import LEAST_PROGRESS
from thinktrim.metrics import difference, mean


@dataclass(frozen=True)
class Result:
    """An adapter beside the plain model, on the same problems with the same seeds."""

    problems: int
    accuracy: float
    tokens: float
    base_accuracy: float
    base_tokens: float
    loss_bound: float  # the worse end of the interval on the accuracy lost
    shorter: bool  # by more than chance

    @classmethod
    def of(cls, scores: pd.DataFrame, base: pd.DataFrame) -> Self:
        change = scores - base
        return cls(
            problems=len(scores),
            accuracy=float(scores["accuracy"].mean()),
            tokens=float(scores["tokens"].mean()),
            base_accuracy=float(base["accuracy"].mean()),
            base_tokens=float(base["tokens"].mean()),
            loss_bound=-difference(change["accuracy"].to_numpy()).low,
            shorter=mean(change["tokens"].to_numpy()).high < 0,
        )

    def within(self, allowed: float) -> bool:
        return self.base_accuracy - self.accuracy <= allowed + 1e-9

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.1%} right on {self.tokens:,.0f} tokens, against the plain model's"
            f" {self.base_accuracy:.1%} on {self.base_tokens:,.0f}"
        )


def choose(results: Mapping[int, Result], allowed: float) -> int | None:
    """The shortest epoch within the loss allowed, if it is shorter than the plain model."""
    fit = [epoch for epoch, result in results.items() if result.shorter and result.within(allowed)]
    return min(fit, key=lambda epoch: results[epoch].tokens, default=None)


def epochs_without_progress(results: Mapping[int, Result], allowed: float) -> int:
    idle, fewest = 0, inf
    for _, result in sorted(results.items()):
        fewest = min(fewest, result.base_tokens)
        if result.within(allowed) and result.tokens <= (1 - LEAST_PROGRESS) * fewest:
            idle, fewest = 0, result.tokens
        else:
            idle += 1
    return idle


def verdict(
    results: Mapping[int, Result], chosen: int | None, test: Result | None, allowed: float
) -> list[str]:
    limit = f"--max-accuracy-loss {allowed:g}"
    if chosen is None:
        if any(result.shorter for result in results.values()):
            cause = f"each that was shorter lost more than {limit}"
            remedy = "lower --learning-rate or raise --likelihood-weight"
        else:
            cause = "none was clearly shorter than the plain model"
            remedy = "raise --learning-rate or sweep more problems"
        count = next(iter(results.values())).problems
        return [
            f"No checkpoint qualified, so there is no adapter: on {count:,} validation problems,"
            f" {cause}; {remedy}, with a new --out."
        ]

    lines = [f"Chose epoch {chosen}."]
    for split, result in {"validation": results[chosen], "test": test}.items():
        if result is None:
            continue
        lines.append(f"On {result.problems:,} {split} problems: {result}.")
        if not result.within(allowed):
            lines.append(f"Warning: on the {split} problems it loses more than {limit}.")
        elif result.loss_bound > allowed:
            lines.append(
                f"Warning: {result.problems:,} {split} problems are too few to tell that it keeps"
                f" within {limit}; it may lose up to {100 * result.loss_bound:.1f} points."
            )
    return lines
