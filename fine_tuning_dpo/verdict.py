"""What can honestly be said of the chosen epoch, or of why there is none."""

from collections.abc import Collection, Mapping
from math import ceil, log
from statistics import NormalDist

from thinktrim.configs.data import SPLIT_PERCENT
from thinktrim.configs.dpo import MOST_VALIDATION
from thinktrim.configs.fit import CONFIDENCE
from thinktrim.fine_tuning_dpo.choice import Result
from thinktrim.metrics import points


def verdict(
    results: Mapping[int, Result], chosen: int | None, test: Result | None, allowed: float
) -> list[str]:
    if chosen is None:
        reason = _why_none(results.values(), allowed)
        return [f"No checkpoint qualified, so there is no adapter: {reason}."]
    promise = f"it loses at most {points(allowed)}, with {CONFIDENCE:.0%} confidence"
    lines = [f"Chose epoch {chosen}: {promise}."]
    for split, result in {"validation": results[chosen], "test": test}.items():
        if result:
            lines.append(f"On {result.problems:,} {split} problems: {result}.")
    if test and test.loss > allowed:
        lines.append(f"On the test problems it lost more than the {points(allowed)} allowed.")
    return lines


def problems_needed(result: Result, allowed: float) -> int:
    """About how many bring the bound within `allowed`, if the loss stays as it was measured."""
    margin = allowed - max(result.loss, 0)
    for_rare_losses = -log(1 - result.confidence) / margin
    for_noise = (NormalDist().inv_cdf(result.confidence) * result.loss_deviation / margin) ** 2
    return ceil(max(2 * for_rare_losses + for_noise, 1.5 * result.problems) / 10) * 10


def _why_none(results: Collection[Result], allowed: float) -> str:
    judged = f"{next(iter(results)).problems:,} validation problems"
    if not (shorter := [result for result in results if result.shorter]):
        return (
            f"on {judged}, none was clearly shorter than the plain model;"
            " raise --learning-rate or sweep more problems, with a new --out"
        )
    if not (unproven := [result for result in shorter if result.loss < allowed]):
        return (
            f"on {judged}, each that was shorter lost {points(allowed)} or more;"
            " ask less in --brevity, or lower --learning-rate, with a new --out"
        )
    needed = min(problems_needed(result, allowed) for result in unproven)
    in_all = ceil(needed / MOST_VALIDATION / (1 - SPLIT_PERCENT["test"] / 100))
    return (
        f"{judged} are too few to promise a loss of at most {points(allowed)}; about {needed:,} are"
        f" needed, so raise --max-accuracy-loss, or use about {in_all:,} problems in all and"
        f" --min-validation {needed}, with a new --out"
    )
