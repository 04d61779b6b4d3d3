import os
import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from flax import nnx

from benchmarks import curves as published
from benchmarks.calibration import EVERY, Population
from thinktrim.configs.fit import RECIPES, FitConfig
from thinktrim.errors import UserError
from thinktrim.regressor.architecture import BudgetMLP
from thinktrim.regressor.calibration import PRICES, Calibration
from thinktrim.regressor.fitting import _going_on, fit_dynamic, fit_static
from thinktrim.regressor.labels import Traces, read_curves
from thinktrim.regressor.learning import UNSEEN, Ensemble
from thinktrim.regressor.policies import DynamicPolicy, should_stop, with_position
from thinktrim.regressor.storage import load_regressor


def curves_frame(count=400):
    curves, _ = Population(count).labels(np.arange(count))
    return pd.DataFrame(
        {
            "problem_id": [f"p{number}" for number in range(count)],
            "state": list(curves.states.astype(np.float32)),
            "budgets": [curves.budgets] * count,
            "accuracy": list(curves.accuracy),
            "split": np.where(np.arange(count) % 4, "train", "test"),
        }
    )


def test_the_original_network_has_its_stated_size():
    network = BudgetMLP(1536, 10, skip=False, rngs=nnx.Rngs(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network))) == 527_626


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_the_worker_evaluates_equals_the_flax_model(recipe):
    rng = np.random.default_rng(0)
    states = (3 + 2 * rng.standard_normal((300, 16))).astype(np.float16)
    positions = rng.integers(1, 50, 300) * 50
    inputs = with_position(states, positions.astype(np.float32), np)
    targets = np.sin(inputs[:, :1] * inputs[:, 1:2] / 9 + np.arange(18)) ** 2
    folds = np.where(np.arange(300) < 256, np.arange(300) % RECIPES[recipe].folds, UNSEEN)
    ensemble = Ensemble(inputs, folds, 18, replace(RECIPES[recipe], epochs=40), seed=0)
    in_flax = ensemble.fit(targets.astype(np.float32))[256:]

    price = min(PRICES, key=lambda price: abs(should_stop(in_flax, price, 1).mean() - 0.5))
    policy = DynamicPolicy(ensemble.export(), 1, Calibration(price, 0, 0, 0, 0, 0), 50)
    assert np.abs(policy.network.layers[-1][0]).max() > 0  # the layers count, not only the skip
    np.testing.assert_allclose(policy.network(inputs[256:], np), in_flax, atol=1e-5)
    stop = policy.to("cpu")(torch.tensor(states[256:]), torch.tensor(positions[256:]))
    assert stop.tolist() == should_stop(in_flax, price, 1).tolist()
    assert 0 < stop.sum() < len(stop)


def test_going_on_is_valued_by_where_the_rule_stops_later_and_not_by_the_end():
    correct, tokens = np.array([[0.0, 0, 1, 0]]), np.array([[10.0, 20, 30, 100]])
    traces = Traces(np.zeros(1, int), correct, tokens, np.zeros(3, int), np.arange(3), None)
    never = _going_on(traces, np.zeros(3, bool), 100)
    np.testing.assert_allclose(never, [[0, 0, 0.9], [0, 0, 0.8], [0, 1, 0.7]])
    at_the_third = _going_on(traces, np.arange(3) == 2, 100)
    np.testing.assert_allclose(at_the_third, [[1, 0, 0.2], [1, 0, 0.1], [0, 1, 0.7]])


def test_dynamic_beats_static_when_states_show_that_the_answer_has_come():
    curves, traces = Population(400).labels(np.arange(400))
    curves.splits[300:] = "test"
    config = FitConfig(max_accuracy_loss=0.04)
    static, dynamic = fit_static(curves, config), fit_dynamic(curves, traces, EVERY, config)
    accuracy, tokens = (values[300:].mean() for values in dynamic.outcomes)
    assert accuracy >= curves.accuracy[300:, -1].mean() - 0.05
    assert tokens < static.outcomes[1][300:].mean() < 0.6 * curves.tokens[:, -1].mean()


