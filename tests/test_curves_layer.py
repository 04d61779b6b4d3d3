"""A regressor fitted on curves records which layer it reads, and is given no other."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from thinktrim.regressor.storage import FILE, load_regressor

FIT = ("fit", "--curves", "curves.parquet", "--recipe", "original", "--out", "fit")


@pytest.fixture
def solve(thinktrim, tiny):
    states = np.random.default_rng(0).standard_normal((20, 64))
    curves = {"problem_id": range(20), "state": list(states), "budgets": [[4, 8]] * 20}
    pd.DataFrame(curves | {"accuracy": [[0.5, 1.0]] * 20}).to_parquet("curves.parquet")
    return "solve", "--regressor", "fit", "--model", tiny(), "--data", "demo", "--limit", 2


def test_another_layers_regressor_is_refused_wherever_it_would_read_states(
    thinktrim, refusal, tiny, solve
):
    thinktrim(*FIT, "--layer", 1)
    assert load_regressor(Path("fit", FILE)).settings["layer"] == 1
    for command in (solve, ("serve", "--run", "fit", "--model", tiny())):
        for kind in ("static", "threshold"):
            assert "reads states of layer 1" in refusal(*command, "--type", kind)
    assert "layer 1, not -1" in refusal(*FIT, "--layer", -1)


def test_an_unnamed_layer_is_refused_until_it_is_named(thinktrim, refusal, solve):
    thinktrim(*FIT)
    assert "with --layer -1 --overwrite" in refusal(*solve, "--type", "threshold")
    thinktrim(*FIT, "--layer", -1, "--overwrite")
    thinktrim(*solve, "--type", "threshold", "--out", "solved")
    assert len(pd.read_parquet("solved")) == 2


def test_a_sweep_takes_no_layer(refusal):
    assert "--layer describes the states in --curves" in refusal("fit", "--layer", 3)
