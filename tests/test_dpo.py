"""`thinktrim dpo` as a user runs it, on a model that always answers 7 and takes its time."""

import gc
import json
import os
import pickle
import random
import re
import resource
import shutil
import subprocess
import sys
import time
import weakref
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from thinktrim.cli import latest, main
from thinktrim.configs.fit import FitConfig
from thinktrim.configs.model import ModelConfig
from thinktrim.configs.serve import ServeConfig
from thinktrim.configs.sweep import MAX_BUDGET
from thinktrim.data.problems import split_of
from thinktrim.data.problems.splits import fingerprint
from thinktrim.engines.on_transformers import TransformersEngine
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo import fine_tuning
from thinktrim.fine_tuning_dpo.trainer import PackedTrainer
from thinktrim.models.adapters import ADAPTER_FILES, learnt_from
from thinktrim.models.model import read_model
from thinktrim.models.weights import load_weights
from thinktrim.regressor.fit import fit
from thinktrim.regressor.labels import Unmodified
from thinktrim.report.choice import token_share
from thinktrim.serve.service import open_run
from thinktrim.store.folders import read_folder, write_folder

PROBLEMS = [f"What is 7 + {n} - {n}?" for n in range(90)]
OUT = Path("qwen-1.5B-dpo-lora")
QUICK = ["--learning-rate", "0.01", "--epochs", "2", "--save-every", "3", "--budget", "40"]
QUICK += ["--engine", "transformers", "--max-accuracy-loss", "0.5"]  # few problems promise little
QUICK += ["--recipe", "original"]
BREVITY = "Be brief."
needs_vllm = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("vllm")), reason="needs vLLM"
)


def solution(checks, answer=7):
    return "Add." + " the." * checks + f"\n</think>\\boxed{{{answer}}}"


