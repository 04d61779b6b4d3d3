"""When two rows are the same problem, and which split it is in."""

from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.test_problems import load_file, pairs
from thinktrim.configs.data import DataConfig
from thinktrim.data.problems import Problem, load_problems, split_of
from thinktrim.data.problems.sameness import letters_and_digits
from thinktrim.errors import UserError

SPELLINGS = [
    "What is {} - 1?",
    "What is {} - 1 ?",
    "what is {}-1",
    "WHAT IS {} − 1？",
    "What is ${} - 1$?",
    r"What is \({} - 1\).",
    "**What is {} - 1?**",
    "What  is:\n{}\u00a0– 1?\u200b",
]


@pytest.fixture
def load(tmp_path):
    return partial(load_file, tmp_path)


def key(text):
    return Problem.from_text(text).key


def test_thirty_problems_in_eight_spellings_are_thirty(load):
    rows = [{"problem": text.format(n), "answer": n - 1} for text in SPELLINGS for n in range(30)]
    assert load(rows) == [Problem.from_text(SPELLINGS[0].format(n), str(n - 1)) for n in range(30)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (r"Find $\frac35 + x^{2}$, then $n_{}^{}$.", r"Find \[\frac{3}{5}+x^2\] then n"),
        ("Add 1,000 to Ann’s ice-creams!", "Add 1000 to Ann's ice creams."),
        ("Find 2³ × 4.", "Find 2^3 * 4."),
    ],
)
def test_typesetting_makes_no_other_problem(one, other):
    assert key(one) == key(other)
    assert split_of(one) == split_of(other)


def test_a_sign_an_operator_or_a_grouping_makes_another_problem():
    texts = r"""2+3 2-3 -2+3 2*3 2**3 2/3 2^3 23 2.3 .23 2,3 2:3 2<3 2>3 2=3 23! 23% |2-3|
        (2,3) [2,3] (2+3)*4 2+3*4 x^{2}+1 x^{2+1} \frac{1}{23} \frac{12}{3}
        f(x) f'(x) f(x,y) f(xy) n n! x_2 x^2"""
    assert len({key(f"Find {text}.") for text in texts.split()}) == len(texts.split())


@given(st.lists(st.text("aB1²$ {}-,.\\", max_size=4), min_size=50))
def test_texts_with_one_key_share_what_decides_their_split(texts):
    assert len({(key(t), letters_and_digits(t)) for t in texts}) == len(set(map(key, texts)))


def test_copies_keep_an_answer_that_they_only_spell_differently(load):
    content = "problem,answer\nHalve 1.,0.5\nhalve 1,1/2\nAdd 2.,025\nAdd 2,25\nTorn?,4\ntorn ?,5\n"
    assert pairs(load(content)) == [("Halve 1.", "0.5"), ("Add 2.", "025")]


def marked(*marks):
    return [
        {"problem": f"Double {n}.", "answer": 2 * n, "Split": marks[n % len(marks)]}
        for n in range(300)
    ]


def test_a_split_column_is_obeyed(load):
    problems = load(marked("Train", "dev", "test_hard"))
    assert [problem.split for problem in problems] == ["train", "validation", "test"] * 100


@pytest.mark.parametrize(("given", "drawn"), [("test", "validation"), ("validation", "test")])
def test_a_split_that_the_column_lacks_is_drawn_from_its_training_rows(load, given, drawn):
    splits = [problem.split for problem in load(marked("train", given))]
    assert set(splits[1::2]) == {given}
    assert [split for split, _ in Counter(splits[::2]).most_common()] == ["train", drawn]


@pytest.mark.parametrize(
    ("marks", "flags"),
    [(["test"], {}), (["easy", "hard"], {}), (["train", "test"], {"ignore_columns": ("split",)})],
)
def test_a_column_that_tells_no_splits_apart_has_no_say(load, marks, flags):
    assert all(p.split == split_of(p.text) for p in load(marked(*marks), **flags))


def test_an_unknown_split_among_known_ones_is_refused(load):
    with pytest.raises(UserError, match="line 3: 'tset' is not a split"):
        load(marked("train", "test", "tset"))


def test_a_folders_files_are_told_apart_and_a_copy_in_both_is_held_out(tmp_path):
    (tmp_path / "a.csv").write_text("problem,answer,split\nDouble 1.,2,train\nDouble 2.,4,train\n")
    (tmp_path / "b.csv").write_text("problem,answer,split\ndouble 1,2,test\nDouble 3.,6,test\n")
    problems = load_problems(DataConfig(data=str(tmp_path)))
    assert [problem.split == "test" for problem in problems] == [True, False, True]


def test_math500_is_test_inside_an_instruction_and_whatever_its_mark(shared, load):
    problems = load_problems(DataConfig(data=str(shared / "data/math/math500_test.jsonl")))
    texts = [p.text for p in problems if len(letters_and_digits(p.text)) >= 30]
    wrapped = [f"Solve this, step by step.\n\n{text}\nBox the answer." for text in texts]
    assert set(map(split_of, wrapped)) == {"test"}
    rows = [{"problem": text, "answer": 1, "Split": "train"} for text in texts]
    assert {problem.split for problem in load(rows + marked("test"))} == {"test"}


def test_problems_that_two_published_sets_share_have_one_key(shared):
    aime, math = (
        {problem.key for problem in load_problems(DataConfig(data=str(shared / "data" / name)))}
        for name in ("aime", "math/math_train_sample.parquet")
    )
    assert len(aime & math) >= 90
