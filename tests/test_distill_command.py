"""`thinktrim distill` and scripts/train.sh, as a user meets them."""

import errno
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import replace
from html.parser import HTMLParser
from importlib.util import find_spec
from pathlib import Path
from shutil import copytree

import pandas as pd
import pytest
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.test_engines import SMOLLM3, no_vllm
from thinktrim.configs.distill import DistillConfig
from thinktrim.data.problems import split_of
from thinktrim.data.problems.splits import fingerprint
from thinktrim.models.adapters import learnt_from
from thinktrim.rp_opsd import guard
from thinktrim.rp_opsd.rows import hold_out, read_rows, row_at, without_test_rows
from thinktrim.tasks.languages import LANGUAGES

TRAIN = Path(__file__).parents[1] / "scripts" / "train.sh"
MARKUP = "<script>alert(1)</script>"
ROWS = [
    {
        "problem": f"What is {n} plus {n * n}?",
        "problem_swa": f"{n} jumlisha {n * n} ni ngapi? {MARKUP}",
        "solution": f"Add them{', slowly' * (n % 3)}.\n#### {n + n * n}",
    }
    for n in range(15)
]
SMALL = (
    *("--steps", 4, "--save-every", 2, "--guard-every", 2, "--effective-batch-size", 4),
    *("--max-new-tokens", 12, "--lora-rank", 4, "--lora-alpha", 8, "--learning-rate", 1e-3),
    *("--float32", "--engine", "transformers", "--train-on-test"),
)


def write(path, rows):
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture(scope="module")
def flags(tiny, tmp_path_factory):
    return (
        "--model",
        tiny(),
        "--data",
        write(tmp_path_factory.mktemp("r") / "r.json", ROWS),
        *SMALL,
    )


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    from thinktrim.cli import main

    out = tmp_path_factory.mktemp("unbroken")
    main(["distill", *map(str, flags), "--out", str(out)])
    return out


def weights(run, step=4):
    tensors = load_file(run / f"checkpoint-{step}" / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def progress(run):
    """Without the times, which differ from run to run."""
    record = json.loads((run / "progress.json").read_text())
    return record | {"steps": [step | {"seconds": 0} for step in record["steps"]]}


def assert_same(run, other):
    assert progress(run) == progress(other)
    assert torch.equal(weights(run), weights(other))


def launch(*arguments, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        ["bash", TRAIN, *map(str, arguments)],
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output


# Rows


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"problem_swa": " "}, "record 3: problem_swa is missing or empty"),
        ({"solution": None}, "record 3: solution is missing or empty"),
        ({"problem": {"text": "?"}}, "record 3: problem is missing or empty"),
        ({"problem_swa_ok": False}, "record 3: problem_swa_ok is not true"),
        ({"problem_swa_ok": "FALSE"}, "record 3: problem_swa_ok is not true"),
        ({"solution": "and so on " * 600}, "record 3 has a prompt of"),
    ],
)
def test_a_bad_row_is_named_before_any_weights_load(refusal, flags, tmp_path, change, words):
    rows = write(tmp_path / "bad.json", [*ROWS[:2], ROWS[2] | change, *ROWS[3:]])
    assert words in refusal("distill", *flags, "--data", rows)
    assert not (tmp_path / "outputs").exists()


def test_mistaken_settings_are_refused(refusal, flags):
    assert "--translation-column" in refusal("distill", *flags, "--language", "fra")
    assert "no prompts in the language" in refusal("distill", *flags, "--language", "zul")
    assert "data/translated_swa.json" in refusal("distill")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".json"])