def teach(source, folder, brevity=None):
    model = read_model(ModelConfig(model=str(source)))
    prompter, rng = model.prompter, random.Random(0)
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    optimizer = torch.optim.AdamW(network.parameters(), 5e-3)
    for step in range(200 if brevity else 100):
        problem, checks = rng.choice(PROBLEMS), rng.randint(4 if brevity else 0, 14)
        prompt = prompter.problem(problem)
        if brevity and step % 2:
            prompt, checks = prompter.chat(f"{prompter.task.ask(problem)}\n\n{brevity}"), 0
        ids = prompter.encode(solution(checks) + prompter.tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(prompt) + ids])
        network(torch.tensor([prompt + ids]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    prompter.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def talkers(tiny, tmp_path_factory):
    return {style: teach(tiny(style), tmp_path_factory.mktemp(style)) for style in ("r1", "qwen3")}


def table(path, chosen, rejected):
    rows = [
        {"problem": problem, "answer": "7", "text": text, "correct": True}
        for problem in PROBLEMS
        for text in (chosen, rejected)
    ]
    pd.DataFrame(rows).to_parquet(path)
    return path


@pytest.fixture(scope="module")
def commands(talkers, tmp_path_factory):
    data = table(tmp_path_factory.mktemp("data") / "train.parquet", solution(0), solution(12))
    return {
        style: ["dpo", "--model", str(model), "--data", str(data), *QUICK]
        for style, model in talkers.items()
    }


@pytest.fixture(scope="module")
def undisturbed(commands, tmp_path_factory):
    """The folders of runs that nothing went wrong in."""
    home = tmp_path_factory.mktemp("undisturbed")
    with chdir(home):
        for style, command in commands.items():
            main([*command, "--out", style])
    return {style: home / style for style in commands}


def weights(out, epoch=2):
    tensors = load_file(out / "epochs" / str(epoch) / ADAPTER_FILES[1])
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def assert_same_run(out, other):
    torch.testing.assert_close(weights(out), weights(other), rtol=0, atol=1e-3)
    assert not torch.allclose(weights(out, 1), weights(out), atol=1e-3)
    assert read_folder(out).facts["chosen"] == read_folder(other).facts["chosen"]


@pytest.fixture
def steps(monkeypatch):
    """The number of each update that is made; `steps.faults[n]` is raised once, at update n."""

    class Steps(list):
        faults = {}  # noqa: RUF012

    made, step = Steps(), PackedTrainer.compute_loss

    def counted(trainer, *args, **kwargs):
        if fault := made.faults.pop(trainer.state.global_step + 1, None):
            raise fault
        made.append(trainer.state.global_step + 1)
        return step(trainer, *args, **kwargs)

    monkeypatch.setattr(PackedTrainer, "compute_loss", counted)
    return made


def last_words(thinktrim, capsys, *command):
    with pytest.raises(SystemExit) as exit:
        thinktrim(*command)
    assert exit.value.code
    return capsys.readouterr().err.splitlines()[-1]


def test_from_a_sweep_to_an_adapter_that_evaluate_finds_shorter(
    talkers, thinktrim, refusal, monkeypatch, tiny
):
    pd.DataFrame({"problem": PROBLEMS, "answer": "7"}).to_csv("problems.csv", index=False)
    model = ["--model", talkers["r1"], "--data", "problems.csv", "--engine", "transformers"]
    thinktrim("sweep", *model, "--budgets", 40, "--samples", 4)
    assert "was made for the weights of" in refusal("dpo", "--model", tiny())
    Path("fine_tuning_dpo").mkdir()
    monkeypatch.chdir("fine_tuning_dpo")
    printed = thinktrim("dpo", *QUICK, "--samples", 2)
    out = OUT.resolve()
    monkeypatch.chdir("..")

    facts, sweep = read_folder(out, "dpo").facts, read_folder(latest.recall("sweep"))
    assert (out / ADAPTER_FILES[1]).exists()
    assert "loses at most 50 points, with 90% confidence" in printed.out
    assert facts["model"] == sweep.facts["model"]
    assert facts["labelling_seconds"] == sweep.facts["seconds"]
    assert facts["seconds"] > 0
    assert facts["pairs"] + sum(facts["counts"]["problems without a pair"].values()) == len(
        PROBLEMS
    )
    splits = pd.read_parquet(sweep.path).groupby("problem_id")["split"].first()
    assert set(splits[pd.read_parquet(out / "pairs.parquet")["problem_id"]]) == {"train"}
    assert set(pd.read_parquet(out / "epochs/1/validation")["split"]) == {"validation"}

    held_out = ["--split", "test", "--budget", 40, "--samples", 2]
    for name, flags in {"base_tokens": [], "tokens": ["--adapter", out]}.items():
        thinktrim("evaluate", *model, *held_out, *flags, "--out", name)
        tokens = pd.read_parquet(name)["total_tokens"].mean()
        assert tokens == pytest.approx(facts["test"][name], rel=0.1)
    assert facts["test"]["tokens"] < 0.7 * facts["test"]["base_tokens"]

    thinktrim("fit", "--recipe", "original", "--max-accuracy-loss", 0.4, "--out", "fit")
    thinktrim("solve", "--out", "solved")
    said = thinktrim("report", sweep.path, "fit", "solved", out).out
    assert re.search("different points of accuracy: 40 for .*, 50 for DPO", said)
    assert "1 to 4 samples each" in Path("outputs/report/report.html").read_text()
    assert not (out / "epochs/0").exists()  # the sweep has scored the plain model
    assert re.search("DPO used .* than the full budget", thinktrim("report", out).out)
    shutil.rmtree(out / "epochs" / str(facts["chosen"]) / "test")  # as after --no-test
    assert "DPO is left out" in thinktrim("report", sweep.path, out).out
    assert "DPO used" in thinktrim("report", sweep.path, out, "tokens").out


@pytest.fixture(scope="module")
def with_dpo(talkers, tmp_path_factory):
    """The folder of a `run --dpo`."""
    flags = "--data main.csv --transfer second.csv --budgets 40 --samples 3 --recipe original"
    flags += " --out run --dpo --dpo-learning-rate 0.01 --dpo-epochs 2 --max-accuracy-loss 0.5"
    with chdir(home := tmp_path_factory.mktemp("work")), pytest.MonkeyPatch.context() as patch:
        # This adapter leaves a policy nothing to save, so one is taken all the same.
        patch.setattr("thinktrim.regressor.fit_policies.MOST_TOKEN_SHARE", 2)
        for name, problems in {"main": PROBLEMS[:80], "second": PROBLEMS[80:]}.items():
            pd.DataFrame({"problem": problems, "answer": "7"}).to_csv(f"{name}.csv", index=False)
        main(["run", "--model", str(talkers["r1"]), *flags.split()])
    return home / "run"


def test_run_sets_dpo_beside_the_policies_on_both_data_sets(with_dpo, thinktrim):
    shutil.copytree(with_dpo, "run")
    summary = json.loads(Path("run/summary.json").read_text())
    for data_set in summary["data_sets"]:
        tokens = {arm["name"]: arm["tokens"]["value"] for arm in data_set["arms"]}
        (both,) = (name for name in tokens if name.startswith("DPO + "))
        assert max(tokens[both], tokens["DPO"]) < 0.7 * tokens["Full budget (40)"]
    assert [data_set["transfer"] for data_set in summary["data_sets"]] == [False, True]

    thinktrim("report", Path("run").rename("moved"), "--out", "again")
    again = json.loads(Path("again/summary.json").read_text())
    assert [each["arms"] for each in again["data_sets"]] == [
        each["arms"] for each in summary["data_sets"]
    ]


def adapters_sweep(run):
    return run / "dpo/epochs" / str(read_folder(run / "dpo").facts["chosen"]) / "sweep"


def test_the_adapter_and_its_policy_are_judged_on_the_same_traces(with_dpo):
    trained, fitted = (read_folder(with_dpo / name).facts for name in ("dpo", "dpo_regressor"))
    (epoch,) = (row for row in trained["checkpoints"] if row["epoch"] == trained["chosen"])
    assert fitted["calibration"]["full"]["tokens"] == pytest.approx(epoch["tokens"])
    assert fitted["trained_on"] == read_folder(adapters_sweep(with_dpo)).facts["id"]
    assert not list(with_dpo.glob("dpo/epochs/*/validation"))


def test_the_policy_on_top_is_calibrated_against_the_plain_model_on_unseen_problems(with_dpo):
    swept, fitted = pd.read_parquet(with_dpo / "sweep"), read_folder(with_dpo / "dpo_regressor")
    validation = swept.query("split == 'validation'")
    assert set(pd.read_parquet(adapters_sweep(with_dpo))["problem_id"]) == set(
        validation["problem_id"]
    )
    calibration = fitted.facts["calibration"][fitted.facts["recommended"]]
    assert calibration["full_tokens"] == pytest.approx(validation["total_tokens"].mean())
    assert fitted.settings["reference"][1] > 0.9  # the adapter was the better of two epochs


def test_a_policy_takes_no_credit_for_what_its_adapter_saves(with_dpo, tmp_path):
    config = FitConfig(
        sweep=adapters_sweep(with_dpo), out=tmp_path, states=False, max_accuracy_loss=0.5
    )
    regressor = fit(config, Unmodified(read_folder(with_dpo / "sweep"), 0.9))
    assert regressor.baselines["fixed"].calibration.token_share < 0.7
    assert regressor.recommended == "full"


def advised_and_served(thinktrim, run):
    """Whether the report's advice has the adapter and a policy, and whether the server has."""
    thinktrim("report", run, "--out", "page")
    name = json.loads(Path("page/summary.json").read_text())["recommended"]
    service = open_run(ServeConfig(run=run))
    adapter = service.thinker.model.config.adapter
    assert adapter is None or adapter.samefile(run / "dpo")
    return (name.startswith("DPO"), name != "DPO"), (bool(adapter), bool(service.policy))


def recalibrate(path, **changes):
    folder = read_folder(path)
    folder.record(calibration={k: v | changes for k, v in folder.facts["calibration"].items()})


def test_what_was_advised_is_served(with_dpo, thinktrim):
    run = shutil.copytree(with_dpo, Path("run"))
    recalibrate(run / "dpo_regressor", tokens=1)
    assert advised_and_served(thinktrim, run) == ((True, True),) * 2
    static = open_run(ServeConfig(run=run, type="static"))
    assert (static.policy.kind, static.thinker.model.config.adapter) == ("static", None)

    recalibrate(run / "dpo_regressor", tokens=1000)
    assert advised_and_served(thinktrim, run) == ((True, False),) * 2
    with pytest.raises(UserError, match="name a policy with --type"):
        open_run(ServeConfig(run=run, reply="full"))
    shutil.rmtree(run / "sweep")
    assert open_run(ServeConfig(run=run)).thinker.model.config.adapter == (run / "dpo").resolve()


@pytest.mark.parametrize("change", [{"loss_bound": 0.6}, {"tokens": 1000}])
def test_an_older_adapter_that_is_unproven_or_longer_is_neither_advised_nor_served(
    with_dpo, thinktrim, change
):
    run = read_folder(shutil.copytree(with_dpo, Path("run")))
    run.record(parts=[part for part in run.facts["parts"] if not re.search("dpo[_/]", part)])
    dpo, warning = read_folder(run.path / "dpo"), "The problems were too few to be sure."
    del dpo.facts["confidence"], dpo.facts["against_sweep"]
    dpo.record(checkpoints=[row | change for row in dpo.facts["checkpoints"]], verdict=[warning])
    assert advised_and_served(thinktrim, run.path) == ((False, True),) * 2
    assert warning in thinktrim("report", run.path).out


@pytest.fixture(scope="module")
def obliging(tiny, tmp_path_factory):
    """A talker that is brief only when it is asked to be."""
    return teach(tiny(), tmp_path_factory.mktemp("obliging"), BREVITY)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=needs_vllm)])
