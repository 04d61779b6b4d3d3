"""Fits the dynamic policy, and the two published rules that also decide from trial answers."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from thinktrim.configs.fit import FOLDS, TRIAL_SHARES, FitConfig
from thinktrim.regressor.dynamic import (
    Probe,
    ProbePolicy,
    Support,
    Tally,
    TrialPolicy,
    features,
    probe_inputs,
    risk,
)
from thinktrim.regressor.ensemble import UNSEEN
from thinktrim.regressor.fitted import Fitted, folds_of
from thinktrim.regressor.labels import Curves, Traces
from thinktrim.regressor.logistic import fit_logistic
from thinktrim.regressor.network import Linear
from thinktrim.regressor.replay import Replay
from thinktrim.regressor.tradeoff import Tradeoff, best_tradeoff

THRESHOLDS = 300
# The one feature that each rule reads, and whether the risk rises or falls with it.
PUBLISHED_RULES = {"confidence": ("mean_doubt", 1), "agreement": ("streak", -1)}


@dataclass(frozen=True)
class Candidate:
    """A policy before its calibration."""

    probe: Probe
    features: list[str]
    decision: Linear
    replay: Replay
    tradeoff: Tradeoff


def fit_dynamic(curves: Curves, traces: Traces, config: FitConfig) -> Fitted[Any] | None:
    """None if too few traces reach a checkpoint to learn from."""
    rows = traces.checkpoints
    folds = folds_of(curves, FOLDS, config.seed)[traces.of_trace("problem")]
    if len(set(folds) - {UNSEEN}) < 2:
        return None
    if not traces.trials:
        return None if traces.vectors is None else _fit_probe_alone(curves, traces, folds, config)
    changes = ~rows["agrees"].to_numpy(bool)
    spoils = traces.of_trace("correct").astype(float) > rows["correct"].to_numpy(float)

    def candidate(probe: Probe, margins: np.ndarray) -> Candidate:
        tried = margins >= 0
        found = _features(traces, margins)
        targets = np.stack([changes, spoils], axis=1)[tried]
        decision, logits = fit_logistic(
            found.to_numpy().__getitem__, targets, folds[tried], config.seed
        )
        return _candidate(curves, traces, probe, list(found), decision, tried, logits)

    if traces.vectors is None:
        candidates = [candidate(Probe(traces.every), np.zeros(len(rows)))]
    else:
        probe, settled = _fit_probe(traces, folds, config.seed)
        gates = [_gate(settled[folds != UNSEEN], share) for share in TRIAL_SHARES]
        candidates = [candidate(probe.raised(gate), settled - gate) for gate in gates]
    return _calibrated(candidates, config)


def _fit_probe(traces: Traces, folds: np.ndarray, seed: int) -> tuple[Probe, np.ndarray]:
    """With each checkpoint's logit that its answer is final, from a probe that never saw it."""
    vectors, rows = traces.vectors, traces.checkpoints
    assert vectors is not None
    positions = rows["position"].to_numpy(np.float32)
    weights, logits = fit_logistic(
        lambda some: probe_inputs(vectors[some].astype(np.float32), positions[some], np),
        rows[["agrees"]].to_numpy(bool),
        folds,
        seed,
    )
    return Probe(traces.every, traces.reads, weights, not traces.trials), logits[:, 0]


def _fit_probe_alone(
    curves: Curves, traces: Traces, folds: np.ndarray, config: FitConfig
) -> Fitted[ProbePolicy]:
    probe, settled = _fit_probe(traces, folds, config.seed)
    thresholds = _thresholds(-settled[folds != UNSEEN]) + 1e-3  # so that rounding keeps a tie
    replay = Replay.of(traces, -settled, thresholds, trials=False)
    tradeoff = Tradeoff(curves, thresholds, replay.outcomes())
    calibration, index = tradeoff.calibrate(config)
    policy = ProbePolicy(probe.raised(-(calibration.price or 0)), calibration)
    return Fitted(policy, [tradeoff], replay.decisions(index))


def fit_published_rules(
    curves: Curves, traces: Traces, config: FitConfig
) -> dict[str, Fitted[TrialPolicy]]:
    """Those whose signal the sweep recorded."""
    tried, fitted = np.ones(len(traces.checkpoints), bool), {}
    if not traces.trials or (curves.splits[traces.of_trace("problem")] == "test").all():
        return {}
    found = _features(traces, np.zeros(len(tried)))
    for name, (feature, sign) in PUBLISHED_RULES.items():
        if feature in found:
            decision = Linear(np.array([[sign]], np.float32), np.zeros(1, np.float32))
            logits = decision(found[[feature]].to_numpy())
            rule = _candidate(
                curves, traces, Probe(traces.every), [feature], decision, tried, logits
            )
            fitted[name] = _calibrated([rule], config)
    return fitted


def _gate(logits: np.ndarray, share: float) -> float:
    """The logit that this share of checkpoints passes, lowered so that rounding keeps a tie."""
    return float(np.quantile(logits, 1 - share)) - 1e-3


def _features(traces: Traces, margins: np.ndarray) -> pd.DataFrame:
    """Of the checkpoints that have a trial."""
    trials = traces.checkpoints.assign(margin=margins)[margins >= 0].reset_index(drop=True)
    answers = zip(trials["trace"].tolist(), trials["prediction"].fillna("").tolist(), strict=True)
    support: list[Support] = []
    for _, of_trace in groupby(answers, key=itemgetter(0)):
        support += map(Tally().add, map(itemgetter(1), of_trace))
    return pd.DataFrame(features(trials.join(pd.DataFrame(support, columns=Support._fields))))


def _candidate(
    curves: Curves,
    traces: Traces,
    probe: Probe,
    names: list[str],
    decision: Linear,
    tried: np.ndarray,
    logits: np.ndarray,
) -> Candidate:
    risks = np.full(len(tried), np.inf)
    risks[tried] = risk(logits)
    known = risks[tried & (curves.splits[traces.of_trace("problem")] != "test")]
    thresholds = _thresholds(known) * (1 + 1e-6)  # so that rounding in a live run keeps a tie
    replay = Replay.of(traces, risks, thresholds)
    tradeoff = Tradeoff(curves, thresholds, replay.outcomes())
    return Candidate(probe, names, decision, replay, tradeoff)


def _thresholds(risks: np.ndarray) -> np.ndarray:
    return np.unique(np.quantile(risks, np.linspace(0, 1, THRESHOLDS), method="lower"))


def _calibrated(candidates: list[Candidate], config: FitConfig) -> Fitted[TrialPolicy]:
    tradeoffs = [each.tradeoff for each in candidates]
    rule = candidates[tradeoffs.index(best_tradeoff(tradeoffs, config))]
    calibration, index = rule.tradeoff.calibrate(config)
    signals = [rule.probe.reads] if rule.probe.reads else []
    needs = [*signals, *(["token_scores"] if "mean_doubt" in rule.features else [])]
    policy = TrialPolicy(rule.probe, rule.features, rule.decision, needs, calibration)
    return Fitted(policy, tradeoffs, rule.replay.decisions(index))
