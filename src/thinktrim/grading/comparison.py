"""Decide whether an answer equals a gold, and turn to algebra only where the text cannot say."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from thinktrim.grading.answers import allowed_answers
from thinktrim.grading.notation import WORD, normalise
from thinktrim.grading.numbers import read_number, rounds_to
from thinktrim.grading.prose import predicate, quantity, spelling, yes_or_no
from thinktrim.grading.structure import LIST, UNION, Group, assignment, depths, group, split

DEEPEST_NESTING = 20  # brackets

_RELATION = re.compile(r"[=<>]|\\(?:le|ge|neq?|in|equiv)(?![a-z])")
# An inequality can equal an interval, and a product can equal a matrix.
_MAY_CHANGE_SHAPE = re.compile(r"[<>]|\\[lg]e(?![a-z])|\\mathbb|\\setminus|matrix\} ?.*\\begin")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}")
_LABEL = re.compile(r"\(?(?:[a-zA-Z]|[A-Z]+|(?:\\text\{\w+\})+)\)?")


@dataclass(frozen=True)
class Comparison:
    algebra: Callable[[str, str], bool]  # compares two single expressions or relations

    def accepts(self, answer: str, gold: str) -> bool:
        answer = normalise(answer)
        golds = filter(None, map(normalise, allowed_answers(gold)))
        return any(self._same_statement(answer, allowed) for allowed in golds)

    def _same_statement(self, answer: str, gold: str) -> bool:
        if answer == gold:
            return True
        if max(*depths(answer), *depths(gold)) > DEEPEST_NESTING:
            return False
        if (verdict := yes_or_no(gold)) is not None and WORD.fullmatch(gold):
            return yes_or_no(answer) is verdict
        return self._same(predicate(answer), predicate(gold))

    def _same(self, answer: str, gold: str) -> bool:
        if answer == gold or not answer or not gold:
            return answer == gold != ""
        answer, gold = _values_to_compare(answer, gold)
        given, wanted = group(answer), group(gold)
        if not given and not wanted:
            return self._same_quantity(answer, gold)
        if given and given.kind == LIST and not wanted:  # a hedge, or one value in two forms
            return all(self._same(member, gold) for member in given.members)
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
        (answer, units), (gold, gold_units) = quantity(answer), quantity(gold)
        if not (units <= gold_units or gold_units <= units):
            return False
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
        if _CLOCK.fullmatch(answer) and _CLOCK.fullmatch(gold):  # as ratios, 4:30 equals 2:15
            return answer.lstrip("0") == gold.lstrip("0")
        if WORD.search(answer + gold) or (_LABEL.fullmatch(answer) and _LABEL.fullmatch(gold)):
            return spelling(answer) == spelling(gold)
        if re.fullmatch(r"[\d. ]+", answer) and given is None:  # "2 3" is neither 6 nor 5
            return False
        return self.algebra(answer, gold)


def _values_to_compare(answer: str, gold: str) -> tuple[str, str]:
    """Drop "x =" and shown working, unless an equation is itself the answer."""
    (name, value), (gold_name, gold_value) = assignment(answer), assignment(gold)
    if name and gold_name:
        same_name = name.removesuffix("(x)") == gold_name.removesuffix("(x)")
        return (value, gold_value) if same_name else (answer, gold)
    if not _RELATION.search(answer):
        return _before_approximation(answer), _before_approximation(gold_value)
    if _RELATION.search(gold):
        return answer, gold
    working, *results = split(value, "=")
    # "3 + 4 = 7" and "a + b = 7" state a result; "2x = 7" does not.
    unknowns = re.search("[a-zA-Z]", re.sub(r"\\text\{\w+\}|\\[a-zA-Z]+", "", working))
    if results and not group(value) and not (unknowns and re.search(r"\d", working)):
        value = results[-1]
    return _before_approximation(value), gold


def _before_approximation(text: str) -> str:
    return text if group(text) else split(text, r"\\approx")[0]


def _labelled(members: Group) -> bool:
    """Whether a list gives values to different names; x_1 and x_2 are roots of one."""
    names = {assignment(member)[0].split("_")[0] for member in members.members}
    return members.kind == LIST and len(names) > 1 and "" not in names