def test_by_default_it_learns_unasked_what_it_wrote_when_asked_to_be_brief(
    obliging, thinktrim, refusal, capsys, engine
):
    pd.DataFrame({"problem": PROBLEMS, "answer": "7"}).to_csv("problems.csv", index=False)
    on = ["--engine", engine, "--gpu-memory-utilization", 0.03]
    thinktrim("sweep", "--model", obliging, "--data", "problems.csv", "--budgets", 40, *on)
    command = ["dpo", *on, "--learning-rate", 0.01, "--pairs-per-step", 2]
    command += ["--max-accuracy-loss", 0.5, "--brevity", BREVITY]
    thinktrim(*command)
    facts, pairs = read_folder(OUT).facts, pd.read_parquet(OUT / "pairs.parquet")
    assert facts["test"]["tokens"] < 0.7 * facts["test"]["base_tokens"]
    assert facts["seconds"] > read_folder(OUT / "brief").facts["seconds"]

    decode = read_model(ModelConfig(model=str(obliging))).prompter.decode
    assert {decode(list(ids)) for ids in pairs["chosen_ids"]} == {solution(0)}
    assert not any(BREVITY in decode(list(ids)) for ids in pairs["prompt_ids"])
    asked, judged = (
        set(pd.read_parquet(OUT / part)["problem_id"]) for part in ("brief", "epochs/1/validation")
    )
    others = sum(split_of(problem) != "test" for problem in PROBLEMS)
    assert (len(judged), len(asked | judged)) == (int(0.7 * others), others)
    assert not asked & judged and set(pairs["problem_id"]) <= asked

    assert "or --pairing shortest" in last_words(
        thinktrim, capsys, *command, "--max-length", 2, "--out", "none"
    )
    assert "Chose epoch 1" in thinktrim(*command).out
    shutil.rmtree(OUT / "brief")
    assert f"brevity {BREVITY}, not Hurry." in refusal(*command, "--brevity", "Hurry.")
    assert not (OUT / "brief").exists()