def test_files_as_people_save_them_give_the_same_rows(tmp_path, suffix):
    path, table = tmp_path / f"saved{suffix}", pd.DataFrame(ROWS).assign(problem_swa_ok=True)
    table.columns = ["Question", "Problem Translated", "SOLUTION", "problem_swa_ok"]
    if suffix == ".xlsx":
        table.to_excel(path, index=False, startrow=2)
    elif suffix == ".parquet":
        table.to_parquet(path)
    elif suffix == ".json":
        table.to_json(path, orient="records", lines=True)
    else:
        text = table.to_csv(
            index=False, sep=";" if suffix == ".csv" else "\t", lineterminator="\r\n"
        )
        path.write_bytes(f"My problems\r\n\r\n{text}\r\n".encode("utf-8-sig"))
    rows = read_rows([path], DistillConfig())
    assert [(r.english.text, r.translation, r.solution) for r in rows] == [
        tuple(row.values()) for row in ROWS
    ]
    assert [row.english.answer for row in rows] == [str(n + n * n) for n in range(15)]


def test_the_guards_problems_are_never_trained_on_and_each_epoch_deals_every_row(tmp_path):
    rows = read_rows([write(tmp_path / "twice.json", ROWS * 2)], DistillConfig())
    kept, held = hold_out(rows, 32)
    assert (len(kept), len(held)) == (24, 3)
    assert not {row.english.id for row in kept} & {row.english.id for row in held}
    assert [r.english for r in hold_out(rows[::-1], 32)[1]] == [r.english for r in held]
    first, second = ([row_at(start + n, 24, seed=1) for n in range(24)] for start in (0, 24))
    assert first != second and sorted(first) == sorted(second) == list(range(24))


def wordings(rows):
    return {fingerprint(row[column]) for row in rows for column in ("problem", "problem_swa")}


def test_test_rows_are_left_out_and_a_checkpoint_says_what_it_learnt_from(
    thinktrim, flags, unbroken, tmp_path
):
    tests = [[split_of(row[name]) == "test" for name in ("problem", "problem_swa")] for row in ROWS]
    assert [True, False] in tests and [False, True] in tests
    kept = [row for row, test in zip(ROWS, tests, strict=True) if not any(test)]
    by_default = [flag for flag in flags if flag != "--train-on-test"]
    said = thinktrim("distill", *by_default, "--steps", 1, "--out", "run").out
    assert f"{len(ROWS) - len(kept)} test rows are left out" in said
    facts = json.loads(Path("run/_run.json").read_text())["facts"]
    assert facts["rows"] + facts["guard_rows"] == len(kept)
    assert learnt_from(Path("run/checkpoint-1").rename("moved")) == wordings(kept)
    assert learnt_from(unbroken / "checkpoint-2") == wordings(ROWS)


def test_a_split_column_is_obeyed_for_every_copy_of_a_problem(tmp_path):
    marked = [row | {"split": "Test" if n < 3 else "train"} for n, row in enumerate(ROWS)]
    copy = marked[5] | {"problem": ROWS[0]["problem"].replace("?", " ?")}
    rows = read_rows([write(tmp_path / "marked.json", [*marked, copy])], DistillConfig())
    assert without_test_rows(rows) == rows[3:-1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "phi3", "pad_token_id": 0}, "no layer gate_proj to adapt"),
        (
            {
                "model_type": "qwen2_moe",
                "num_experts": 4,
                "moe_intermediate_size": 8,
                "shared_expert_intermediate_size": 8,
            },
            "no layer down_proj to adapt",
        ),
        ({"model_type": "granite", "logits_scaling": 8.0}, "scales or caps its logits"),
        ({"model_type": "gemma2"}, "scales or caps its logits"),
    ],
)
def test_a_model_that_would_be_trained_wrongly_is_refused(refusal, flags, tiny, changes, words):
    assert words in refusal("distill", *flags, "--model", tiny(**changes))
    assert not Path("outputs").exists()


def test_a_second_language_needs_only_its_column(thinktrim, flags, tmp_path):
    french = [row | {"problem_fra": f"Combien font {n} et 2 ?"} for n, row in enumerate(ROWS)]
    rows = write(tmp_path / "french.json", french)
    thinktrim("distill", *flags, "--data", rows, "--language", "fra", "--steps", 1)
    examples = progress(tmp_path / "outputs" / "rp-opsd-fra")["examples"]
    assert examples and all(example["problem"].startswith("Combien") for example in examples)


