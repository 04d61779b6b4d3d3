"""What RP-OPSD's prompts take from a row, and the rows that it refuses."""

import json
from pathlib import Path

import pytest

from thinktrim.configs.model import ModelConfig
from thinktrim.engines.on_transformers import TransformersEngine
from thinktrim.models.model import read_model

ROW = {"problem": "Add 1 to 1.", "problem_swa": "Jumlisha 1 na 1.", "solution": "#### 2"}
SYSTEM = "Be brief."


@pytest.fixture
def distill(tiny):
    def command(**columns):
        Path("rows.json").write_text(json.dumps([ROW | columns]))
        flags = ("--train-on-test", "--max-new-tokens", 4, "--effective-batch-size", 1)
        return "distill", "--model", tiny(), "--data", "rows.json", *flags

    return command


@pytest.fixture
def prompts(monkeypatch):
    """The three views of each run, in place of its training."""
    prompts = []

    def train(config, model, language, views, long_prompts):
        (own,) = views.values()
        prompts.extend(map(model.prompter.decode, vars(own).values()))

    monkeypatch.setattr("thinktrim.rp_opsd.trainer.train", train)
    return prompts


@pytest.mark.parametrize(
    ("solution", "shown"),
    [
        ("So 1+1=<<1+1=2>>2.\n#### 2", "So 1+1=2.\n\\boxed{2}\n"),
        ("#### Working\n1 << 1 = 4 >> 1, so \\boxed{2}", "#### Working\n1 << 1 = 4 >> 1, so"),
    ],
)
def test_the_teacher_sees_a_box_and_none_of_gsm8ks_marks(
    thinktrim, distill, prompts, solution, shown
):
    thinktrim(*distill(solution=solution))
    assert shown in prompts[1]
    thinktrim(*distill(solution=solution), "--no-tidy-solutions")
    assert solution in prompts[4]


@pytest.mark.parametrize("column", ["system", "System Prompt"])
def test_every_view_has_the_system_message(thinktrim, distill, prompts, column):
    thinktrim(*distill(**{column: SYSTEM}))
    thinktrim(*distill(**{column: SYSTEM}), "--ignore-columns", column)
    assert [f"<|system|>{SYSTEM}" in prompt for prompt in prompts] == [True] * 3 + [False] * 3


def test_a_run_does_not_resume_under_another_system_message(thinktrim, capsys, distill):
    quick = ("--steps", 1, "--lora-rank", 2)
    thinktrim(*distill(system=SYSTEM), *quick)
    with pytest.raises(SystemExit):
        thinktrim(*distill(system="Be slow."), *quick)
    assert "was made with data" in capsys.readouterr().err


@pytest.mark.parametrize(
    "columns",
    [
        {"context": "Ann has a pear."},
        {"Body": "Ann has a pear."},
        {"options": ["1", "2"]},
        {"A": "one", "B": "two"},
        {"distractor1": "3"},
    ],
)
def test_a_story_or_options_apart_are_refused(thinktrim, refusal, distill, columns):
    command = (*distill(**columns), "--check")
    assert ", ".join(map(repr, columns)) in refusal(*command)
    assert "1 rows of rows.json" in thinktrim(*command, "--ignore-columns", *columns).out


@pytest.mark.parametrize(
    "row",
    [
        {"system": SYSTEM, "problem": "Add."},
        {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Add."}]},
    ],
)
def test_a_benchmark_asks_with_the_system_message(thinktrim, tiny, monkeypatch, row):
    Path("test.jsonl").write_text(json.dumps(row | {"answer": 2}))
    prompts, submit = [], TransformersEngine.submit

    def note(engine, request):
        prompts.append(request.prompt)
        submit(engine, request)

    monkeypatch.setattr(TransformersEngine, "submit", note)
    flags = ("--data", "test.jsonl", "--budget", 2, "--samples", 1, "--engine", "transformers")
    thinktrim("evaluate", "afrimgsm", "--model", tiny(), *flags)
    (prompt,) = map(read_model(ModelConfig(model=str(tiny()))).prompter.decode, prompts)
    assert f"<|system|>{SYSTEM}<|user|>Add." in prompt