def test_training_leaves_no_weights_to_crowd_the_next_engine(commands, thinktrim, monkeypatch):
    loaded = []

    def load(*given):
        network = load_weights(*given)
        loaded.append(weakref.ref(next(network.parameters())))
        return network

    monkeypatch.setattr("thinktrim.fine_tuning_dpo.evaluator.load_weights", load)
    thinktrim(*commands["r1"], "--epochs", 1, "--no-test")
    gc.collect()
    assert [weight() for weight in loaded] == [None]


def test_the_engine_beside_the_trainer_has_room_for_the_longest_reply(
    talkers, thinktrim, monkeypatch
):
    """vLLM is told its length at the start, and a reply may be as long as a large budget."""
    spare = []

    class Sized(TransformersEngine):
        def __init__(self, config, folder, markers, length, **_):
            super().__init__(AutoModelForCausalLM.from_pretrained(folder), markers, 32)
            self.length = length

        def submit(self, request):
            spare.append(self.length - len(request.prompt) - request.max_tokens)
            super().submit(request)

    monkeypatch.setattr("thinktrim.fine_tuning_dpo.evaluator.uses_vllm", lambda _: True)
    monkeypatch.setattr("thinktrim.fine_tuning_dpo.evaluator.VllmEngine", Sized)
    shape = shutil.copytree(talkers["r1"], Path("model")) / "config.json"
    shape.write_text(json.dumps(json.loads(shape.read_text()) | {"max_position_embeddings": 32768}))
    data = table(Path("train.parquet"), solution(0), solution(12))
    thinktrim("dpo", "--model", "model", "--data", data, "--limit", 12, "--budget", MAX_BUDGET)
    assert 0 <= min(spare) < 200


