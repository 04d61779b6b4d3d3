"""From solutions to pairs of token ids."""

from dataclasses import replace
from itertools import count

import pandas as pd
import pytest

from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.model import ModelConfig
from thinktrim.data.problems import Problem, split_of
from thinktrim.data.tables import write_table
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.cleaning import Cleaner
from thinktrim.fine_tuning_dpo.pairs import Pairing
from thinktrim.fine_tuning_dpo.plan import with_validation
from thinktrim.fine_tuning_dpo.solutions import Attempt, from_table
from thinktrim.grading.boxes import FINAL_ANSWER, last_box
from thinktrim.grading.tags import CLOSE
from thinktrim.models.model import read_model
from thinktrim.tasks import Math

PROBLEM = Problem("id", "What is 3 + 4?", "7", "train", None)
CHECKS = "Three and four make seven. " + "Let me check that again. " * 6


def finished(thinking, answer=7):
    return Attempt(f"{thinking}\n{CLOSE}\n\nIt is \\boxed{{{answer}}}.", answer == 7, cut=False)


def cut(thinking, answer=7):
    return Attempt(f"{thinking}\n{CLOSE}{FINAL_ANSWER}{answer}}}", answer == 7, cut=True)


@pytest.fixture(scope="module", params=["r1", "qwen3"])
def prompter(request, tiny):
    return read_model(ModelConfig(model=str(tiny(request.param)))).prompter


@pytest.fixture
def pairing(prompter):
    return Pairing(prompter, 400)


def texts(pairing, *attempts, problem=PROBLEM):
    decode = pairing.prompter.decode
    pairs = pairing.pairs({problem: list(attempts)})
    return [(decode(pair.chosen_ids), decode(pair.rejected_ids)) for pair in pairs]


def test_the_trained_ids_hold_the_thinking_and_one_of_each_marker(pairing, prompter):
    tokenizer = prompter.tokenizer
    short, long = finished("Three and four."), finished(CHECKS)
    saved = [replace(a, text=f"<think>\n{a.text}{tokenizer.eos_token}") for a in (short, long)]
    (pair,) = pairing.pairs({PROBLEM: saved})
    assert pair.prompt_ids == prompter.problem(PROBLEM.text)
    for ids, attempt in ((pair.chosen_ids, short), (pair.rejected_ids, long)):
        assert tokenizer.decode(ids) == attempt.text + tokenizer.eos_token
        whole = pair.prompt_ids + ids
        assert whole.count(prompter.markers.open) == whole.count(*prompter.markers.close[0]) == 1
        assert whole.count(tokenizer.bos_token_id) == (prompter.style == "r1")


def test_a_pair_is_whole_or_dropped_and_counted(pairing):
    short, long, endless = finished("Seven."), finished(CHECKS), finished(CHECKS * 9)
    assert texts(pairing, short, long, endless) == [(short.text, long.text)]
    assert texts(pairing, short, endless) == []
    assert texts(pairing, short, replace(short, correct=False)) == []
    assert pairing.dropped == {"too long": 2}
    assert pairing.unpaired == {"nothing wrong or clearly longer": 2}


def test_the_longest_wrong_solution_is_rejected_before_any_right_one(pairing):
    short, wrong = finished("Seven."), finished("Three and four make eight.", 8)
    attempts = finished(CHECKS), finished("Eight.", 8), wrong, finished("It is seven."), short
    assert texts(pairing, *attempts) == [(short.text, wrong.text)]


def test_problems_without_a_pair_are_counted_by_reason(pairing):
    both = finished("Seven."), finished(CHECKS)
    for split in ("validation", "test"):
        assert not texts(pairing, *both, problem=replace(PROBLEM, split=split))
    assert not texts(pairing, finished("Eight.", 8), finished(CHECKS, 9))
    assert not texts(pairing, finished(CHECKS), finished(CHECKS + "Yes."))
    assert not texts(pairing, finished(CHECKS), cut("Three", 3))
    assert not texts(pairing, Attempt("So \\boxed{7} but", True, cut=False), finished(CHECKS, 8))
    assert pairing.unpaired == {
        "held out": 2,
        "no right solution": 1,
        "nothing wrong or clearly longer": 2,
        "none fit to choose": 1,
    }


