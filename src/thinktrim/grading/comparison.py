"""Decide whether an answer equals a gold, and turn to algebra only where the text cannot say."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from thinktrim.grading.answers import allowed_answers
from thinktrim.grading.codes import same_code
from thinktrim.grading.conditions import (
    bracket_clauses,
    condition,
    with_gold_letters,
    without_declaring_verbs,
)
from thinktrim.grading.locales import as_one_number
from thinktrim.grading.measures import same_measure
from thinktrim.grading.notation import WORD, normalise
from thinktrim.grading.numbers import read_number, rounds_to
from thinktrim.grading.prose import predicate, quantity, spelling
from thinktrim.grading.replies import is_yes_or_no, option, same_verdict
from thinktrim.grading.structure import (
    LIST,
    UNION,
    Group,
    assignment,
    depths,
    group,
    split,
    unwrapped,
)

DEEPEST_NESTING = 20  # brackets

_RELATION = re.compile(r"[=<>]|\\(?:le|ge|neq?|in|equiv)(?![a-z])")
# An inequality can equal an interval, and a product can equal a matrix.
_MAY_CHANGE_SHAPE = re.compile(r"[<>]|\\[lg]e(?![a-z])|\\mathbb|\\setminus|matrix\} ?.*\\begin")
# Capitals name points and lengths, so "[ABD]/[CDE] = 3" gives a value, and "x + y = 1" is a line.
_UNKNOWN = re.compile(r"(?<![\\a-zA-Z])[A-Z]*[a-z]|\\(?:rho|theta|alpha|beta|lambda|phi)")
_LABEL = re.compile(r"\(?(?:[a-zA-Z]|[A-Z]+|(?:\\text\{\w+\})+)\)?")


@dataclass(frozen=True)
class Comparison:
    algebra: Callable[[str, str], bool]  # compares two single expressions or relations

    def accepts(self, answer: str, gold: str) -> bool:
        golds = list(filter(None, map(normalise, allowed_answers(gold))))
        if all(read_number(quantity(allowed).value) is not None for allowed in golds):
            answer = as_one_number(answer)
        return any(self._same_statement(normalise(answer), allowed) for allowed in golds)

    def _same_statement(self, answer: str, gold: str) -> bool:
        if answer == gold:
            return True
        if max(*depths(answer), *depths(gold)) > DEEPEST_NESTING:
            return False
        if same_measure(answer, gold):
            return True
        if (agrees := same_verdict(answer, gold)) or is_yes_or_no(gold):
            return agrees
        (letter, value), (gold_letter, gold_value) = option(answer), option(gold)
        if letter and gold_letter and (letter != gold_letter or not (value and gold_value)):
            return letter == gold_letter
        answer, gold = _claim(value or answer), _claim(gold_value or gold)
        return self._same(with_gold_letters(answer, gold), gold)

    def _same(self, answer: str, gold: str) -> bool:
        if answer == gold or not answer or not gold:
            return answer == gold != ""
        if (verdict := self._same_under_conditions(answer, gold)) is not None:
            return verdict
        answer, gold = map(unwrapped, _values_to_compare(unwrapped(answer), unwrapped(gold)))
        given, wanted = group(answer), group(gold)
        if not given and not wanted:
            return self._same_quantity(answer, gold)
        if given and given.kind == LIST and not wanted:  # a hedge, or one value in two forms
            return all(self._same(member, gold) for member in given.members)
        if wanted and not given and wanted.kind == LIST:
            if len(forms := split(gold, r"\\text\{or\}")) > 1 and not _RELATION.search(gold):
                return all(self._same(answer, form) for form in forms)  # one value in two forms
            if len(ascending := split(answer, "<")) > 2:  # a list put in order
                return self._same_in_order(ascending, wanted.members)
        given, wanted = given or Group(LIST, [answer]), wanted or Group(LIST, [gold])
        kinds = {given.kind, wanted.kind}
        if _labelled(given) != _labelled(wanted):  # x = 1, y = 2 is the point (1, 2)
            return kinds <= {LIST, "()"} and self._same_in_order(given.members, wanted.members)
        if len(kinds) > 1 and not _MAY_CHANGE_SHAPE.search(f"{answer} {gold}"):
            return False
        if kinds <= {LIST, UNION} and len(given.members) == len(wanted.members):
            return self._same_in_any_order(given.members, wanted.members)
        if len(kinds) > 1:
            return self._same_quantity(answer, gold)
        return self._same_in_order(given.members, wanted.members)

    def _same_under_conditions(self, answer: str, gold: str) -> bool | None:
        """Compare two members of which either has a clause, or return None if neither has."""
        (body, given), (gold_body, wanted) = condition(answer), condition(gold)
        if (body, gold_body) == (answer, gold):
            return None
        return (
            given.allows(wanted)
            and len(given.restrictions) == len(wanted.restrictions)
            and self._same(body, gold_body)
            and self._same_in_any_order(given.restrictions, wanted.restrictions)
        )

    def _same_in_order(self, given: list[str], wanted: list[str]) -> bool:
        return len(given) == len(wanted) and all(map(self._same, given, wanted))

    def _same_in_any_order(self, given: list[str], wanted: list[str]) -> bool:
        unmatched = list(given)
        for gold in wanted:
            likeliest_first = sorted(unmatched, key=gold.__ne__)
            match = next((answer for answer in likeliest_first if self._same(answer, gold)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_quantity(self, answer: str, gold: str) -> bool:
        given, wanted = quantity(answer), quantity(gold)
        if not given.is_comparable(wanted):
            return same_measure(answer, gold)
        answer, units, gold, gold_units = given.value, given.units, wanted.value, wanted.units
        if ("percent" in units) == ("percent" in gold_units):
            return self._same_value(answer, gold)
        percentage, plain = (answer, gold) if "percent" in units else (gold, answer)
        if (number := read_number(percentage)) is None:
            return False
        # 25% is 0.25, or 25 with its sign left off; 0.5% is too easily mistaken for 0.5.
        readings = [number / 100, number] if abs(number) >= 1 else [number / 100]
        return any(self._same_value(plain, str(reading)) for reading in readings)

    def _same_value(self, answer: str, gold: str) -> bool:
        if answer == gold:
            return True
        given, wanted = read_number(answer), read_number(gold)
        if given is not None and wanted is not None:
            return given == wanted or rounds_to(wanted, answer) or rounds_to(given, gold)
        if (verdict := same_code(answer, gold)) is not None:
            return verdict
        if WORD.search(answer + gold) or (_LABEL.fullmatch(answer) and _LABEL.fullmatch(gold)):
            return spelling(answer) == spelling(gold)
        if re.fullmatch(r"[\d. ]+", answer) and given is None:  # "2 3" is neither 6 nor 5
            return False
        return self.algebra(answer, gold)


def _claim(statement: str) -> str:
    return bracket_clauses(predicate(without_declaring_verbs(unwrapped(statement))))


def _values_to_compare(answer: str, gold: str) -> tuple[str, str]:
    """Drop "x =" and shown working, unless an equation is itself the answer."""
    (name, value), (gold_name, gold_value) = assignment(answer), assignment(gold)
    if name and gold_name:
        same_name = name.removesuffix("(x)") == gold_name.removesuffix("(x)")
        if not same_name and name.startswith("(") and gold_name.startswith("("):
            return _by_name(name, value), _by_name(gold_name, gold_value)
        return (value, gold_value) if same_name else (answer, gold)
    if not _RELATION.search(answer):
        working, *results = split(gold_value, "=")
        if results and not group(gold_value) and not _UNKNOWN.search(working):
            gold_value = results[-1]
        return _before_approximation(answer), _before_approximation(gold_value)
    if _RELATION.search(gold):
        return answer, gold
    working, *results = split(value, "=")
    # "3 + 4 = 7" and "a + b = 7" state a result; "2x = 7" does not.
    unknowns = re.search("[a-zA-Z]", re.sub(r"\\text\{\w+\}|\\[a-zA-Z]+", "", working))
    if results and not group(value) and not (unknowns and re.search(r"\d", working)):
        value = results[-1]
    return _before_approximation(value), gold


def _by_name(names: str, values: str) -> str:
    """Write (a, b) = (1, 2) as a = 1, b = 2, so that the names may come in any order."""
    left, right = group(names), group(values)
    if left and right and left.kind == right.kind and len(left.members) == len(right.members):
        return ",".join(map("{}={}".format, left.members, right.members))
    return f"{names}={values}"


def _before_approximation(text: str) -> str:
    return text if group(text) else split(text, r"\\approx")[0]


def _labelled(members: Group) -> bool:
    """Whether a list gives values to different names; x_1 and x_2 are roots of one."""
    names = {assignment(member)[0].split("_")[0] for member in members.members}
    return members.kind == LIST and len(names) > 1 and "" not in names
