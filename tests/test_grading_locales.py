"""A right answer counts in any language's notation. The verdicts are model-labelled."""

import json

import pandas as pd
import pytest

from thinktrim.configs.model import ModelConfig
from thinktrim.grading import Grader
from thinktrim.grading.locales import answer_in
from thinktrim.models.model import read_model
from thinktrim.rp_opsd import guard
from thinktrim.tasks.languages import LANGUAGES

CLOSING = {
    "ben": "তাই উত্তর হল ১২৫০ টাকা।",
    "deu": "Insgesamt zahlt er also 1.250 Euro.",
    "eng": "So the answer is 1,250 dollars.",
    "fra": "Le prix total, y compris les frais d'envoi, est donc de **1 250,00 $**.",
    "jpn": "したがって、答えは1,250円です。",
    "rus": "Он купил 5 книг. Ответ: 1 250 рублей.",
    "spa": "Por lo tanto, la respuesta es $1.250.",
    "swa": "Jibu ni shilingi 1,250.",
    "tel": "కాబట్టి సమాధానం 1250.",
    "tha": "ดังนั้นคำตอบคือ 1,250 บาท",
    "zho": "他买了5本书。所以答案是1250元。",
}


@pytest.fixture(scope="module")
def right():
    with Grader() as grader:
        yield lambda code, reply, gold: grader.compare([(answer_in(code, reply), gold)])[0].correct


@pytest.mark.parametrize("code", LANGUAGES)
def test_a_closing_sentence_with_no_box_counts_in_every_language(right, code):
    reply = f"2 + 1248\n</think>\n{CLOSING[code]}"
    verdicts = [right(LANGUAGES[code].short_code, reply, gold) for gold in ("1250", "1.25", "5")]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(
    ("code", "reply", "gold", "correct"),
    [
        ("de", r"\boxed{70.000}", "70000", True),
        ("de", r"\boxed{70.000}", "70", False),
        ("de", r"\boxed{0.125}", "1/8", True),
        ("de", r"\boxed{3.14}", "3.14", True),
        ("en", r"\boxed{70.000}", "70000", False),
        ("fr", r"\boxed{2.125}", "2.125", True),
        ("fr", r"\boxed{7}. Il en avait 12.", "12", False),
        ("fr", "La réponse est -4.", "4", False),
        ("fr", "La réponse est -4.", "-4", True),
        ("fr", "La réponse est 25 %.", "0.25", True),
        ("fr", "La réponse est 5 cm.", "5 m", False),
        ("fr", "La réponse n'est pas 12.", "12", False),
        ("fr", "Il en faut au moins 12.", "12", False),
        ("fr", "La réponse est 11 ou 12.", "12", False),
        ("fr", "Est-ce 12 ?", "12", False),
        ("fr", r"La réponse est $\frac{\pi}{2}$.", "2", False),
        ("fr", "La réponse est 2x.", "2", False),
        ("fr", "La réponse est n - 1.", "1", False),
        ("fr", "<think>La réponse est 12.", "12", False),
        ("de", "Die Antwort ist nicht 12.", "12", False),
        ("de", "Das sind 2 Millionen Euro.", "2000000", True),
        ("de", "Das sind 2 Millionen Euro.", "2", False),
        ("es", "Recorre 2 millas.", "2", True),
        ("ru", "Ответ не 12.", "12", False),
        ("zh", "答案是12万元。", "120000", True),
        ("zh", "答案不是12。", "12", False),
    ],
)
def test_what_a_reply_in_a_known_language_commits_to(right, code, reply, gold, correct):
    assert right(code, reply, gold) == correct


def test_evaluate_and_grading_again_know_the_language(thinktrim, scripted, tmp_path):
    (tmp_path / "mgsm_de.tsv").write_text("Wie viel kostet es?\t1,250\n")
    flags = scripted(lambda _: f"Also.</think>{CLOSING['deu']}<|end|>")
    thinktrim("evaluate", "mgsm", "--language", "deu", *flags, "--data", ".", "--out", "scored")
    assert json.loads((tmp_path / "scored/_scores.json").read_text())["accuracy"]["value"] == 1
    thinktrim("grade", "scored", "--out", "again.parquet")
    assert pd.read_parquet("again.parquet")["correct"].all()


def test_the_guard_knows_the_language(tiny):
    prompter = read_model(ModelConfig(model=str(tiny()))).prompter
    ids = [*prompter.encode(f"Alors.</think>{CLOSING['fra']}"), prompter.end]
    assert guard.measure([ids], ["1250"], prompter, LANGUAGES["fra"])["accuracy"] == [1]