def test_fit_on_curves_never_learns_from_test_rows(thinktrim, refusal, tiny):
    frame = curves_frame()
    frame.to_parquet("curves.parquet")
    spoilt = frame["accuracy"].where(frame["split"] == "train", 1 - frame["accuracy"])
    frame.assign(accuracy=spoilt).to_parquet("spoilt.parquet")
    for name in ("curves", "spoilt"):
        thinktrim("fit", "--curves", f"{name}.parquet", "--out", name, "--max-accuracy-loss", 0.05)
    first, second = (
        pd.read_parquet(f"{name}/predictions.parquet") for name in ("curves", "spoilt")
    )
    pd.testing.assert_frame_equal(first, second)
    assert list(first["problem_id"]) == list(frame["problem_id"])
    assert len(first["predicted"][0]) == 6
    assert first["budget"].nunique() > 2

    again = ["fit", "--curves", "curves.parquet", "--out", "curves", "--mean-tokens", 100]
    assert "max accuracy loss 0.05, not None; add --overwrite" in refusal(*again)
    thinktrim(*again, "--overwrite")
    assert pd.read_parquet("curves/predictions.parquet")["budget"].mean() < 110
    assert "hidden size 16, not 64" in refusal("solve", "--model", tiny(), "--data", "demo")


def test_curves_read_alike_in_any_case_and_order_of_budgets(tmp_path):
    frame = curves_frame(8)
    frame.to_parquet(tmp_path / "clean.parquet")
    turned = {
        name: frame[name].map(lambda values: values[::-1]) for name in ("budgets", "accuracy")
    }
    other = frame.assign(**turned, split=frame["split"].str.title()).rename(columns=str.upper)
    other.to_parquet(tmp_path / "other.parquet")
    clean, found = (vars(read_curves(tmp_path / f"{name}.parquet")) for name in ("clean", "other"))
    np.testing.assert_equal(found, clean)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("state", [1.0], "another length"),
        ("state", [np.nan] * 16, "missing or infinite"),
        ("accuracy", [55.0] * 6, "outside 0 to 1"),
        ("budgets", [1, 2, 3, 4, 5, 6], "other budgets"),
        ("split", "holdout", "no split"),
    ],
)
def test_a_bad_curve_is_named(tmp_path, column, value, cause):
    rows = curves_frame(8).map(lambda cell: np.array(cell).tolist()).to_dict("records")
    rows[5][column] = value
    pd.DataFrame(rows).to_parquet(tmp_path / "curves.parquet")
    with pytest.raises(UserError, match=f"problem p5 has .*{cause}"):
        read_curves(tmp_path / "curves.parquet")


def test_curves_past_the_limit_or_of_another_kind_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("thinktrim.regressor.labels.MAX_CURVE_VALUES", 100)
    curves_frame(8).to_parquet(path := tmp_path / "curves.parquet")
    with pytest.raises(UserError, match=r"curves\.parquet .*100 cells"):
        read_curves(path)
    curves_frame(8).to_csv(path)
    with pytest.raises(UserError, match="is not Parquet"):
        read_curves(path)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("content", [MakesAFolder(), np.array([None]), [1, 2], {"format": 1}])
def test_a_regressor_file_can_run_nothing(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    Path("regressor.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match="is not a thinktrim regressor"):
        load_regressor(Path("regressor.pkl"))
    assert not Path("made").exists()


def test_the_policy_beats_fixed_budgets_on_published_curves(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = published.measure(published.published_curves(shared / "data" / "budgets"), "test")
    assert scores["priced"] >= 0.36 > scores["fixed"] > scores["threshold"]
    assert scores["brier"] <= 0.05
    assert scores["default_policy_tokens"] <= 240