# What a run leaves


def test_checkpoints_are_plain_peft_folders_and_the_last_step_is_saved(thinktrim, flags, tmp_path):
    from peft import AutoPeftModelForCausalLM

    thinktrim("distill", *flags, "--steps", 3, "--out", "run")
    saved = sorted((tmp_path / "run").glob("checkpoint-*"))
    assert [path.name for path in saved] == ["checkpoint-2", "checkpoint-3"]
    assert {path.suffix for path in saved[1].iterdir()} == {".json", ".safetensors", ".md"}
    loaded = AutoPeftModelForCausalLM.from_pretrained(saved[1])
    trained = [p for name, p in loaded.named_parameters() if "lora_B" in name]
    assert len(trained) == 2 * 7 and all(p.abs().max() > 0 for p in trained)
    rates = [step["learning_rate"] for step in progress(tmp_path / "run")["steps"]]
    assert rates == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])


def test_report_writes_the_same_page_again(unbroken, thinktrim):
    page = Path(thinktrim("report", unbroken).out.strip())
    assert page.read_text() == (unbroken / "report.html").read_text()


def test_the_report_shades_each_token_and_keeps_text_as_text(unbroken):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page := (unbroken / "report.html").read_text())
    gates = [g for example in progress(unbroken)["examples"] for g in example["gates"]]
    titles = [float(attributes["title"]) for tag, attributes in tags if tag == "span"]
    assert len(set(gates)) > 5 and titles[-len(gates) :] == pytest.approx(gates, abs=0.006)
    names = [tag for tag, _ in tags]
    assert names.count("svg") == 5 and "script" not in names and "&lt;script&gt;" in page


# Faults


def test_a_killed_run_resumes_to_the_very_same_weights(thinktrim, flags, unbroken, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("a GPU's sums are not taken in a fixed order")
    process = launch(*flags, OUTPUT_DIR=tmp_path / "run")
    while process.poll() is None and not (tmp_path / "run" / "checkpoint-2").exists():
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL, process.stdout.read()
    process.stdout.close()
    assert not (tmp_path / "run" / "checkpoint-4").exists()
    thinktrim("distill", *flags, "--out", "run")
    assert_same(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (KeyboardInterrupt(), "Interrupted"),
        (torch.OutOfMemoryError("CUDA out of memory"), "lower --batch-size"),
        (RuntimeError("CUDA error: unspecified launch failure"), "the engine crashed"),
        (SafetensorError(f"I/O error: No space (os error {errno.ENOSPC})"), "free some space"),
    ],
)
def test_a_fault_keeps_the_checkpoints_and_the_same_command_carries_on(
    thinktrim, flags, unbroken, tmp_path, monkeypatch, capsys, fault, words
):
    from thinktrim.rp_opsd.checkpoints import save_file

    def fail_the_second_time(*arguments):
        if (tmp_path / "run" / "checkpoint-2").exists():
            raise fault
        save_file(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("thinktrim.rp_opsd.checkpoints.save_file", fail_the_second_time)
        thinktrim("distill", *flags, "--out", "run")
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"]
    thinktrim("distill", *flags, "--out", "run")
    assert_same(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "optimizer-0.safetensors", "progress.json"]
)
def test_a_truncated_checkpoint_is_made_again(thinktrim, flags, unbroken, tmp_path, name):
    run = copytree(unbroken, tmp_path / "run")
    os.truncate(run / "checkpoint-4" / name, (run / "checkpoint-4" / name).stat().st_size - 9)
    assert "checkpoint-4 is damaged" in thinktrim("distill", *flags, "--out", run).err
    assert_same(run, unbroken)