def test_a_solution_that_ended_by_itself_is_chosen_before_a_shorter_cut(pairing):
    own, long = finished("Four and three make seven, as is well known."), finished(CHECKS)
    assert texts(pairing, cut("Three and"), own, long) == [(own.text, long.text)]


@pytest.mark.parametrize("kept", ["Three and fo", "Three and four make seven."])
def test_a_cut_is_chosen_at_the_end_of_its_sentence(pairing, kept):
    trunk = finished(CHECKS)
    assert texts(pairing, cut(kept), trunk) == [
        (cut("Three and four make seven.").text, trunk.text)
    ]


def test_lucky_cuts_and_cuts_with_no_end_of_sentence_are_not_chosen(pairing):
    settled = cut("Three and four make seven. Let me check that again.")
    lucky, wrong = cut("Three"), cut("Three and four", 4)
    assert texts(pairing, lucky, wrong, settled, finished(CHECKS))[0][0] == settled.text
    assert not texts(pairing, cut("Four and then"), finished(CHECKS))
    assert pairing.unchosen == {
        "a cut that more thinking gets wrong": 1,
        "a cut in mid-sentence": 1,
    }


def test_empty_ungraded_and_drifting_solutions_are_dropped(pairing):
    chinese, long = finished("三加四"), finished(CHECKS)
    junk = Attempt(f" {CLOSE}<|end|>", False, cut=False), replace(long, correct=None)
    assert not texts(pairing, chinese, long, *junk)
    assert pairing.dropped == {"empty": 1, "not graded": 1, "drifts into Chinese": 1}
    assert texts(pairing, chinese, long, problem=replace(PROBLEM, text="三加四是多少"))


def test_problems_that_move_to_validation_take_their_conversation_along():
    openings = [text for n in range(60) if split_of(text := f"What is {n}?") == "train"]
    problems = [Problem.from_text(text) for text in openings]
    problems += [Problem.from_text("Why?", history=[("user", text)]) for text in openings]
    moved = [p for p in with_validation(problems, 9) if p.split == "validation"]
    assert (len(moved), len({problem.first_turn for problem in moved})) == (10, 5)
    most = sum(p.split == "validation" for p in with_validation(problems, 1000))
    assert most - int(0.7 * len(problems)) in (0, 1)
    assert with_validation(problems, 0) == problems


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("a</think>\\boxed{7}<｜end▁of▁sentence｜><|im_end|></s>", "a</think>\\boxed{7}"),
        ("a</think>b</think>\\boxed{7}", "a</think>b\\boxed{7}"),
        ("a</think>So \\boxed{7}." + "\n\n**Answer:** \\boxed{7}" * 9, "a</think>So \\boxed{7}."),
        (
            "\\[\n\\boxed{\\frac{1}{2}}\n\\]\nSo \\boxed{\\frac{1}{2}}",
            "\\[\n\\boxed{\\frac{1}{2}}\n\\]",
        ),
        ("I must think for 366 tokens. Add 1.5 and 2.", "Add 1.5 and 2."),
        ("Add.\nThat fits a 100-token limit.</think>\\boxed{7}", "Add.\n</think>\\boxed{7}"),
        ("\\boxed{7}\n</think>\\boxed{7}", None),
        ("</think>x is \\boxed{1}.\nAnd y is \\boxed{2}.", None),
        (f"\\boxed{{7}}. {CHECKS}So \\boxed{{7}}.", None),
        ("If a <|b| and |c|> d then \\boxed{7}", None),
    ],
)
def test_cleaning(text, cleaned):
    clean = Cleaner(["</s>"], Math())
    assert clean(text, "What is it?") == (cleaned or text)
    assert clean.mended.total() == (cleaned is not None)


def test_a_problem_about_tokens_keeps_its_sums():
    text = "I should think for 100 tokens. Ann has 7 tokens."
    assert Cleaner([], Math())(text, "How many tokens has Ann?") == "Ann has 7 tokens."


