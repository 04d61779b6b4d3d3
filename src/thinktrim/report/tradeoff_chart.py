"""Accuracy against tokens: each policy's curve, the fixed budgets, and the arms as points."""

from collections.abc import Sequence
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from thinktrim.configs.fit import MAX_ACCURACY_LOSS
from thinktrim.report.arms import POLICY_NAMES, Arm
from thinktrim.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PHONE_INCHES,
    PINK,
    PURPLE,
    Chart,
)
from thinktrim.report.point_labels import Label, place_labels
from thinktrim.report.section import Section

# Dashes as well as colours, so that the curves can be told apart in grey.
CURVES: dict[str, dict[str, Any]] = {
    "dynamic": {"color": BLUE, "linestyle": "-", "linewidth": 2},
    "static": {"color": ORANGE, "linestyle": "--", "linewidth": 1.3},
    "confidence": {"color": GREEN, "linestyle": "-.", "linewidth": 1.1},
    "agreement": {"color": PURPLE, "linestyle": ":", "linewidth": 1.4},
    "fixed": {"color": GREY, "linestyle": "-", "linewidth": 1.1},
}
SHORTER = {
    "Full thinking, answer only": "Answer only",
    "Full thinking": "Full, again",
    " policy": "",
    "Confidence rule": "Confidence",
    "Agreement rule": "Agreement",
}
ENLARGED_LOSSES = 2.5  # the enlarged panel reaches down this many allowed losses

type Points = tuple[Sequence[float], Sequence[float]]  # tokens, and accuracy


def tradeoff_charts(section: Section, name: str) -> tuple[Chart, Chart]:
    """For a wide page, and for a phone."""
    draw = partial(_draw, section)
    tall = 7.8 if _curves(section) else 4
    return (
        Chart.of(name, partial(draw, stacked=False), (9.6, 4.7)),
        Chart.of(f"{name}-narrow", partial(draw, stacked=True), (PHONE_INCHES, tall)),
    )


def _draw(section: Section, figure: Figure, *, stacked: bool) -> None:
    curves, arms = _curves(section), _arms(section)
    if not curves:
        whole = near = figure.subplots()
    elif stacked:
        near, whole = figure.subplots(2, height_ratios=[3, 2])
    else:
        near, whole = figure.subplots(1, 2, width_ratios=[5, 3])
    for axes in dict.fromkeys([whole, near]):
        _plot(section, axes, curves, arms, intervals=axes is near)
    if curves:
        _enlarge(section, near, curves, arms)
        whole.fill_between(near.get_xlim(), *near.get_ylim(), color=BLUE, alpha=0.07, linewidth=0)
        whole.set_title("The whole range")
        handles, names = near.get_legend_handles_labels()
        figure.legend(
            handles, names, loc="outside lower center", ncols=2 if stacked else 6, columnspacing=1.2
        )
    whole.set_xlim(0, whole.get_xlim()[1])
    _mark_promise(section, near)

    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    labels = {arm: _label(section, arm) for arm in arms}
    place_labels(near, list(labels.values()))
    if curves:
        rest = (label for arm, label in labels.items() if arm.kind != "fixed")
        place_labels(whole, [each for each in rest if not near.viewLim.contains(each.x, each.y)])


def _curves(section: Section) -> dict[str, Points]:
    stored = section.alternatives.get("curves", {})
    curves = {k: (stored[k]["tokens"], stored[k]["accuracy"]) for k in CURVES if k in stored}
    fixed = sorted(_point(section, arm) for arm in section.scores if arm.kind in ("base", "fixed"))
    if "fixed" not in curves and len(fixed) > 1:
        curves["fixed"] = [x for x, _ in fixed], [y for _, y in fixed]
    return {kind: points for kind, points in curves.items() if len(points[0]) > 1}


def _arms(section: Section) -> list[Arm]:
    """The most important first."""
    arms = list(section.scores)
    if section.alternatives and section.estimates_replies:  # these would lie off their curves
        arms = [arm for arm in arms if not arm.replayed]
    first = [section.featured, section.base, section.best_fixed]
    return sorted(arms, key=lambda arm: (arm not in first, arm.kind == "fixed", arm.replayed))