def test_other_settings_other_data_and_a_second_writer_are_refused(
    refusal, flags, unbroken, tmp_path
):
    again = ("distill", *flags, "--out", unbroken)
    assert "teacher policy, not frozen" in refusal(*again, "--teacher", "frozen")
    edited = write(tmp_path / "edited.json", [ROWS[0] | {"solution": "0"}, *ROWS[1:]])
    assert "made with data 15 rows" in refusal(*again, "--data", edited)
    with FileLock(unbroken / "_run.lock"):
        assert "Another command is writing" in refusal(*again)


@pytest.mark.parametrize(
    ("constant", "value"),
    [("GUARD_MARGIN", 0.2), ("GUARD_STANDARD_ERRORS", 2), ("PROJECTIONS", ("q_proj",))],
)
def test_an_edited_constant_is_refused(refusal, flags, unbroken, monkeypatch, constant, value):
    monkeypatch.setattr(f"thinktrim.rp_opsd.trainer.{constant}", value)
    said = refusal("distill", *flags, "--out", unbroken)
    assert f"made with {constant.lower().replace('_', ' ')}" in said


def test_an_edited_sentence_is_refused(refusal, flags, unbroken, monkeypatch):
    monkeypatch.setitem(LANGUAGES, "swa", replace(LANGUAGES["swa"], opening="Sawa."))
    assert "made with prompt sentences" in refusal("distill", *flags, "--out", unbroken)


# The guard


def scores(right=16, tokens=100, cut_off=0, in_language=0.9):
    accuracy = [None] * 32 if right is None else [float(n < right) for n in range(32)]
    shares = {"cut_off": [float(n < cut_off) for n in range(32)], "in_language": [in_language] * 32}
    return {"accuracy": accuracy, "tokens": [tokens] * 32, **shares}


@pytest.mark.parametrize(
    ("base", "now", "words"),
    [
        (scores(), scores(right=4), "accuracy fell from 50% to 12%"),
        (scores(), scores(right=12), None),
        (scores(), scores(right=32, tokens=20), None),
        (scores(), scores(in_language=0.85), None),
        (scores(None), scores(None), None),
        (scores(None), scores(None, cut_off=16), "the share cut off rose from 0% to 50%"),
        (scores(None), scores(None, tokens=20), "the length fell from 100 to 20 tokens"),
        (
            scores(None),
            scores(None, in_language=0.3),
            "the share of reasoning in the language fell from 90% to 30%",
        ),
    ],
)
def test_only_a_clear_fall_is_a_collapse(base, now, words):
    assert guard.collapse(base, now) == words


@pytest.mark.parametrize(
    ("student", "teacher", "words"),
    [
        (scores(), scores(right=30), "0% cut off; the teacher is 94% right, 90% in the language"),
        (scores(), scores(right=17), "The teacher's lead may be chance."),
        (scores(), scores(), "The teacher is no better"),
        (scores(None), scores(None), "With no answers"),
    ],
)
def test_a_teacher_that_is_not_clearly_better_is_pointed_out(student, teacher, words):
    verdict = guard.teacher_verdict(student, teacher)
    assert words in verdict and verdict.endswith("cut off.") == ("94%" in words)


def test_the_teacher_is_measured_with_the_solutions_before_any_step(thinktrim, flags, monkeypatch):
    def complete(sampler, requests):
        for request in requests:
            worked = re.search(r"boxed\{(\d+)", tokenizer.decode(request.prompt))
            reply = f"\\boxed{{{worked[1] if worked else -1}}}<|end|>"
            request.ids = tokenizer.encode(reply, add_special_tokens=False)

    def interrupt(trainer, step):
        recorded.append(trainer.progress)
        raise KeyboardInterrupt

    tokenizer, recorded = AutoTokenizer.from_pretrained(flags[1]), []
    monkeypatch.setattr("thinktrim.rp_opsd.sampler.LiveSampler.complete", complete)
    monkeypatch.setattr("thinktrim.rp_opsd.trainer.Trainer.step", interrupt)
    with pytest.raises(SystemExit):
        thinktrim("distill", *flags)
    assert (recorded[0].checks[0]["accuracy"], recorded[0].teacher["accuracy"]) == (0, 1)


