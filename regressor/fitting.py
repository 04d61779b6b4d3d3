"""Fits each policy on the training problems, and prices it on forecasts that never saw them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from thinktrim.configs.fit import RECIPES, FitConfig
from thinktrim.regressor.calibration import PRICES, Calibration, calibrate
from thinktrim.regressor.labels import Curves, Traces
from thinktrim.regressor.learning import UNSEEN, Ensemble, Inputs, SideBySide
from thinktrim.regressor.policies import (
    LEARNT_PRICES,
    DynamicPolicy,
    StaticPolicy,
    priced_choice,
    should_stop,
    with_position,
)

ROUNDS = 3  # of policy iteration

type Outcomes = tuple[np.ndarray, np.ndarray]  # each problem's accuracy and tokens


@dataclass(frozen=True)
class Fitted[Policy]:
    policy: Policy
    forecast: np.ndarray
    outcomes: Outcomes  # replayed from the labels, at the calibrated price


def fit_static(curves: Curves, config: FitConfig) -> Fitted[StaticPolicy]:
    most, token_scale = _scales(curves, curves.tokens)
    targets = np.hstack([curves.accuracy, (curves.tokens / most).clip(max=1)])
    ensemble = _ensemble(curves.states, _folds(curves, config), targets.shape[1], config)
    forecast = ensemble.fit(targets)

    def replay(price: float) -> Outcomes:
        chosen = np.arange(len(forecast)), priced_choice(forecast, price, token_scale)
        return curves.accuracy[chosen], curves.tokens[chosen]

    calibration, outcomes = _price(replay, curves, config)
    return Fitted(StaticPolicy(ensemble.export(), token_scale, calibration), forecast, outcomes)


def fit_dynamic(
    curves: Curves, traces: Traces, every: int, config: FitConfig
) -> Fitted[DynamicPolicy] | None:
    """Policy iteration: learn what going on brings under the current rule, then stop by that."""
    folds = _folds(curves, config)[traces.problems[traces.trace]]
    if len(set(folds) - {UNSEEN}) < min(2, RECIPES[config.recipe].folds):
        return None
    most, token_scale = _scales(curves, traces.tokens, traces.problems)
    positions = ((traces.column + 1) * every).astype(np.float32)
    timing = with_position(np.empty((len(positions), 0)), positions, np).astype(np.float16)
    ensemble = _ensemble(SideBySide(traces.states, timing), folds, 3 * len(LEARNT_PRICES), config)

    stops = [np.zeros(len(positions), bool)] * len(LEARNT_PRICES)
    for _ in range(ROUNDS):
        forecast = ensemble.fit(np.hstack([_going_on(traces, stop, most) for stop in stops]))
        stops = [should_stop(forecast, price, token_scale) for price in LEARNT_PRICES]

    def replay(price: float) -> Outcomes:
        stop = should_stop(forecast, price, token_scale)
        chosen = np.arange(len(traces.problems)), _next_stops(traces, stop)[:, 0]
        outcomes = pd.DataFrame({"right": traces.correct[chosen], "tokens": traces.tokens[chosen]})
        accuracy, tokens = outcomes.groupby(traces.problems).mean().to_numpy().T
        return accuracy, tokens

    calibration, outcomes = _price(replay, curves, config)
    policy = DynamicPolicy(ensemble.export(), token_scale, calibration, every)
    return Fitted(policy, forecast, outcomes)


def _next_stops(traces: Traces, stop: np.ndarray) -> np.ndarray:
    """For each trace and column, the first column from there on at which it stops."""
    first = np.full(traces.correct.shape, traces.correct.shape[1] - 1)
    first[traces.trace[stop], traces.column[stop]] = traces.column[stop]
    return np.minimum.accumulate(first[:, ::-1], axis=1)[:, ::-1]


def _going_on(traces: Traces, stop: np.ndarray, most_tokens: float) -> np.ndarray:
    """What really came of passing each place and then following the rule: see `should_stop`."""
    now = traces.trace, traces.column
    later = traces.trace, _next_stops(traces, stop)[traces.trace, traces.column + 1]
    gain = traces.correct[later] - traces.correct[now]
    cost = (traces.tokens[later] - traces.tokens[now]) / most_tokens
    return np.stack([gain, -gain, cost], axis=1).clip(0, 1)


def _scales(
    curves: Curves, tokens: np.ndarray, problems: np.ndarray | slice = slice(None)
) -> tuple[float, float]:
    """The most tokens that a training problem took, and that as a multiple of the usual."""
    trained = tokens[curves.splits[problems] == "train"]
    most = max(float(trained.max()), 1)
    return most, most / max(float(trained[:, -1].mean()), 1)


def _folds(curves: Curves, config: FitConfig) -> np.ndarray:
    training = curves.splits == "train"
    folds = np.full(len(training), UNSEEN)
    shuffled = np.random.default_rng(config.seed).permutation(training.sum())
    folds[training] = shuffled % RECIPES[config.recipe].folds
    return folds


def _ensemble(inputs: Inputs, folds: np.ndarray, outputs: int, config: FitConfig) -> Ensemble:
    return Ensemble(inputs, folds, outputs, RECIPES[config.recipe], config.seed)


def _price(
    replay: Callable[[float], Outcomes], curves: Curves, config: FitConfig
) -> tuple[Calibration, Outcomes]:
    cross_fitted = RECIPES[config.recipe].folds > 1
    usable = (curves.splits == "validation") | (cross_fitted & (curves.splits == "train"))
    accuracy, tokens = np.array([replay(price) for price in PRICES]).transpose(1, 2, 0)[:, usable]
    full = curves.accuracy[:, -1], curves.tokens[:, -1]
    calibration = calibrate(full[0][usable, None] - accuracy, tokens, full[1][usable], config)
    return calibration, full if calibration.price is None else replay(calibration.price)
