"""Files of each format, which every later release must go on opening. See fixtures/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.fixtures.make import DISTILL, FIRST, MODEL, RUN
from tests.servers import serving, whole
from thinktrim import load
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.fit import TargetConfig
from thinktrim.generation.runtime import Runtime
from thinktrim.models.model import read_model
from thinktrim.regressor.labels import read_sweep
from thinktrim.regressor.storage import load_regressor
from thinktrim.stages.evaluate import evaluate
from thinktrim.store.folders import read_folder
from thinktrim.store.rollouts import ROLLOUTS, STATES, Shards

SWEEP = f"sweep {MODEL} --data problems.jsonl --budgets 4 8 16 --every 4 --batch 4 --out sweep"
format_2 = pytest.mark.parametrize("in_a_copy", [2], indirect=True)


@pytest.fixture(autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    """Of format 1, unless a test names another."""
    stored = FIRST.with_name(f"format_{getattr(request, 'param', 1)}")
    shutil.copytree(FIRST / "model", tmp_path / "model")
    shutil.copy(FIRST / "problems.jsonl", tmp_path)
    monkeypatch.chdir(shutil.copytree(stored, tmp_path, dirs_exist_ok=True))


def shards(folder="sweep"):
    return Shards(read_folder(Path(folder)))


def test_the_sweep_opens_whole():
    rollouts, problems = shards().rollouts(), shards().problems()
    assert (len(problems), len(rollouts), list(rollouts)) == (30, 90, ROLLOUTS.names)
    assert set(rollouts["problem_id"]) == {problem.id for problem in problems}
    assert 0 < rollouts["correct"].mean() < 1
    assert list(pd.read_parquet("sweep/_states")) == [*STATES.names, "state"]
    longest = rollouts.query("budget == 16")["thinking_tokens"]
    assert len(shards().vectors(shards().stops().index)) == (longest // 4 + 1).sum()


def test_the_sweep_can_be_fitted(thinktrim):
    thinktrim("fit", "--sweep", "sweep", "--recipe", "original", "--out", "again")
    regressor = load_regressor(Path("again/regressor.pkl"))
    assert (regressor.budgets, regressor.dynamic.signals) == ([4, 8, 16], ["state"])
    assert "agreement" in regressor.baselines and "confidence" not in regressor.baselines


def test_a_new_policy_on_the_sweep_solves_and_is_reported(thinktrim):
    thinktrim("fit", "--sweep", "sweep", "--max-accuracy-loss", 0.5, "--out", "again")
    thinktrim("solve", *MODEL.split(), "--type", "dynamic", "--out", "solved")
    assert "policy" in set(shards("solved").rollouts()["ended"])
    assert "held-out problems" in thinktrim("report", "sweep", "again", "solved").out


def test_what_is_set_beside_the_sweep_shares_its_limit_on_replies(thinktrim):
    thinktrim("fit", "--sweep", "sweep", "--no-states", "--out", "again")
    thinktrim("solve", *MODEL.split(), "--out", "solved")
    scoring = EvaluateConfig(model="model", engine="transformers", budget=16, out=Path("scored"))
    with Runtime(read_model(scoring)) as runtime:
        evaluate(scoring, runtime, shards().problems()[:2], Path("sweep"))
    assert {shards(name).folder.settings["reply_tokens"] for name in ("solved", "scored")} == {512}


def test_the_sweep_resumes(thinktrim):
    lost, *kept = shards().names()
    Path("sweep", lost).unlink()
    thinktrim(*SWEEP.split())
    assert set() < set(kept) < set(shards().names())
    assert len(shards().rollouts()) == 90
    assert list(pd.read_parquet("sweep/_states")) == [*STATES.names, "state"]


def test_the_regressor_gives_the_stored_forecasts():
    regressor = load_regressor(Path("regressor/regressor.pkl"))
    curves, _ = read_sweep(read_folder(Path("sweep")), TargetConfig())
    tests = curves.splits == "test"  # the others were forecast by the members that left them out
    stored = pd.read_parquet("regressor/predictions.parquet")[tests]
    forecast = regressor.static.network(curves.states[tests].astype(np.float32), np)
    np.testing.assert_allclose(forecast[:, :3], np.stack(stored["predicted"]), atol=1e-4)
    chosen = [regressor.budgets[index] for index in regressor.static.choose(forecast)]
    assert chosen == list(stored["budget"])


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_regressor_solves_within_less_than_the_full_budget(thinktrim, kind):
    thinktrim("solve", *MODEL.split(), "--regressor", "regressor", "--type", kind, "--out", kind)
    solved = shards(kind).rollouts()
    assert set(solved["problem_id"]) == {p.id for p in shards().problems() if p.split == "test"}
    assert ((solved["budget"] < 16) | (solved["ended"] == "policy")).any()


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_regressor_is_served(kind):
    tests = [problem for problem in shards().problems() if problem.split == "test"]
    with serving(Path("regressor"), type=kind, model="model") as server:
        replies = [whole(server, problem) for problem in tests]
    assert server.service.policy.kind == kind
    assert min(reply.thinking for reply in replies) < 16


@pytest.mark.parametrize(
    ("in_a_copy", "adapter"),
    [(1, "distill/checkpoint-2"), (1, "dpo"), (2, "distill/checkpoint-2"), (2, "run/dpo")],
    indirect=["in_a_copy"],
)
def test_an_adapter_loads_whole_and_is_evaluated(thinktrim, adapter):
    network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), adapter)
    loaded = get_peft_model_state_dict(network, save_embedding_layers=False)
    torch.testing.assert_close(loaded, load_file(f"{adapter}/adapter_model.safetensors"))
    flags = ["--data", "problems.jsonl", "--limit", 4, "--budget", 4, "--engine", "transformers"]
    assert "4 problems" in thinktrim("evaluate", "--adapter", adapter, *flags).out


@pytest.mark.parametrize("in_a_copy", [1, 2], indirect=True)
def test_the_checkpoint_resumes_as_its_run_went_on(thinktrim):
    progress = Path("distill/progress.json")
    unbroken = json.loads(progress.read_text())["steps"]
    thinktrim(*DISTILL.split())
    resumed = json.loads(progress.read_text())["steps"]
    assert resumed[:2] == unbroken[:2]  # times included, so these were not taken again
    assert resumed[3]["seconds"] != unbroken[3]["seconds"]
    losses = [[step["loss"] for step in steps] for steps in (resumed, unbroken)]
    np.testing.assert_allclose(*losses, rtol=0.01)


@format_2
def test_the_run_is_reported_whole_and_has_nothing_left_to_do(thinktrim):
    stored = {path: path.read_bytes() for path in Path("run").rglob("*.parquet")}
    thinktrim(*RUN.split())
    assert {path: path.read_bytes() for path in Path("run").rglob("*.parquet")} == stored
    (data_set,) = json.loads(Path("run/summary.json").read_text())["data_sets"]
    tokens = {arm["name"]: arm["tokens"]["value"] for arm in data_set["arms"]}
    for name, folder in {
        "Dynamic policy": "dynamic_regressor_results",
        "DPO": "dpo/epochs/1/test",
        "DPO + no thinking": "no-thinking_dpo_regressor_results",
    }.items():
        assert tokens[name] == pytest.approx(
            pd.read_parquet(f"run/{folder}")["total_tokens"].mean()
        )


@format_2
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_runs_policies_stop_where_they_did(thinktrim, kind):
    thinktrim(
        "solve", *MODEL.split(), "--regressor", "run/regressor", "--type", kind, "--out", kind
    )
    columns = ["problem_id", "budget", "thinking_tokens", "ended"]
    now, then = (shards(path).rollouts() for path in (kind, f"run/{kind}_regressor_results"))
    pd.testing.assert_frame_equal(now[columns], then[columns])
    full = shards("run/sweep").full_rollouts()
    assert now["thinking_tokens"].mean() < 0.7 * full["thinking_tokens"].mean()


@format_2
def test_the_runs_sweep_is_fitted_again_and_served(thinktrim):
    thinktrim("fit", "--sweep", "run/sweep", "--max-accuracy-loss", 0.5, "--out", "again")
    assert load_regressor(Path("again/regressor.pkl")).dynamic.signals == ["window", "token_scores"]
    for run in ("run", "run/dpo_regressor", "again"):
        with load(run, engine="transformers") as model:
            assert model.generate(["What is 7 + 1 - 1?"], seed=0)[0].answer == "7"
