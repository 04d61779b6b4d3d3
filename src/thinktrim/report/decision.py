"""The first screen: what to deploy, what it saves and loses, and the command that serves it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from thinktrim.configs.fit import CONFIDENCE
from thinktrim.metrics import points
from thinktrim.report.advice import broken_promise, no_lead
from thinktrim.report.arms import Arm
from thinktrim.report.choice import advised
from thinktrim.report.scores import named
from thinktrim.report.section import Section
from thinktrim.report.sources import parts_present
from thinktrim.report.timing import time_name
from thinktrim.store.folders import RunFolder


@dataclass(frozen=True)
class Figure:
    value: str
    name: str
    basis: str


@dataclass(frozen=True)
class Decision:
    headline: str
    figures: list[Figure]
    promise: str
    warnings: list[str]
    command: str
    remarks: list[str]


def decide(section: Section, chosen: Arm, folders: list[RunFolder]) -> Decision:
    assert chosen.recommended_by
    run, tested, name = chosen.recommended_by, section.scores[chosen], named(chosen.name)
    headline, warnings = f"Deploy {name}", []
    if broken := broken_promise(chosen, tested):
        assert chosen.allowed_loss
        clearly = section.loss(chosen).low > chosen.allowed_loss
        headline = f"Do not deploy {name} yet" if clearly else f"{headline}, with care"
        chance = "" if clearly else ", though its interval leaves room for chance"
        remedy = "A lower `--max-accuracy-loss` is safer."
        warnings.append(f"On the test problems it {broken}{chance}. {remedy}")
    if behind := no_lead(tested):
        warnings.append(f"On the test problems it {behind}.")
    return Decision(
        headline,
        [figure(section, chosen) for figure in (_tokens, _time, _loss)],
        _promise(section, chosen, run),
        warnings,
        shlex.join(["thinktrim", "serve", "--run", str(_served(run, folders))]),
        list(_remarks(section, chosen, run)),
    )


def _served(run: RunFolder, folders: list[RunFolder]) -> Path:
    """The `run` around a fit or a DPO run, if `serve` would pick this one from it."""
    for folder in folders:
        parts = parts_present(folder.path)
        if (best := advised(parts, parts)) and best.path.samefile(run.path):
            return folder.path.resolve()
    return run.path.resolve()


def _tokens(section: Section, arm: Arm) -> Figure:
    tested, base = section.scores[arm], section.scores[section.base]
    basis = f"{tested.tokens.value:,.0f} per problem, against {base.tokens.value:,.0f}"
    saving = tested.saving.value
    return Figure(f"{abs(saving):.0%}", f"{'fewer' if saving >= 0 else 'more'} tokens", basis)


def _time(section: Section, arm: Arm) -> Figure:
    tested = section.scores[arm]
    if timing := tested.timing:
        saving, about = timing.saving, ""
        basis = f"Timed: {timing.seconds:,.0f} s, against {timing.full_seconds:,.0f} s"
    else:
        saving, about = tested.saving.value, "≈ "
        basis = "Not timed: an estimate, if time falls with the tokens"
    name = time_name(arm.folder or section.arm_set.reference)
    return Figure(f"{about}{abs(saving):.0%}", f"{'less' if saving >= 0 else 'more'} {name}", basis)


def _loss(section: Section, arm: Arm) -> Figure:
    if section.counts_changes:
        changed = section.loss(arm)
        basis = f"95% interval {changed.low:.1%} to {changed.high:.1%}"
        return Figure(f"{changed.value:.1%}", "of answers changed", basis)
    lost = section.loss(arm)
    shown, word = (lost, "lost") if lost.value >= 0 else (-lost, "gained")
    accuracy = f"{section.quality(arm):.1%}, against {section.quality(section.base):.1%}"
    interval = f"95% interval {shown.low * 100:z.1f} to {shown.high * 100:z.1f}".replace("-", "−")
    return Figure(
        f"{shown.value * 100:z.1f}", f"points of accuracy {word}", f"{accuracy}\n{interval}"
    )


def _promise(section: Section, arm: Arm, run: RunFolder) -> str:
    if (allowed := arm.allowed_loss) is None:
        return f"about {run.settings['mean_tokens']:,g} tokens per problem, and none on accuracy."
    confidence = (run.settings | run.facts).get("confidence", CONFIDENCE)
    limit = f"it loses at most {points(allowed)} of accuracy"
    if arm.promises_changes:
        limit = f"it changes at most {allowed * 100:g}% of the answers"
    promise = f"on problems like these {limit}, with {confidence:.0%} confidence."
    if (loss := section.loss(arm)).value > allowed:
        return promise
    reach = ", but its interval reaches past it" * (loss.high > allowed)
    return f"{promise} What was measured is within that{reach}."


def _remarks(section: Section, arm: Arm, run: RunFolder) -> Iterator[str]:
    how = "Replayed on the sweep's traces of" if arm.replayed else "Generated on"
    count, base = len(section.arm_set.problems), named(section.base.name)
    yield f"{how} {count:,} held-out problems, and set against {base}."
    if run.stage != "fit" or arm.policy == "no-thinking" or not section.arm_set.task.is_short:
        return
    if section.estimates_replies:
        if arm.replayed:
            yield "A replay writes no reply after a stop, so the real saving will be smaller."
        return
    yield "After a stop it gives only the answer, with no written reply."
    for other, tested in section.scores.items():
        if other.full_reply and other.policy == arm.policy:
            time = f" and {tested.timing.saving:.0%} of the time" if tested.timing else ""
            yield f"With `--reply full` it saves {tested.saving.value:.0%} of the tokens{time}."
            break