@pytest.mark.parametrize(("name", "column"), [("math500", "best_answer"), ("aime25", "completion")])
def test_cleaning_keeps_the_thinking_and_the_answer_of_real_traces(shared, name, column):
    traces = pd.read_parquet(shared / f"data/traces/r1_distill_1.5b_{name}.parquet")[column]
    clean = Cleaner([], Math())
    for trace in traces[traces.str.contains(CLOSE)]:
        cleaned = clean(trace, "")
        assert cleaned.partition(CLOSE)[0] == trace.partition(CLOSE)[0]
        assert last_box(cleaned) == last_box(trace)
        assert clean(cleaned, "") == cleaned


def read(path, rows, **flags):
    write_table(pd.DataFrame(rows), path)
    return from_table(DpoConfig(data=str(path), **flags))[1]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_table_is_graded_where_it_gives_no_verdict(tmp_path, suffix):
    rows = {
        "Question": ["What is 3 + 4?", f"What is 3 + 4? {Math.instruction} Think for 100 tokens."]
        * 2,
        "response": ["\\boxed{7}", "\\boxed{8}", "\\boxed{14/2}", "\\boxed{VII}"],
        "answer": "7",
        "correct": [None, None, None, True],
        "ended": ["finished", "budget", None, None],
    }
    ((problem, attempts),) = read(tmp_path / f"train.{suffix}", rows).items()
    assert problem == Problem.from_text("What is 3 + 4?", "7")
    assert [attempt.correct for attempt in attempts] == [True, False, True, True]
    assert [attempt.cut for attempt in attempts] == [False, True, False, False]


def test_a_spreadsheets_total_is_not_a_problem(tmp_path):
    rows = {"problem": ["What is 3 + 4?", "Total"], "response": "\\boxed{7}", "answer": "7"}
    assert [problem.text for problem in read(tmp_path / "train.csv", rows)] == ["What is 3 + 4?"]


def test_a_problem_with_two_golds_has_none(tmp_path):
    rows = {"problem": ["What is 7 + 0?", "What is 7+0 ?"], "response": "\\boxed{8}"}
    for more in ({}, {"correct": [None, True]}):
        ((problem, attempts),) = read(tmp_path / "a.csv", rows | more | {"answer": [7, 8]}).items()
        assert (problem.answer, attempts[0].correct) == (None, None)
    ((problem, attempts),) = read(tmp_path / "a.csv", rows | {"answer": ["8", "16/2"]}).items()
    assert (problem.answer, [attempt.correct for attempt in attempts]) == ("8", [True, True])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_chats_options_and_unfinished_thinking_are_read_as_elsewhere(tmp_path, suffix):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 + 4?"}]
    texts = ["ok</think>\\boxed{B}", "Perhaps \\boxed{B}, but"]
    rows = [
        {"prompt": prompt, "choices": [6, 7], "answer": 7}
        | {"completion": [{"role": "assistant", "content": text}]}
        for text in texts
    ]
    ((problem, attempts),) = read(tmp_path / f"train.{suffix}", rows).items()
    assert (problem.system, problem.answer) == ("Be brief.", "B")
    assert problem.text.startswith("3 + 4?\nA. 6\nB. 7")
    assert attempts == [Attempt(texts[0], True, cut=False), Attempt(texts[1], False, cut=True)]


def test_a_tables_splits_are_obeyed_and_a_test_row_is_never_trained_on(tmp_path):
    train, test = (
        next(text for n in count() if split_of(text := f"What is {n}?") == split)
        for split in ("train", "test")
    )
    rows = {"problem": [train, test], "solution": "\\boxed{7}", "correct": 1}
    problems = read(tmp_path / "train.parquet", rows | {"split": ["Test", "Train"]})
    assert {(p.text, p.split, p.answer) for p in problems} == {
        (train, "test", "7"),
        (test, "train", "7"),
    }
    assert {p.split for p in read(tmp_path / "train.parquet", rows | {"split": "test"})} == {"test"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"trace": "x", "answer": "7"}, "--solution-column"),
        ({"text": "x"}, "--answer-column"),
        ({"text": "x", "correct": "maybe"}, "row 1: `correct` is 'maybe'"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "train.parquet", {"problem": ["What is 3 + 4?"]} | columns)
