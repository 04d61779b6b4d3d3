"""Read normalised answers that pick from a few replies: yes or no, or a lettered option."""

import re

from thinktrim.grading.notation import WORD
from thinktrim.grading.words import QUALIFIERS, YES_NO

_OPTION = re.compile(r"(?:\(([A-J])\)[.:]?|([A-J])[.):])(?![,;+*/=^]|\\text\{(?:and|or)\})(.+)")
_ANOTHER_OPTION = re.compile(r"(?<![a-zA-Z])\([A-J]\)|(?:^|,|\\text\{(?:and|or)\})[A-J](?:[.):]|$)")
_SOLUTIONS = r"(?:such\b.*|(?:\w+ ){0,3}solutions?\b.*)"
_NONE_EXISTS = re.compile(
    rf"(?:no )?(?:(?:there (?:is|are|exists?) )?no {_SOLUTIONS}|there do(?:es)? not exist\b.*"
    r"|(?:such .*|it )?do(?:es)? not exist|it is (?:impossible|not possible)\b.*|impossible)"
)
_ONE_EXISTS = re.compile(r"(?:yes )?(?:such .* exists?|it is (?:always )?possible\b.*)")
_RESERVATIONS = QUALIFIERS | {"but", "apart", "other", "besides", "only", "or"}


def option(text: str) -> tuple[str, str]:
    """Split "(C) 12" into its letter and its value. Either is empty where it is not given."""
    if letter := re.fullmatch(r"\(?([A-J])\)?", text):
        return letter[1], ""
    if (match := _OPTION.fullmatch(text)) and not _ANOTHER_OPTION.search(match[3]):
        return match[1] or match[2], match[3]
    return "", text


def same_verdict(answer: str, gold: str) -> bool:
    """Whether both say yes, or both no, and the gold says nothing that the answer may lack."""
    if WORD.fullmatch(gold):
        return _verdict(answer) is _verdict(gold) is not None
    if _states_values(gold):
        return False
    if WORD.fullmatch(answer):
        return _verdict(answer) is _verdict(gold) is not None
    # "It is impossible for Ann to win" and "... for Bob to win" are about different things.
    general = _points_to_the_problem(answer) or _points_to_the_problem(gold)
    return general and _existence(answer) is _existence(gold) is not None


def is_yes_or_no(text: str) -> bool:
    return bool(WORD.fullmatch(text)) and WORD.sub(r"\1", text) in YES_NO


def _verdict(text: str) -> bool | None:
    """Read "Yes", or a sentence that opens with "Yes," and does not end on its opposite."""
    opening = re.match(rf"{WORD.pattern}(?:$|[,.;:!]|\\text\{{such\}})", text)
    if not opening or (verdict := YES_NO.get(opening[1])) is None:
        return _existence(text)
    return None if YES_NO.get(WORD.findall(text)[-1]) is (not verdict) else verdict


def _existence(text: str) -> bool | None:
    """Read "Such a function exists" or "There are no solutions", said without reserve."""
    if text == r"\emptyset":
        return False
    words = WORD.findall(text)
    reservations = [word for word in words if word in _RESERVATIONS]
    if _states_values(text) or not text.startswith(r"\text"):
        return None
    if _NONE_EXISTS.fullmatch(" ".join(words)):
        return False if set(reservations) <= {"no", "not"} else None
    return True if _ONE_EXISTS.fullmatch(" ".join(words)) and not reservations else None


def _points_to_the_problem(text: str) -> bool:
    """Whether a statement leaves it to the problem to say what was sought."""
    words = WORD.findall(text)
    return len(words) <= 5 or "such" in words[:6]


def _states_values(text: str) -> bool:
    if re.match(r"(?:no )?there do(?:es)? not exist", " ".join(WORD.findall(text))):
        return False  # its numbers describe what was sought
    return bool(re.search(r"(?<![_{(\d])\d|[=<>]|\\(?:frac|[lg]e(?![a-z]))", text))