def test_the_teachers_verdict_is_kept_and_reported(unbroken):
    assert "The teacher is no better" in progress(unbroken)["teacher"]["verdict"]
    assert "The teacher is no better" in (unbroken / "report.html").read_text()


def test_a_collapse_stops_the_run_and_names_the_last_good_checkpoint(
    thinktrim, refusal, flags, tmp_path, monkeypatch, capsys
):
    looks = iter([scores(), scores(right=30), scores(right=15), scores(right=0)])
    monkeypatch.setattr(guard, "measure", lambda *_: next(looks))
    command = ("distill", *flags, "--steps", 6, "--out", "run")
    with pytest.raises(SystemExit):
        thinktrim(*command)
    message = capsys.readouterr().err.splitlines()[-1]
    assert "by step 4" in message and "last good one is run/checkpoint-2;" in message
    assert {path.name[-1] for path in tmp_path.glob("run/checkpoint-*")} == {"2", "4"}
    assert "accuracy fell from 50% to 0%" in (tmp_path / "run" / "report.html").read_text()
    assert refusal(*command) == message
    assert "run/checkpoint-6" in thinktrim(*command, "--guard-every", 0).out


# Several processes


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_two_processes_under_zero2_match_one_and_resume_exactly(flags, unbroken, tmp_path):
    run, variables = tmp_path / "run", {"NUM_PROCESSES": 2, "PER_DEVICE_BATCH_SIZE": 1}
    finish(launch(*flags, OUTPUT_DIR=run, **variables))
    # ZeRO gives each process one flat half of the optimizer's state.
    halves = [load_file(run / "checkpoint-4" / f"optimizer-{n}.safetensors") for n in (0, 1)]
    assert [half["0.exp_avg"].shape for half in halves] == [(len(weights(run)) // 2,)] * 2
    for name in ("loss", "gradient_norm", "gate", "tokens"):
        two, one = ([step[name] for step in progress(each)["steps"]] for each in (run, unbroken))
        assert two == pytest.approx(one, 1e-4)
    assert progress(run)["checks"] == progress(unbroken)["checks"]
    moved = (weights(unbroken) - weights(unbroken, step=2)).norm()
    assert (weights(run) - weights(unbroken)).norm() < moved / 1000

    whole = weights(run)
    (run / "checkpoint-4").rename(tmp_path / "aside")
    finish(launch(*flags, OUTPUT_DIR=run, **variables))
    assert torch.equal(weights(run), whole)


def test_the_wrapper_refuses_a_mistake_in_one_line_before_launching(flags):
    process = launch(*flags, NUM_PROCESSES=3)
    (line,) = process.communicate()[0].splitlines()
    assert process.returncode and ("evenly among 3" in line or "needs DeepSpeed" in line)


@pytest.mark.skipif(no_vllm, reason="needs a GPU and vLLM")
@pytest.mark.parametrize("model_type", ["smollm3", "olmo2"])  # vLLM runs transformers' own OLMo
def test_training_beside_vllm(thinktrim, tiny, model_type):
    model = tiny(**SMOLLM3 | {"model_type": model_type})
    beside = ["--model", model, "--engine", "vllm", "--gpu-memory-utilization", 0.03]
    data = ["--data", write(Path("rows.json"), ROWS)]
    small = [flag for flag in SMALL if flag != "--float32"]
    thinktrim("distill", *small, *beside, *data, "--no-compile", "--out", "out")
    assert not torch.equal(weights(Path("out"), 2), weights(Path("out"), 4))
    thinktrim(
        "evaluate",
        *beside,
        *data,
        "--adapter",
        "out/checkpoint-4",
        "--compare",
        "--language",
        "swa",
        "--problem-column",
        "problem_swa",
        "--budget",
        8,
        "--out",
        "scores",
    )
    assert json.loads(Path("scores/_scores.json").read_text())["languages"].keys() == {"swa", "eng"}
