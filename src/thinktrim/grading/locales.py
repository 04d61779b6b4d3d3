"""Read numbers and closing sentences as other languages write them, so that none scores lower."""

import re

from thinktrim.grading.answers import final_answer
from thinktrim.grading.boxes import BOX
from thinktrim.grading.tags import OPEN, after_thinking
from thinktrim.grading.words import QUALIFIERS, SCALES, UNITS, is_unspaced

# By ISO 639-1 code.
KNOWN_PROSE = frozenset(["en", "sw"])  # `words.py` has enough of these to read a whole sentence
POINT_GROUPING = frozenset(["da", "de", "el", "es", "id", "it", "nl", "pt", "ro", "tr", "vi"])

_NUMBER = re.compile(r"\d+(?:(?:[.,]|(?:[^\S\n]|\\,)(?=\d{3}(?!\d)))\d+)*")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(?:\d\d?|\d{4,})")
_LAKHS = re.compile(r"\d\d?(?:,\d\d)+,\d{3}")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?।])\s+|(?<=[。！？])")
_NOT_A_VALUE = re.compile(r"\\[a-zA-Z]|[=<>+/^_×÷√π²³?？]|[a-zA-Z]\d|\d[a-zA-Z!]|\s[-−–]\s|\w-\d")
_MEASURE = "|".join(
    word + r"(?![^\W\d])" * (not is_unspaced(word))
    for word in sorted([*SCALES, *UNITS], key=len, reverse=True)
)
_VALUE = re.compile(rf"[-−]?{_NUMBER.pattern}(?:\s*(?:%|{_MEASURE}))*", re.IGNORECASE)


def as_one_number(answer: str) -> str:
    """Rewrites `48,50`, `1.250,50` and `1,14,200`, for a gold that cannot be a list."""
    if len(numbers := _NUMBER.findall(answer)) != 1 or re.search(r"[(\[]|\\\{", answer):
        return answer
    number = re.sub(r"\\,|\s", "", numbers[0])
    if _LAKHS.fullmatch(number):
        return answer.replace(numbers[0], number.replace(",", ""))
    several_marks = len(re.findall("[.,]", number)) > 1
    if _DECIMAL_COMMA.fullmatch(number) or (several_marks and _POINT_GROUPS.fullmatch(number)):
        return answer.replace(numbers[0], _with_decimal_point(number))
    return answer


def answer_in(language: str, response: str) -> str | None:
    """`final_answer`, of a response that was asked for in this language."""
    reply, answer = after_thinking(response), final_answer(response)
    if language not in KNOWN_PROSE and OPEN not in reply and not BOX.search(reply):
        answer = _closing_value(reply) or answer
    if answer and language in POINT_GROUPING:
        return _NUMBER.sub(_ungrouped, answer)
    return answer


def _closing_value(reply: str) -> str | None:
    """The last sentence's number, if it has only one and says nothing that could change it."""
    sentence = _SENTENCE_END.split(reply.strip().rstrip("。！"))[-1].replace("**", "")
    values = _VALUE.findall(sentence)
    if len(values) != 1 or _NOT_A_VALUE.search(sentence):
        return None
    rest = sentence.replace(values[0], " ").lower()
    words = set(re.split(r"[\s.,:;'’()]+", rest))
    changing = (w in words or (is_unspaced(w) and w in rest) for w in (*QUALIFIERS, *SCALES))
    return None if any(changing) else values[0]


def _ungrouped(number: re.Match[str]) -> str:
    return _with_decimal_point(number[0]) if _POINT_GROUPS.fullmatch(number[0]) else number[0]


def _with_decimal_point(number: str) -> str:
    return number.replace(".", "").replace(",", ".")