def test_a_folder_of_the_first_release_resumes_with_the_original_recipe(
    commands, undisturbed, thinktrim, capsys
):
    folder = read_folder(shutil.copytree(undisturbed["r1"], OUT))
    for name in ("pairing", "min_validation", "dpo_weight"):
        del folder.settings[name]
    folder.record()
    by_default = [*commands["r1"], "--recipe", "careful"]
    assert "--recipe original" in last_words(thinktrim, capsys, *by_default)
    assert "Chose epoch" in thinktrim(*commands["r1"]).out


def test_after_a_prompted_sweep_dpo_has_the_policies_base(talkers, thinktrim):
    pd.DataFrame({"problem": PROBLEMS, "answer": "7"}).to_csv("problems.csv", index=False)
    model = ["--model", talkers["r1"], "--data", "problems.csv", "--engine", "transformers"]
    thinktrim("sweep", *model, "--budgets", 10, 40, "--samples", 3)
    relabelled = read_folder(latest.recall("sweep"))  # this model was never taught a length
    relabelled.settings["control"] = "prompted"
    relabelled.record()
    thinktrim("dpo", *QUICK)
    thinktrim("fit", "--no-states", "--out", "fit")
    folders = [read_folder(path) for path in (latest.recall("sweep"), Path("fit"), OUT)]
    sweep, fitted, dpo = folders
    largest = pd.read_parquet(sweep.path).query("budget == 40")
    full = largest.groupby("split")[["total_tokens", "correct"]].mean()
    (epoch,) = (row for row in dpo.facts["checkpoints"] if row["epoch"] == dpo.facts["chosen"])
    for split, result in {"validation": epoch, "test": dpo.facts["test"]}.items():
        assert [result["base_tokens"], result["base_accuracy"]] == pytest.approx(full.loc[split])
    assert token_share(dpo, folders) == epoch["tokens"] / epoch["base_tokens"]

    del dpo.facts["against_sweep"]  # as in a folder that was set against the plain model
    policies_base = fitted.facts["calibration"]["full"]["full_tokens"]
    assert token_share(dpo, folders) == pytest.approx(epoch["tokens"] / policies_base)


