"""The stages through a real llama.cpp server."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from tests.llama_server import llama_server
from tests.mock_servers import Relay, serving
from thinktrim.cli import main
from thinktrim.models.identity import Identity
from thinktrim.regressor.storage import load_regressor
from thinktrim.store.folders import read_folder
from thinktrim.store.rollouts import Shards

KEY = "sk-not-for-show"
SMALL = ["--data", "demo", "--limit", "40", "--budgets", "0", "10", "30", "--every", "10"]
LOOSE = ["--max-accuracy-loss", "0.3"]  # the model is never right, so any policy keeps this


@pytest.fixture(scope="module")
def url(tiny, tmp_path_factory):
    with llama_server(tiny(), tmp_path_factory.mktemp("gguf")) as url:
        yield url


@pytest.fixture(scope="module")
def weightless(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy") / "tiny"
    return shutil.copytree(tiny(), folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def run(tiny, weightless, tmp_path_factory):
    home = tmp_path_factory.mktemp("work")
    server = llama_server(tiny(), tmp_path_factory.mktemp("gguf"), "--api-key", KEY)
    with server as url, chdir(home), pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKTRIM_ENDPOINT_KEY", KEY)
        main(["run", "--model", str(weightless), "--endpoint", url, *SMALL, *LOOSE, "--out", "run"])
    return home / "run"


def rollouts(path):
    return Shards(read_folder(Path(path))).rollouts()


def test_run_needs_no_weights_and_stores_no_states_and_no_key(run):
    sweep, regressor = read_folder(run / "sweep"), load_regressor(run / "regressor/regressor.pkl")
    assert (sweep.settings["signals"], sweep.facts["engine"]) == (["token_scores"], "endpoint")
    assert not {"state", "window"} & set(pd.read_parquet(run / "sweep/_states"))
    assert Shards(sweep).stops().query("position > 0")["answer_logp_sum"].lt(0).mean() > 0.9
    assert regressor.static is None and not regressor.reads_states("dynamic")
    assert "policy" in set(rollouts(run / "dynamic_regressor_results")["ended"])
    assert (run / "report.html").exists()
    files = [path for path in run.parent.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_a_regressor_from_an_endpoint_works_on_local_weights_of_that_name(
    run, tiny, thinktrim, refusal
):
    solve = ["solve", "--regressor", run / "regressor", "--type", "dynamic", "--out", "solved"]
    assert "use that model" in refusal(*solve, "--model", tiny(name="other"))
    assert "no safetensors weights" in refusal(*solve)
    thinktrim(*solve, "--model", tiny())
    # Fitted on a random model's noise, which varies by run, it may keep none of its trial answers.
    checked = rollouts("solved").query("thinking_tokens > 10 or ended == 'policy'")
    assert len(checked) and (checked["ended"].eq("policy") | checked["trial_tokens"].gt(0)).all()


def test_a_sweep_from_an_endpoint_can_be_graded_and_fitted_again(run, thinktrim):
    thinktrim("grade", run / "sweep", "--out", "graded")
    thinktrim("fit", "--sweep", "graded", "--out", "fitted", "--no-gold")
    assert json.loads(Path("fitted/_run.json").read_text())["settings"]["states"] is False


def test_a_local_regressor_works_through_an_endpoint_unless_it_reads_states(
    tiny, weightless, url, thinktrim, refusal
):
    thinktrim("sweep", "--model", tiny(), *SMALL, "--generated-dir", "swept")
    thinktrim("fit", "--sweep", "swept", *LOOSE, "--no-states", "--out", "blind")
    solve = ["solve", "--model", weightless, "--endpoint", url, "--out", "solved", "--regressor"]
    thinktrim(*solve, "blind", "--type", "dynamic")
    assert "policy" in set(rollouts("solved")["ended"])

    with_states = Path(__file__).parent / "fixtures/format_1"
    solve[2] = with_states / "model"
    with llama_server(solve[2], Path.cwd()) as solve[4]:
        for kind in ("dynamic", "threshold"):
            line = refusal(*solve, with_states / "regressor", "--type", kind, "--data", "demo")
            assert "reads hidden states" in line and "--no-states" in line
    resume = ["sweep", "--model", tiny(), *SMALL, "--generated-dir", "swept", "--endpoint", url]
    assert "not of a server's tiny" in refusal(*resume)


def test_an_outage_ends_in_one_line_and_loses_no_finished_work(
    weightless, url, thinktrim, capsys, quick_retries
):
    relay = Relay(url, lambda n: "drop" if n > 80 else None)
    with serving(relay) as faulty:
        evaluate = ["evaluate", "--model", weightless, "--endpoint", faulty, "--out", "scored"]
        evaluate += ["--data", "demo", "--limit", "30", "--split", "all", "--budget", "20"]
        with pytest.raises(SystemExit):
            thinktrim(*evaluate)
        shown = capsys.readouterr().err
        assert "is not answering" in shown.splitlines()[-1] and "Traceback" not in shown
        kept = {path: path.read_bytes() for path in Path("scored").glob("part-*")}
        assert 0 < len(pd.read_parquet("scored")) < 30

        relay.fault = lambda _: None
        thinktrim(*evaluate)
    assert len(pd.read_parquet("scored")) == len(rollouts("scored")) == 30
    assert all(path.read_bytes() == content for path, content in kept.items())


@pytest.mark.parametrize(
    ("command", "flags", "reason"),
    [
        ("sweep", ["--replicas", "2"], "--replicas is for a local engine"),
        ("sweep", ["--ray-address", "auto"], "--ray-address is for a local engine"),
        ("evaluate", ["--engine", "transformers"], "--engine is for a local engine"),
        ("evaluate", ["--adapter", Path(__file__).parent / "fixtures/format_1/dpo"], "adapter"),
        ("run", ["--dpo"], "--dpo trains weights"),
        ("dpo", [], "DPO trains weights"),
    ],
)
def test_flags_that_cannot_apply_are_refused(refusal, url, command, flags, reason):
    model = Path(__file__).parent / "fixtures/format_1/model"
    line = refusal(command, "--model", model, "--data", "demo", "--endpoint", url, *flags)
    assert reason in line and "--endpoint" in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["Lab/Tiny-1B", "/models/tiny-1b", "/hub/models--Lab--Tiny-1B/snapshots/0a1b"]
)
def test_without_weights_a_model_is_known_by_its_name(name):
    Identity(name, "print", "r1", 64).require(Identity("lab/Tiny-1B", None, "r1", 64), "It")
