"""Choosing an epoch, stopping early, and owning up to doubt."""

import numpy as np
import pandas as pd

from thinktrim.fine_tuning_dpo.choice import Result, choose, epochs_without_progress, verdict


def result(tokens, lost=0, problems=1000):
    """Against a plain model that gets every problem right in about 100 tokens."""
    spread = np.random.default_rng(0).normal(0, 20, problems)
    base = pd.DataFrame({"accuracy": 1.0, "tokens": 100 + spread - spread.mean()})
    scores = pd.DataFrame({"accuracy": 1.0 * (np.arange(problems) >= lost), "tokens": tokens})
    return Result.of(scores, base)


def test_the_shortest_epoch_within_the_loss_is_chosen():
    results = {1: result(80), 2: result(50, lost=20), 3: result(20, lost=21), 4: result(60)}
    assert [choose(results, allowed) for allowed in (0, 0.02, 0.05)] == [4, 2, 3]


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


def test_doubt_is_spoken_and_only_doubt():
    def said(validation, test=None):
        return " ".join(verdict({1: validation}, 1, test, 0.02))

    assert "Warning" not in said(result(50), result(50, lost=5))
    assert "30 validation problems are too few to tell" in said(result(50, problems=30))
    assert "too few to tell" in said(result(50, lost=19))
    assert "on the test problems it loses more" in said(result(50), result(50, lost=50))