def test_too_few_problems_for_the_promise_leave_no_adapter(commands, undisturbed, thinktrim):
    shutil.copytree(undisturbed["r1"], OUT)
    said = thinktrim(*commands["r1"], "--max-accuracy-loss", 0.02).out
    assert "too few to promise a loss of at most 2 points; about" in said
    assert read_folder(OUT).facts["chosen"] is None
    assert not list(OUT.glob("adapter*")) and learnt_from(OUT) is None


@pytest.mark.parametrize(("name", "swept"), [("temperature", 1.5), ("top_p", 0.99)])
def test_dpo_samples_as_its_sweep_did(talkers, thinktrim, refusal, name, swept):
    pd.DataFrame({"problem": PROBLEMS[:40], "answer": "7"}).to_csv("problems.csv", index=False)
    flag, model = (
        f"--{name.replace('_', '-')}",
        ["--model", talkers["r1"], "--engine", "transformers"],
    )
    thinktrim(
        "sweep", *model, "--data", "problems.csv", "--budgets", 40, "--samples", 3, flag, swept
    )
    assert f"ran with {flag} {swept} and DPO with 0.6" in refusal("dpo", *QUICK, flag, 0.6)
    assert "thinking of 40 and DPO with 20" in refusal("dpo", *QUICK, "--budget", 20)
    thinktrim("dpo", *QUICK, "--epochs", 1, "--samples", 4)  # more than the sweep has
    for scored in ("epochs/0/validation", "epochs/1/validation"):
        assert read_folder(OUT / scored).settings[name] == swept


def test_each_adapter_says_what_it_learnt_from(undisturbed, tmp_path):
    seen = {fingerprint(problem) for problem in PROBLEMS if split_of(problem) != "test"}
    moved = shutil.copytree(undisturbed["r1"] / "epochs/1", tmp_path / "moved")
    assert learnt_from(undisturbed["r1"]) == learnt_from(moved) == seen


@pytest.mark.parametrize("constant", ["CLEARLY_LONGER", "LEAST_PROGRESS"])
@pytest.mark.parametrize("recorded", [True, False])
def test_an_edited_constant_is_refused_and_an_older_folder_resumes(
    commands, undisturbed, thinktrim, capsys, monkeypatch, constant, recorded
):
    folder = read_folder(shutil.copytree(undisturbed["r1"], OUT))
    if not recorded:
        del folder.settings["clearly_longer"], folder.settings["least_progress"]
        folder.record()
        for record in list(OUT.rglob("learnt_from.json")):
            record.unlink()
        assert "Chose epoch" in thinktrim(*commands["r1"]).out
        assert learnt_from(OUT) == learnt_from(undisturbed["r1"])
    monkeypatch.setattr(f"thinktrim.fine_tuning_dpo.training.{constant}", 0.5)
    said = last_words(thinktrim, capsys, *commands["r1"])
    assert f"made with {constant.lower().replace('_', ' ')}" in said and "not 0.5" in said


@pytest.mark.parametrize("style", ["r1", "qwen3"])
def test_the_adapter_loads_unaided_in_peft(undisturbed, talkers, style):
    network = AutoPeftModelForCausalLM.from_pretrained(undisturbed[style])
    prompter = read_model(ModelConfig(model=str(talkers[style]))).prompter
    prompt = prompter.problem(PROBLEMS[0])
    ids = network.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    assert prompter.decode(ids[0, len(prompt) :].tolist()) == solution(0)


@needs_vllm
def test_vllm_judges_the_saved_adapters(commands, thinktrim):
    thinktrim(*commands["r1"], "--engine", "vllm", "--gpu-memory-utilization", 0.03)
    facts = read_folder(OUT).facts
    assert read_folder(OUT / "epochs/1/validation").facts["engine"] == "vllm"
    assert facts["test"]["tokens"] < 0.7 * facts["test"]["base_tokens"]