def _point(section: Section, arm: Arm) -> tuple[float, float]:
    return section.scores[arm].tokens.value, section.quality(arm)


def _colour(arm: Arm) -> str:
    if curve := CURVES.get("fixed" if arm.kind == "fixed" else arm.policy or ""):
        return str(curve["color"])
    return PINK if arm.kind == "method" and arm.policy != "full" else INK


def _plot(
    section: Section, axes: Axes, curves: dict[str, Points], arms: list[Arm], *, intervals: bool
) -> None:
    for kind, points in curves.items():
        axes.plot(*points, label=POLICY_NAMES.get(kind, "Fixed budgets"), **CURVES[kind])
    for arm in arms:
        (x, y), colour = _point(section, arm), _colour(arm)
        size = 4 if arm.kind == "fixed" or not intervals else 7
        fill = "white" if arm.replayed else colour
        axes.plot(
            x, y, "o", color=colour, markerfacecolor=fill, markersize=size, zorder=5 - arm.replayed
        )
        if arm.kind == "fixed" and arm.policy and intervals:  # a frame, which no marker can hide
            axes.plot(x, y, "s", color=colour, mfc="none", ms=12, zorder=5, label="Best fixed")
        if intervals and (arm is section.featured or (not curves and arm is not section.base)):
            (above,), (below,) = section.loss(arm).whiskers
            axes.plot([x, x], [y - below, y + above], "_-", color=colour, linewidth=1.2)
    quality = "Answers unchanged" if section.counts_changes else "Accuracy"
    axes.set(xlabel="Mean tokens per problem", ylabel=quality)
    axes.xaxis.set(
        major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]),
        major_formatter=StrMethodFormatter("{x:,g}"),
    )
    axes.yaxis.set(
        major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]),
        major_formatter=lambda y, _: f"{y * 100:z.4g}%",
    )


def _enlarge(section: Section, axes: Axes, curves: dict[str, Points], arms: list[Arm]) -> None:
    full, featured = section.quality(section.base), section.loss(section.featured or section.base)
    depth = ENLARGED_LOSSES * (section.allowed_loss or MAX_ACCURACY_LOSS)
    depth = max(depth, 1.15 * featured.high)
    points = [_point(section, arm) for arm in arms]
    points += [point for curve in curves.values() for point in zip(*curve, strict=True)]
    tokens, right = np.array([point for point in points if point[1] >= full - depth]).T
    margin = 0.1 * (np.ptp(tokens) or tokens.max() or 1)
    axes.set_xlim(max(tokens.min() - margin, 0), tokens.max() + margin)
    axes.set_ylim(max(full - depth, -0.03), max(right.max(), full - featured.low) + 0.17 * depth)
    axes.set_title("Near full agreement" if section.counts_changes else "Near full accuracy")
    low, high = np.clip(axes.get_ylim(), 0, 1)
    axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= high])


def _mark_promise(section: Section, axes: Axes) -> None:
    if allowed := section.allowed_loss:
        floor = section.quality(section.base) - allowed
        axes.axhline(floor, color=INK, linewidth=0.7, linestyle=(0, (6, 4)))
        height = axes.get_yaxis_transform()
        axes.annotate("Promise", (1, floor), (-3, 3), height, "offset points", ha="right", size=9)


def _label(section: Section, arm: Arm) -> Label:
    text = arm.name
    for long, short in SHORTER.items():
        text = text.replace(long, short)
    if arm.kind == "fixed":
        text = text.replace("Fixed", "Best fixed," if arm.policy else "").strip()
    elif arm is section.featured_replay:
        text = "Replayed"
    elif arm is section.base:
        text = text.partition(" (")[0]
    text = shorten(text, 26, placeholder="…")
    return Label(text, *_point(section, arm), _colour(arm), bold=arm is section.featured)
