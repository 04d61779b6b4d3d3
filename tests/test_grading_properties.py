"""Seeded properties of the box extractor and the number forms."""

import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinktrim.grading.answers import final_answer
from thinktrim.grading.boxes import last_box
from thinktrim.grading.comparison import Comparison

pieces = st.sampled_from(["7", "x", " + ", r"\frac", r"\{", r"\}", r"\\", ",", "$", "\n"])
balanced = st.recursive(
    pieces, lambda inner: st.lists(inner | inner.map("{{{}}}".format), max_size=4).map("".join)
)
prose = st.text(st.characters(exclude_characters="\\"), max_size=30)
commands = st.sampled_from([r"\boxed", r"\fbox", "\\boxed "])


@given(prose, balanced, commands, balanced, prose)
def test_the_last_box_comes_back_whole(before, earlier, command, content, after):
    text = rf"{before}\boxed{{{earlier}}} then {command}{{{content}}}{after}"
    assert last_box(text) == (content.strip() or None)


@given(balanced, st.data())
def test_a_box_cut_off_anywhere_is_no_answer(content, data):
    kept = content[: data.draw(st.integers(0, len(content)))]
    assert last_box(r"\boxed{1} or rather \boxed{" + kept) is None


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"so $\boxed 7$.", "7"),
        (r"\(\boxed-2.5\)", "-2.5"),
        (r"\boxed 31, as shown", "31"),
        (r"\boxed{\boxed{4}}", "4"),
        (r"\boxedout{4}", None),
        (r"\boxed", None),
        ("no box", None),
    ],
)
def test_unusual_boxes(text, content):
    assert last_box(text) == content


@pytest.mark.parametrize("unit", [r"\boxed{", r"\boxed{1}, ", "{", "\\", " ", "$$", "answer is "])
def test_a_megabyte_of_repetition_is_read_quickly(unit):
    start = time.process_time()
    for text in (unit * (2**20 // len(unit)), r"\boxed{" + unit * (2**20 // len(unit))):
        final_answer(text)
    assert time.process_time() - start < 5


def no_algebra(answer, gold):
    raise AssertionError(f"{answer} against {gold} left the exact path")


exact = Comparison(no_algebra)


FRAGMENTS = r"""
    0 7 - : , . = < ( ) { } _ x a C f(x)= (a) (b) and or is for all where if integer
    \{ \} \mid \\ & \text{ \begin{cases} \end{cases} \in\mathbb{R} cm hours 万 Yes
"""
fragments = st.sampled_from(FRAGMENTS.split())
jumbles = st.lists(fragments, max_size=12).map(" ".join)


@given(jumbles, jumbles)
def test_any_jumble_gets_a_verdict(answer, gold):
    verdict = Comparison(lambda *_: False).accepts(final_answer(answer) or answer, gold)
    assert isinstance(verdict, bool)


def grouped(number, separator):
    return f"{number:,}".replace(",", separator)


@st.composite
def written(draw, value):
    sign, top, bottom = "-" * (value < 0), abs(value.numerator), value.denominator
    forms = [rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    forms.append(f"{top} / {bottom}")
    if bottom == 1:
        forms += [f"00{top}", f"{top}.00", f"{top}0e-1"]
        forms += [grouped(top, separator) for separator in (",", r",\!", "{,}", r"\,", " ")]
    else:
        forms.append(rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}")
    if 1000 % bottom == 0:
        thousandths = top * 1000 // bottom
        forms += [f"{thousandths // 1000}.{thousandths % 1000:03}"]
        forms += [rf"{thousandths} \times 10^{{-3}}"]
    dress = ["#", "$#$", r"\(#\).", r"\$#", r"# \text{ dollars}", r"\text{dola } #", "x = #"]
    return draw(st.sampled_from(dress)).replace("#", sign + draw(st.sampled_from(forms)))


values = st.builds(Fraction, st.integers(-(10**30), 10**30), st.sampled_from([1, 1, 3, 8, 200]))


@given(values, st.data())
def test_every_form_of_a_number_is_accepted_without_algebra(value, data):
    assert exact.accepts(data.draw(written(value)), data.draw(written(value)))


@given(values, st.sampled_from([1, -1, Fraction(1, 1000), Fraction(1, 10**40)]), st.data())
def test_a_near_miss_is_rejected_without_algebra(value, gap, data):
    assert not exact.accepts(data.draw(written(value + gap)), data.draw(written(value)))


@given(st.lists(st.integers(-999, 999), min_size=2, max_size=6), st.data())
def test_order_matters_in_a_tuple_and_not_in_a_list(numbers, data):
    shuffled = data.draw(st.permutations(numbers))
    answer, gold = (", ".join(map(str, each)) for each in (shuffled, numbers))
    assert exact.accepts(answer, gold)
    assert exact.accepts(f"({answer})", f"({gold})") == (shuffled == numbers)