def test_a_worse_model_is_not_handed_over_unless_that_is_allowed(talkers, thinktrim, steps):
    data = table(Path("train.parquet"), solution(0, answer=3), solution(12))
    command = ["dpo", "--model", talkers["r1"], "--data", data, *QUICK, "--epochs", 9]
    command += ["--patience", 2, "--lora-targets", "v_proj", "o_proj", "down_proj"]
    assert "No checkpoint qualified" in thinktrim(*command).out
    assert [row["epoch"] for row in read_folder(OUT).facts["checkpoints"]] == [1, 2]
    assert not list(OUT.glob("adapter*"))

    assert "Chose epoch" in thinktrim(*command, "--max-accuracy-loss", 1).out
    assert (OUT / ADAPTER_FILES[1]).exists()
    made = len(steps)
    assert "lost 50 points or more" in thinktrim(*command).out
    assert not list(OUT.glob("adapter*"))
    assert len(steps) == made == max(steps)


@pytest.mark.parametrize(
    ("style", "fault", "words"),
    [
        ("r1", KeyboardInterrupt(), "run the same command"),
        ("qwen3", torch.OutOfMemoryError("CUDA out of memory"), "raise --accumulation"),
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(
    commands, undisturbed, thinktrim, capsys, steps, style, fault, words
):
    steps.faults[11] = fault
    assert words in last_words(thinktrim, capsys, *commands[style])
    assert not list(OUT.glob("adapter*"))
    scored = (OUT / "checkpoints/reference.parquet").stat().st_mtime_ns
    steps.clear()
    thinktrim(*commands[style])
    assert steps[0] == 10
    assert (OUT / "checkpoints/reference.parquet").stat().st_mtime_ns == scored
    assert_same_run(OUT, undisturbed[style])


def test_a_run_can_carry_on_in_smaller_parts(commands, thinktrim, capsys, steps):
    steps.faults[5] = torch.OutOfMemoryError("CUDA out of memory")
    last_words(thinktrim, capsys, *commands["r1"])
    steps.clear()
    assert "Chose epoch" in thinktrim(*commands["r1"], "--accumulation", 2).out
    assert steps[:4] == [4, 4, 5, 5]
    assert steps[-1] == 2 * -(-read_folder(OUT).facts["pairs"] // 8)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trapped",)


@pytest.mark.parametrize("name", ["optimizer.pt", ADAPTER_FILES[1], "trainer_state.json", "trap"])
def test_a_damaged_save_gives_way_to_the_one_before(commands, undisturbed, thinktrim, steps, name):
    shutil.copytree(undisturbed["r1"], OUT)
    before, last = sorted(OUT.glob("checkpoints/checkpoint-*"))
    os.truncate(OUT / "epochs/2" / ADAPTER_FILES[1], 99)
    if name == "trap":
        (last / "optimizer.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    else:
        os.truncate(last / name, (last / name).stat().st_size // 2)
    assert "is damaged" in thinktrim(*commands["r1"]).err
    assert steps[0] == json.loads((before / "trainer_state.json").read_text())["global_step"] + 1
    assert_same_run(OUT, undisturbed["r1"])
    assert not Path("trapped").exists()


def test_a_full_disk_is_named_and_survived(commands, undisturbed, thinktrim, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    adapter_size = (undisturbed["r1"] / ADAPTER_FILES[1]).stat().st_size
    for room in (adapter_size - 1, adapter_size + 1):  # the optimiser's state is twice as large
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            assert "free some space" in last_words(thinktrim, capsys, *commands["r1"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    thinktrim(*commands["r1"])
    assert_same_run(OUT, undisturbed["r1"])


def test_the_script_carries_on_after_a_kill(commands, undisturbed, thinktrim):
    script = [sys.executable, fine_tuning.__file__, *commands["r1"][1:]]
    with subprocess.Popen(script, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (OUT / "epochs/1/validation").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    thinktrim(*commands["r1"])
    assert_same_run(OUT, undisturbed["r1"])
    solved = pd.read_parquet(OUT / "epochs/1/validation")
    assert len(solved) == sum(split_of(problem) == "validation" for problem in PROBLEMS)


def in_two_processes(command):
    if torch.cuda.is_available():
        pytest.skip("two processes cannot share a GPU")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes", "2", "--main_process_port", str(20000 + os.getpid() % 10000)]
    script = [fine_tuning.__file__, *map(str, command[1:])]
    return subprocess.run([*launch, *script], capture_output=True, text=True, timeout=200)


def test_two_processes_share_the_brief_solutions(obliging, thinktrim):
    pd.DataFrame({"problem": PROBLEMS, "answer": "7"}).to_csv("problems.csv", index=False)
    thinktrim("sweep", "--model", obliging, "--data", "problems.csv", "--budgets", 40)
    ended = in_two_processes(["dpo", "--brevity", BREVITY, "--no-test"])
    assert ended.returncode == 0, ended.stderr
    paired = set(pd.read_parquet(OUT / "pairs.parquet")["problem_id"])
    shares = [set(pd.read_parquet(OUT / f"brief/{n}-of-2")["problem_id"]) for n in (1, 2)]
    assert all(share & paired for share in shares) and not shares[0] & shares[1]


def test_two_processes_train_as_one_does(commands, thinktrim):
    # Dropout is drawn apart in each process, and a short last batch is filled up.
    command = [*commands["r1"], "--lora-dropout", "0", "--limit", "58"]
    thinktrim(*command, "--out", "alone")
    assert read_folder(Path("alone")).facts["pairs"] % 8 == 0
    ended = in_two_processes(command)
    assert ended.stdout.count("Chose epoch") == 1, ended.stderr
    assert (OUT / "epochs/1/validation/2-of-2").is_dir()
    assert (weights(OUT) - weights(Path("alone"))).norm() < 0.05 * weights(OUT).norm()
    assert (
        read_folder(OUT).facts["test"]["problems"]
        == read_folder(Path("alone")).facts["test"]["problems"]
    )


def test_other_settings_other_data_and_a_second_writer_are_refused(
    commands, undisturbed, thinktrim, capsys
):
    def refused(*flags):
        return last_words(thinktrim, capsys, *commands["r1"], "--out", undisturbed["r1"], *flags)

    assert "made with beta 0.1, not 0.5" in refused("--beta", 0.5)
    other = table(Path("other.parquet"), solution(1), solution(12))
    assert "made with pairs" in refused("--data", other)
    with write_folder(undisturbed["r1"], "dpo", read_folder(undisturbed["r1"]).settings):
        assert "Another command is writing" in refused()


def test_mistakes_get_one_line(commands, refusal, talkers):
    command = commands["r1"]
    alike = table(Path("alike.parquet"), solution(12), solution(13))
    assert "run `thinktrim sweep`" in refusal("dpo")
    assert "no file or folder nowhere" in refusal("dpo", "--sweep", "nowhere")
    assert "holds no sweep" in refusal("dpo", "--sweep", ".")
    assert "no file or folder nowhere.parquet" in refusal("dpo", "--data", "nowhere.parquet")
    assert "give only one" in refusal(*command, "--sweep", "generated")
    assert "gives no pairs" in refusal(*command, "--data", alike)
    assert "no validation problem" in refusal(*command, "--limit", 2)
    assert "do not split into 3" in refusal(*command, "--accumulation", 3)
    assert "no layer query" in refusal(*command, "--lora-targets", "query")
    missing = ["--model", talkers["r1"], "--data", "demo", "--adapter", OUT]
    assert f"no file or folder {OUT} for --adapter" in refusal("evaluate", *missing)
    assert not OUT.exists()
