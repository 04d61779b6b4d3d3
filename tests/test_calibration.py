from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

from thinktrim.configs.fit import TargetConfig
from thinktrim.metrics import accuracy, difference, loss_bounds
from thinktrim.regressor.calibration import PRICES, Evidence, calibrate
from thinktrim.regressor.labels import Curves
from thinktrim.regressor.static import priced_choice, threshold_choice
from thinktrim.regressor.tradeoff import Tradeoff
from thinktrim.report.scores import tokens_to_reach
from thinktrim.stages.scores import estimates
from thinktrim.store.reference import importance_weights

TRUE_LOSS = np.linspace(0, 0.1, len(PRICES))
TOKENS = np.linspace(100, 20, len(PRICES))


def calibrated(count, seed=0, true_loss=TRUE_LOSS, **target):
    """A higher price loses the problems that a lower one did, and more; it also wins a few."""
    luck = np.random.default_rng(seed).random((count, 1))
    losses = (luck < 1.2 * true_loss).astype(float) - (luck > 1 - 0.2 * true_loss)
    evidence = Evidence(PRICES, losses, np.tile(TOKENS, (count, 1)), np.full(count, 100))
    return calibrate(evidence, TargetConfig(**target))


def test_the_promise_holds_in_nine_splits_of_ten_and_still_saves():
    results = [calibrated(300, seed, max_accuracy_loss=0.04) for seed in range(200)]
    lost = [0 if r.price is None else TRUE_LOSS[PRICES.searchsorted(r.price)] for r in results]
    assert 0.88 <= np.mean(np.array(lost) <= 0.04) < 1
    assert np.mean([result.tokens for result in results]) < 87


def test_the_promise_covers_a_test_set_that_is_harder_than_the_rest():
    """Only long problems lose. They are a quarter of the rest, and three quarters of the tests."""
    is_test, target = np.arange(3000) >= 2000, TargetConfig(max_accuracy_loss=0.04)
    kept = {"plain": [], "weighted": []}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        long = rng.random(3000) < np.where(is_test, 0.75, 0.25)
        weights = importance_weights(rng.uniform(100, 200, 3000) * (1 + 9 * long), is_test)
        losses = long[:2000, None] & (rng.random((2000, 1)) < TRUE_LOSS)
        for name, importance in {"plain": None, "weighted": weights[:2000]}.items():
            tokens = np.tile(TOKENS, (2000, 1)), np.full(2000, 100)
            price = calibrate(Evidence(PRICES, losses, *tokens, importance), target).price
            kept[name].append(0.75 * TRUE_LOSS[PRICES.searchsorted(price)] <= 0.04)
    assert np.mean(kept["plain"]) < 0.1 and np.mean(kept["weighted"]) >= 0.8


def test_a_test_set_that_was_drawn_at_random_plays_no_part():
    lengths = np.random.default_rng(0).lognormal(7, 1, (50, 1000))
    assert sum(importance_weights(each, np.arange(1000) < 200) is None for each in lengths) >= 49
    assert importance_weights(np.full(100, 16.0), np.arange(100) < 20) is None


@pytest.mark.parametrize("lost", [0, 3, 20])
def test_the_bound_is_clopper_and_pearsons_on_right_or_wrong(lost):
    bound = loss_bounds((np.arange(150) < lost)[:, None])[0]
    assert bound == pytest.approx(beta.ppf(0.9, lost + 1, 150 - lost), rel=0.06)


def test_too_few_problems_keep_the_full_budget_even_with_no_loss_seen():
    result = calibrated(60, true_loss=0 * TRUE_LOSS)
    assert (result.price, result.tokens) == (None, 100)
    assert "60 problems are too few" in result.note
    assert calibrated(228, true_loss=0 * TRUE_LOSS).tokens == 20
    assert "about 228 are needed" in result.note


def test_a_number_of_tokens_can_be_the_target():
    assert 59 < calibrated(30, mean_tokens=60).tokens <= 60
    assert calibrated(30, mean_tokens=500).price is None
    assert "No threshold gets down to 5" in calibrated(30, mean_tokens=5).note


def test_a_price_gives_hopeless_problems_as_little_as_easy_ones():
    chances = np.array([[0.9, 0.92, 0.93], [0.1, 0.8, 0.82], [0.01, 0.02, 0.03]])
    forecast = np.hstack([chances, np.tile([0.1, 0.5, 1], (3, 1))])
    assert priced_choice(forecast, 0.2, 1).tolist() == [0, 1, 0]
    assert threshold_choice(forecast).tolist() == [0, 1, 2]
    forecast[0, 3:] = 0.1  # it ends early whatever it is allowed, so more costs nothing
    assert priced_choice(forecast, 0.2, 1)[0] == 2


def test_intervals_are_not_certain_on_a_few_alike_problems():
    assert accuracy(np.zeros(10)).high > 0.15
    saved = estimates(pd.DataFrame({"accuracy": np.zeros(10), "tokens": 50}))
    assert (saved["accuracy"], saved["tokens"].low) == (accuracy(np.zeros(10)), 50)
    assert not difference(np.ones(2)).differs_from_zero
    assert difference(np.ones(30)).differs_from_zero


def test_a_method_is_set_against_the_cheapest_mix_of_fixed_budgets():
    fixed = np.array([[0.7, 400], [0.2, 100], [0.6, 200], [0.7, 300]])
    reached = [tokens_to_reach(wanted, fixed) for wanted in (0.1, 0.4, 0.6, 0.7, 0.9)]
    assert reached == pytest.approx([100, 150, 200, 300, 300])


def test_what_an_adapter_lost_is_taken_from_what_its_policy_may_lose():
    count, lost = 2000, np.array([0, 0.01, 0.02, 0.03])
    right = 1.0 * (np.arange(count)[:, None] >= 40 + count * lost)  # the adapter lost 2 points
    tokens = np.tile([100.0, 80, 60, 40], (count, 1))
    ids, splits = np.arange(count), np.full(count, "train")
    own = Curves(ids, splits, np.zeros((count, 0)), [100], right[:, :1], tokens[:, :1])
    paired = replace(own, reference=(np.ones(count), np.full(count, 200.0)))
    target = TargetConfig(max_accuracy_loss=0.037)

    def calibrated(curves):
        return Tradeoff(curves, lost, (right, tokens)).calibrate(target)[0]

    assert (calibrated(own).price, calibrated(own).token_share) == (0.03, 0.4)
    assert (calibrated(paired).price, calibrated(paired).token_share) == (0.01, 0.4)
    assert calibrated(replace(paired, confidence=0.99)).price == 0
