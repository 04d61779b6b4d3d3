"""Find the statement that holds the answer of a reply with no box."""

import re
from itertools import takewhile

from thinktrim.grading.words import ALTERNATIVES, CORRECTIONS, HEDGES, words_of

_ANNOUNCEMENT = re.compile(
    r"(####(?= *[-$]*\d[\d,.]* *$)|\b(?:answer|jibu)\**(?: is\b| ni\b|:))", re.I | re.M
)
_SENTENCE_END = re.compile(
    r"\n|(?<=[a-z\d$)*][.!]) +(?=[A-Z])"
    r"|(?<=[A-Z]\.) +(?=[A-Z][a-z]*(?:[,:]| [a-z]))"  # after a choice, but not after an initial
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?(?:\\\]|$)|\\begin.+\\end", re.DOTALL)
_EMPHASIS = re.compile(r"(?<![\w*)}^])(\*{1,3}|_{1,2}|`)(?=[^\s*])([^\n*`]+?)\1(?![\w*(])")
_EMOJI = re.compile("[\u2705\u2713\u2714\u2728\ufe0f\U0001f300-\U0001faff]")
_ITEM_MARKER = re.compile(r"(?<=\n) *(?:[-*•]|\d{1,2}[.)]) +(?=\S)")
_REASON = re.compile(r",? \(?(?:because|since|kwa sababu)\b|, (?:as(?! well)|which)\b")
_COURTESY = re.compile(r"(?:I )?hope\b|(?:Please )?let me know\b|Feel free\b", re.I)
_EXPLANATION = re.compile(r"\W*(?:Explanation|Reason|Check|Verif|Note|Proof)\w*\b")
_ASIDE = re.compile(r"(?:This|That|It) (?:is because|follows|took|comes)|Because|Indeed")
_TAIL = 2_000  # characters searched


def closing_statement(reply: str) -> str:
    """Return what the last announcement introduces, or else the last sentence."""
    tail = _EMOJI.sub("", _EMPHASIS.sub(r"\2", reply.strip()[-_TAIL:])).strip()
    tail = _DISPLAY.sub(lambda display: display[0].replace("\n", " "), tail)
    *before, statement = _ANNOUNCEMENT.split(tail)
    if not (sentences := _sentences(statement)):
        return ""
    if not before:
        return sentences[-1] if sentences == [tail] else _finished(sentences[-1])
    *_, lead, announcement = before
    if HEDGES & words_of(re.split(r"[.,;!?\n]", lead)[-1]):
        return ""
    if values := list(takewhile(_is_bare_value, sentences)):
        return ", ".join(value.rstrip(".,") for value in values)
    is_heading = announcement.endswith(":") or statement.lstrip(":* ").startswith("\n")
    return _without_reason(_conclusion(sentences) if is_heading else sentences[0])


def _sentences(text: str) -> list[str]:
    sentences = _SENTENCE_END.split(_ITEM_MARKER.sub("", text).lstrip(":* \n"))
    return [each.strip() for each in sentences if each.strip("-* ") and not _COURTESY.match(each)]


def _is_bare_value(sentence: str) -> bool:
    has_words = re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2}", sentence)
    return not has_words and "=" not in sentence and bool(re.search(r"\w", sentence))


def _conclusion(sentences: list[str]) -> str:
    """A heading may have the working under it, and working ends on its result."""
    first, *rest = sentences
    working = takewhile(lambda sentence: not _EXPLANATION.match(sentence), rest)
    steps = [step for step in working if re.search(r"\d", step) and not _ASIDE.match(step)]
    opens_with_value = not re.search("=", first) and not re.match(r"[A-Z][a-z]*,? ", first)
    if not steps or opens_with_value or re.match(r"(?:Yes|No)\b", first):
        return first
    return _finished(steps[-1])


def _without_reason(sentence: str) -> str:
    claim = _REASON.split(sentence)[0]
    has_doubts = (ALTERNATIVES | CORRECTIONS) & words_of(sentence.removeprefix(claim))
    return "" if has_doubts else claim


def _finished(sentence: str) -> str:
    """Working that stops in mid-sentence was cut off; its last number is not an answer."""
    closed = sentence.rstrip("*").endswith((".", "!", "$", r"\]", r"\)"))
    return sentence if closed or not re.search(r"[a-zA-Z=\\]", sentence) else ""
