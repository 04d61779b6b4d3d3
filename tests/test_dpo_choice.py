"""Choosing an epoch, stopping early, and owning up to doubt."""

import numpy as np
import pandas as pd
import pytest

from thinktrim.fine_tuning_dpo.choice import (
    Result,
    choose,
    epoch_confidence,
    epochs_without_progress,
)
from thinktrim.fine_tuning_dpo.verdict import problems_needed, verdict


def result(tokens, lost=0, problems=1000, confidence=0.9):
    """Against a plain model that gets every problem right in about 100 tokens."""
    spread = np.random.default_rng(0).normal(0, 20, problems)
    base = pd.DataFrame({"accuracy": 1.0, "tokens": 100 + spread - spread.mean()})
    scores = pd.DataFrame({"accuracy": 1.0 * (np.arange(problems) >= lost), "tokens": tokens})
    return Result.of(scores, base, confidence)


def test_the_shortest_epoch_within_the_loss_is_chosen():
    results = {1: result(80), 2: result(50, lost=12), 3: result(20, lost=19), 4: result(60)}
    assert [choose(results, allowed) for allowed in (0.005, 0.02, 0.05)] == [4, 2, 3]


def test_a_saving_within_chance_does_not_qualify():
    results = {1: result(99.5), 2: result(120)}
    assert choose(results, 0.02) is None
    assert "none was clearly shorter" in verdict(results, None, None, 0.02)[0]


def test_only_a_real_saving_at_a_fair_accuracy_is_progress():
    results = {
        1: result(100),
        2: result(70),
        3: result(69.5),
        4: result(30, lost=99),
        5: result(60),
    }
    so_far = [{epoch: results[epoch] for epoch in range(1, last + 1)} for last in results]
    assert [epochs_without_progress(each, 0.02) for each in so_far] == [1, 0, 1, 2, 0]


def test_the_test_problems_are_reported_and_do_not_choose():
    def said(test):
        return " ".join(verdict({1: result(50)}, 1, test, 0.02))

    assert "lost more" not in said(result(50, lost=5))
    assert "On the test problems it lost more than the 2 points allowed" in said(
        result(50, lost=50)
    )


@pytest.mark.parametrize(("problems", "lost"), [(30, 0), (200, 2)])
def test_an_unproven_epoch_is_not_chosen_and_the_problems_asked_for_would_do(problems, lost):
    results = {1: result(50, lost, problems)}
    assert choose(results, 0.02) is None
    needed = problems_needed(results[1], 0.02)
    assert f"about {needed:,} are needed" in verdict(results, None, None, 0.02)[0]
    for count, chosen in ((needed, 1), (needed // 4, None)):
        assert choose({1: result(50, count * lost // problems, count)}, 0.02) == chosen


def test_the_epochs_share_the_risk_and_a_pass_hands_its_part_on():
    assert sum(
        1 - epoch_confidence(epoch, 20, {}, 0.02) for epoch in range(1, 21)
    ) == pytest.approx(0.1)
    first = result(50, confidence=epoch_confidence(1, 2, {}, 0.02))
    assert epoch_confidence(2, 2, {1: first}, 0.02) == pytest.approx(0.9)
    assert epoch_confidence(2, 2, {1: first}, 0.001) == pytest.approx(1 - 0.1 / 3)


def share_accepted(problems, loss, noisy, epochs, runs=50):
    """Every epoch halves the tokens and loses `loss`. A `noisy` share of answers are tosses."""
    rng, accepted = np.random.default_rng(0), 0

    def scores(lost, tokens):
        chances = np.where(np.arange(problems) < noisy * problems, 0.5, 1)
        right = rng.random(problems) < chances * (1 - lost / chances.mean())
        return pd.DataFrame({"accuracy": 1.0 * right, "tokens": tokens})

    for _ in range(runs):
        base, results = scores(0, 100), {}
        for epoch in range(1, epochs + 1):
            confidence = epoch_confidence(epoch, epochs, results, 0.02)
            results[epoch] = Result.of(scores(loss, 50), base, confidence)
        accepted += choose(results, 0.02) is not None
    return accepted / runs


@pytest.fixture
def quick_intervals(monkeypatch):
    monkeypatch.setattr("thinktrim.metrics.RESAMPLES", 2)  # of tokens, whose saving is certain
    monkeypatch.setattr("thinktrim.metrics.RESAMPLES_PAST_BOUND", 50)


# 500 and 2,500 problems, both as a whole data set, of which a tenth judges, and as that tenth.
@pytest.mark.parametrize("problems", [50, 250, 500, 2500])
def test_a_loss_of_5_points_seldom_passes_for_2(quick_intervals, problems):
    assert share_accepted(problems, loss=0.05, noisy=0.3, epochs=6) <= 0.1


def test_many_epochs_just_past_the_promise_seldom_pass(quick_intervals):
    assert share_accepted(1000, loss=0.021, noisy=0, epochs=20) <= 0.1


@pytest.mark.parametrize(("problems", "noisy"), [(500, 0.02), (2500, 0.3)])
def test_an_adapter_that_loses_nothing_mostly_passes(quick_intervals, problems, noisy):
    assert share_accepted(problems, loss=0, noisy=noisy, epochs=6) >= 0.8
