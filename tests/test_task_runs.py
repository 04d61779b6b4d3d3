"""Every task through every stage, on a tiny model that was taught to dawdle and then to answer."""

import json
import random
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import thinktrim as api
from thinktrim.configs.model import ModelConfig
from thinktrim.configs.task import TaskConfig
from thinktrim.models.model import read_model
from thinktrim.regressor.storage import FILE, load_regressor
from thinktrim.store.folders import read_folder
from thinktrim.store.rollouts import Shards
from thinktrim.tasks import named_task

GRADER = "def right(reply, row):\n    exec(reply, names := {})\n    return names['f'] == row['f']\n"
# What the model is taught to answer, a row where that is right, and a row where it is wrong.
TASKS = {
    "choice": ("B", {"choices": ["x", "y"], "answer": 1}, {"choices": ["x", "y"], "answer": 0}),
    "text": ("Ben", {"answer": ["Benjamin", "ben"]}, {"answer": ["Sam"]}),
    "json": ('{"a": 7}', {"answer": {"a": 7}}, {"answer": {"a": 8}}),
    "reply": ("f = 7", {"f": 7}, {"f": 8}),
}
FLAGS = {"engine": "transformers", "max_accuracy_loss": 0.2, "max_budget": 40, "every": 4}


def question(n):
    return f"What is 7 + {n} - {n}?"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("taught"), random.Random(0)
    prompters = {
        name: read_model(ModelConfig(model=str(tiny())), named_task(TaskConfig(task=name))).prompter
        for name in TASKS
    }
    network = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    optimizer = torch.optim.AdamW(network.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps := 150)
    for _ in range(steps):
        for name, prompter in prompters.items():
            options = "\nA. x\nB. y" * (name == "choice")
            prompt = prompter.problem(question(rng.randrange(100)) + options)
            thinking = prompter.encode("Add." + " the." * 14)[: rng.randint(2, 32)]
            reply = f"\n</think>\n\n{prompter.task.state(TASKS[name][0])}<|end|>"
            ids = thinking + prompter.encode(reply)
            labels = torch.tensor([[-100] * len(prompt) + ids])
            network(torch.tensor([prompt + ids]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    prompter.tokenizer.save_pretrained(folder)
    return folder


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module", params=TASKS)
def run(request, model, tmp_path_factory):
    """Three golds in four are what the model answers."""
    name, home = request.param, tmp_path_factory.mktemp("work")
    (home / "grader.py").write_text(GRADER)
    grader = f"{home / 'grader.py'}:right" if name == "reply" else None
    rows = [{"question": question(n)} | TASKS[name][1 + (n % 4 == 0)] for n in range(80)]
    with chdir(home):
        data = write(home / "rows.jsonl", rows)
        result = api.run(model=model, data=data, out=home / "run", grader=grader, **FLAGS)
    return name, result, ["--grader", grader] if grader else []


def rollouts(folder):
    return Shards(read_folder(Path(folder))).rollouts()


def test_a_run_saves_tokens_and_grades_by_its_task(run):
    name, result, _ = run
    (tested,) = result.summary["data_sets"]
    full, dynamic = tested["arms"][0], {a["name"]: a for a in tested["arms"]}["Dynamic policy"]
    assert tested["settings"]["task"] == name
    assert dynamic["saving"]["value"] > 0.1 and dynamic["answers_changed"]["value"] < 0.2
    assert full["accuracy"]["value"] > 0.5 and result.report.is_file()

    shards = Shards(read_folder(result.sweep))
    numbers = {problem.id: int(problem.text.split()[4]) for problem in shards.problems()}
    rows = pd.concat([shards.rollouts(), shards.stops().query("position > 0")])
    answered = rows["prediction"] == TASKS[name][0]
    assert answered.mean() > 0.9
    assert rows["correct"][answered].eq(rows["problem_id"].map(numbers)[answered] % 4 > 0).all()


def test_only_whole_replies_have_fewer_checkpoints_and_no_trials(run):
    name, result, _ = run
    positions = set(Shards(read_folder(result.sweep)).stops()["position"])
    assert (20 not in positions and 24 in positions) == (name == "reply")
    assert ("confidence" not in load_regressor(result.regressor / FILE).baselines) == (
        name == "reply"
    )
    solved = rollouts(result.out / "dynamic_regressor_results")
    assert set(solved.query("ended == 'policy'")["thinking_tokens"]) <= positions

    decisions = pd.read_parquet(result.regressor / "_decisions.parquet").query(
        "policy == 'dynamic'"
    )
    both = solved.merge(decisions, on="problem_id").dropna(subset="position")
    assert (both["thinking_tokens"] == both["position"]).mean() > 0.9


def test_solve_evaluate_and_dpo_take_up_the_task(run, thinktrim, model):
    name, result, grader = run
    thinktrim("solve", "--regressor", result.regressor, *grader, "--out", "solved")
    assert rollouts("solved")["correct"].mean() > 0.5
    data = ["--model", model, "--data", result.out.parent / "rows.jsonl", "--limit", 20]
    thinktrim("evaluate", *data, *grader, "--budget", 40, "--out", "scored")
    assert rollouts("scored")["correct"].mean() > 0.5

    cuts = ["--pairing", "shortest"]  # this model knows no words for brevity
    thinktrim("dpo", "--sweep", result.sweep, *grader, *cuts, "--no-test", "--out", "dpo")
    trained = read_folder(Path("dpo"))
    assert trained.settings["task"] == name and trained.facts["pairs"] > 10
    assert trained.facts["checkpoints"][0]["accuracy"] > 0


@pytest.mark.parametrize("run", ["reply"], indirect=True)
def test_a_grader_runs_only_when_it_is_named(run, thinktrim, refusal, model):
    _, result, _ = run
    printed = thinktrim("solve", "--regressor", result.regressor, "--out", "solved")
    assert "not graded; give --grader" in printed.err and rollouts("solved")["correct"].isna().all()
    assert "give --grader" in refusal("dpo", "--sweep", result.sweep)
    assert "name it with --grader" in refusal("grade", result.sweep, "--out", "new")
    assert "drop the flag" in refusal("solve", "--regressor", result.regressor, "--task", "json")

    Path("mended.py").write_text(GRADER.replace("==", "!="))
    again = {"model": model, "data": result.out.parent / "rows.jsonl", **FLAGS}
    with pytest.raises(api.UserError, match="was made with grader right"):
        api.run(**again, grader="mended.py:right", out=result.out)
    thinktrim("grade", result.sweep, "--grader", "mended.py:right", "--out", "new")
    api.run(**again, grader="mended.py:right", sweep="new", out="again")
    assert rollouts("new")["text"].equals(rollouts(result.sweep)["text"])
    assert rollouts("new")["correct"].mean() < 0.3 < rollouts(result.sweep)["correct"].mean()


def test_a_chat_log_with_no_answers(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    log = [
        {"conversation_id": n // 2, "messages": [*turns, {"role": "user", "content": question(n)}]}
        for n in range(80)
    ]
    data = write("log.jsonl", log)
    result = api.run(model=model, data=data, out="run", task="text", no_gold=True, **FLAGS)
    (tested,) = result.summary["data_sets"]
    assert not tested["graded"] and "of the answers changed" in result.summary["finding"]
    assert Shards(read_folder(result.sweep)).problems()[0].history[1] == ("assistant", "Hello.")
    assert capsys.readouterr().out == "" and not Path(".thinktrim.json").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_budgte": 3}, "no setting max_budgte; try max_budget"),
        ({"budgets": "many"}, "budgets is 'many'"),
        ({"reply": "long"}, "'answer' or 'full'"),
        ({"samples": 0}, "at least 1"),
        ({"sweep": "nowhere"}, "no file or folder nowhere"),
        ({"task": "poem"}, "no task 'poem'; use one of choice, json, math, reply, text"),
    ],
)
def test_a_mistake_in_python_raises_a_user_error(flags, cause):
    with pytest.raises(api.UserError, match=cause):
        api.run(model="no/model", data="demo", **flags)
