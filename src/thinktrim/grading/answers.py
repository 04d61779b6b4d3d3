"""Find the answer that a response commits to, and the answers that a gold allows."""

import re

from thinktrim.grading.boxes import BOX, last_box, read_box
from thinktrim.grading.words import HEDGES

_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;{}]|\\[()\[\],; ]|\\q?quad|\\text|\b(?:and|or|maybe|na|au)\b|\b\w(?:_\w)? ?=)*+"
)
_ANNOUNCEMENT = re.compile(r"####(?= *[-$\d][\d,.]*\s*$)|\b(?:answer|jibu)\**(?: is| ni|:)", re.I)
_SENTENCE_END = re.compile(r"(?<=[a-z\d$)][.!]) +(?=[A-Z])")
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?(?:\\\]|$)|\\begin.+\\end", re.DOTALL)
_EITHER = re.compile(r"\([^()]*\baccept[^()]*\)\W*$", re.I)
_UNBOXED_TAIL = 2_000  # characters searched for an answer that has no box


def final_answer(response: str) -> str | None:
    """Return the answer given after the thinking: the last box, or else the closing statement."""
    reply = response.rpartition("</think>")[2]
    if "<think>" in reply:
        return None
    _, *boxes = BOX.split(reply)
    return (_last_boxes(boxes) if boxes else _closing_statement(reply)) or None


def allowed_answers(gold: str) -> list[str]:
    """Return the gold's readings: "3 or 4" needs both values, unless a note accepts either."""
    gold = last_box(gold) or gold
    choices, notes = _EITHER.subn("", gold)
    return [gold, *re.split(r"\bor\b", choices)] if notes else [gold]


def _last_boxes(boxes: list[str]) -> str:
    """Boxes side by side are one list, so that neither a second root nor a hedge is lost."""
    contents = [read_box(boxes.pop())[0]]
    while boxes and contents[-1]:
        content, rest = read_box(boxes.pop())
        if not (content and _BETWEEN_BOXES.fullmatch(rest)):
            break
        contents.append(content)
    return ", ".join(dict.fromkeys(reversed(contents)))


def _closing_statement(reply: str) -> str:
    tail = reply.strip()[-_UNBOXED_TAIL:]
    tail = _DISPLAY.sub(lambda display: display[0].replace("\n", " "), tail)
    *before, statement = _ANNOUNCEMENT.split(tail)
    lines = statement.lstrip(":* \n").splitlines() or [""]
    if before:
        clause = re.split(r"[.,;!?\n]", before[-1])[-1]
        hedged = HEDGES.intersection(re.findall(r"\w+", clause.lower()))
        return "" if hedged else _SENTENCE_END.split(lines[0])[0]
    last = _SENTENCE_END.split(lines[-1])[-1]
    # Working that stops in mid-sentence was cut off; its last number is not an answer.
    finished = last == tail or last.rstrip("*").endswith((".", "!", "$", r"\]", r"\)"))
    return last if finished or not re.search(r"[a-zA-Z=\\]", last) else ""
