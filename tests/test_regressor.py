import os
import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

from benchmarks import curves as published
from tests.population import Population
from thinktrim.configs.fit import RECIPES
from thinktrim.errors import UserError
from thinktrim.regressor.architecture import BudgetMLP
from thinktrim.regressor.curves import read_curves
from thinktrim.regressor.ensemble import UNSEEN, Ensemble
from thinktrim.regressor.storage import load_regressor


def curves_frame(count=400):
    curves, _ = Population(count).labels()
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
def test_the_exported_network_equals_the_flax_model(recipe):
    inputs = (3 + 2 * np.random.default_rng(0).standard_normal((300, 16))).astype(np.float32)
    targets = np.sin(inputs[:, :1] * inputs[:, 1:2] / 9 + np.arange(18)) ** 2
    folds = np.where(np.arange(300) < 256, np.arange(300) % RECIPES[recipe].folds, UNSEEN)
    ensemble = Ensemble(inputs, folds, 18, replace(RECIPES[recipe], epochs=40), seed=0)
    in_flax = ensemble.fit(targets.astype(np.float32))[256:]
    network = ensemble.export()
    assert np.abs(network.layers[-1][0]).max() > 0  # the layers count, not only the skip
    np.testing.assert_allclose(network(inputs[256:], np), in_flax, atol=1e-5)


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
    monkeypatch.setattr("thinktrim.regressor.curves.MAX_CURVE_VALUES", 100)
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
