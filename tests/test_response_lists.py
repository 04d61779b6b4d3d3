"""Several samples in one cell are never graded as one answer of several parts."""

import json
from pathlib import Path

import pandas as pd
import pytest

SAMPLES = [r"So \boxed{1}", r"So \boxed{2}"]


def grade(response):
    Path("rows.jsonl").write_text(json.dumps({"response": response, "answer": "1, 2"}))
    return "grade", "rows.jsonl", "--out", "graded.parquet"


@pytest.mark.parametrize(
    "response",
    [
        SAMPLES,
        repr(SAMPLES),
        ["The answer is 1.", "The answer is 2."],
        [[{"role": "assistant", "content": text}] for text in SAMPLES],
    ],
)
def test_a_list_of_responses_is_refused(refusal, response):
    assert "lists several responses" in refusal(*grade(response))


@pytest.mark.parametrize("response", [[2, 1], ["1", "2"], [r"So \boxed{1, 2}"]])
def test_a_list_of_values_is_one_answer(thinktrim, response):
    thinktrim(*grade(response))
    assert pd.read_parquet("graded.parquet")["correct"].tolist() == [True]
