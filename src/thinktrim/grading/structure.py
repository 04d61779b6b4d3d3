"""Take a normalised answer apart: lists, sets, tuples, intervals, unions, matrices, equations."""

import re
from itertools import accumulate
from typing import NamedTuple

from thinktrim.grading.notation import any_word
from thinktrim.grading.words import CONJUNCTIONS

LIST, UNION = "list", "union"

_OPENING = r"\\begin\{\w+\}|\\langle|\\\{|[(\[{]"
_CLOSING = r"\\end\{\w+\}|\\rangle|\\\}|[)\]}]"
SEPARATOR = rf",?{any_word(CONJUNCTIONS)}|[,;]"
_BRACKETED = re.compile(rf"({_OPENING})(.*?)({_CLOSING})")
_NAME = re.compile(
    r"(?:(?:\\[a-zA-Z]+ ?)?[a-zA-Z]{0,3}|(?:\\text\{\w+\})+)(?:_\w|_\{\w+\})?(?:\([\w,\\]+\))?"
    r"|\\(?:lim|sum|prod|int|max|min)_.+"
)
_SET_BUILDER = re.compile(r"\\\{([a-z])(?:\\in\\mathbb\{R\})?(?:\||:|\\mid ?)(.+)\\\}")
_PART = re.compile(r"[,;.]?(?:\\text\{and\})?(?:\(([a-f])\)|(?:^|(?<=[,;}\d]))([a-f])[.)]):?")


class Group(NamedTuple):
    kind: str  # LIST, UNION, or the brackets of an ordered group, such as "[)"
    members: list[str]


def group(text: str) -> Group | None:
    """Return the members of a compound answer, or None for a single value."""
    if len(members := split(text, SEPARATOR)) > 1:
        return Group(LIST, _both_signs(members))
    if len(members := split(text, r"\\cup")) > 1:
        return Group(UNION, members)
    if (match := _BRACKETED.fullmatch(text)) and min(depths(match[2])) == 0:
        opening, inside, closing = match.groups()
        if opening in (r"\{", "{"):
            return Group(LIST, _both_signs(split(inside, SEPARATOR)))
        if re.fullmatch(r"\\begin\{[pb]?matrix\}", opening):
            rows = [row.replace("&", ",") for row in split(inside, r"\\\\") if row]
            return Group("()", [f"({row})" if "," in row else row for row in rows])
        if len(rows := split(inside, ";")) > 1 and "," in inside:
            return Group("()", [f"({row})" for row in rows])
        if r"\pm" not in inside and len(members := split(inside, "[,;]")) > 1:
            return Group("()" if opening == r"\langle" else opening + closing, members)
    return Group(LIST, members) if len(members := _both_signs([text])) > 1 else None


def unwrapped(text: str) -> str:
    """Drop what only presents an answer: spare brackets, a set-builder, the labels of parts."""
    if (match := _BRACKETED.fullmatch(text)) and min(depths(match[2])) == 0:
        opening, inside, closing = match.groups()
        if builder := _SET_BUILDER.fullmatch(text):
            return re.sub(rf"(\\[a-zA-Z]+)|{builder[1]}", lambda name: name[1] or "x", builder[2])
        if opening + closing in ("()", "[]", "{}") and len(split(inside, SEPARATOR)) == 1:
            is_spare = opening == "{" or inside.startswith(r"\begin")
            return unwrapped(inside) if is_spare else text
    before, *parts = _PART.split(text)
    labels = [bracketed or bare for bracketed, bare in zip(parts[::3], parts[1::3], strict=True)]
    if not before and len(labels) > 1 and "abcdef".startswith("".join(labels)) and all(parts[2::3]):
        return ",".join(map("{}={{{}}}".format, labels, parts[2::3]))
    return text


def assignment(text: str) -> tuple[str, str]:
    """Split "x = 5" or "(a, b) = (1, 2)" into name and value. Other text has an empty name."""
    name, *values = split(text, r"=|\\in(?![a-z])|\\approx")
    if not (name and values and all(values)) or not _NAME.fullmatch(name):
        return "", text
    if len(values) > 1 and any(len(split(value, SEPARATOR)) > 1 for value in values):
        return "", text
    return name, values[0] if r"\approx" in text else values[-1]


def split(text: str, separator: str, *, keep: bool = False) -> list[str]:
    """Split at the separators that lie outside all brackets; `keep` puts them between the parts."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"({separator})|({_OPENING})|({_CLOSING})", text):
        depth += bool(token[2]) - bool(token[3])
        if token[1] and depth == 0:
            parts += [text[start : token.start()].strip(), *([token[1]] if keep else [])]
            start = token.end()
    return [*parts, text[start:].strip()]


def depths(text: str) -> list[int]:
    """How many brackets are open at the start, and after each bracket."""
    brackets = re.findall(rf"({_OPENING})|{_CLOSING}", text)
    return list(accumulate((1 if opening else -1 for opening in brackets), initial=0))


def _both_signs(members: list[str]) -> list[str]:
    return [
        re.sub(r"\\pm ?", sign, member) if sign else member
        for member in members
        for sign in ("+-" if member.count(r"\pm") == 1 else [""])
    ]
