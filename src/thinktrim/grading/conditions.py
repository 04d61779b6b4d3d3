"""Read the clauses that qualify a normalised answer, such as "for some integer k"."""

import re
from typing import NamedTuple

from thinktrim.grading.notation import WORD, any_word
from thinktrim.grading.prose import spelling
from thinktrim.grading.structure import SEPARATOR, depths, split
from thinktrim.grading.words import COPULAS, DOMAINS, FILLERS

_MARK = r"\text{where}{"  # braces keep a clause's commas and signs from splitting the answer
_CASE = any_word(["if", "when", "otherwise"])
_OPENER = rf"{any_word(['for', 'where', 'with'])}|{_CASE}"
_PADDING = any_word([*FILLERS, "for", "where", "with", "if", "when"])
_PLAIN = any_word([*FILLERS, *DOMAINS])
_VARIABLE = r"[a-zA-Z](?:_\w|_\{\w+\})?"
_MEMBERSHIP = re.compile(rf"({_VARIABLE})(\\in\\mathbb\{{[NZQRC]\}}|>0|\\ge0|\\ne0)(.*)")
_SIGNS = {"": "", "+": "positive", ">0": "positive", r"\ge0": "nonnegative", r"\ne0": "nonzero"}
_NUMBER_SETS = {"N": "natural", "Z": "integer", "Q": "rational", "R": "real", "C": "complex"}
_LEAD_IN = re.compile(
    rf"^{_PLAIN}+(?:[a-zA-Z]{any_word(['with', 'where', 'such', 'satisfying'])}{_PLAIN}*)?"
    r"(?=(?:(?!\\text).)+(?:[=<>]|\\[lgn]e(?![a-z])))"
)
_DECLARATION = re.compile(rf"(\\text\{{where\}}[^=]*?){any_word(COPULAS)}a?(?=\\text)")
_ARTICLE = re.compile(rf"(?<=\}})a(?=\\text)(?!{SEPARATOR}|{_OPENER}|\\text\{{such\}})")
_TOKEN = re.compile(r"\\(?:text|mathbb|begin|end|operatorname)\{\w+\}|\\[a-zA-Z]+|.")
_DEFINITION = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]\(([a-z](?:,[a-z])*)\)=")


class Condition(NamedTuple):
    domains: dict[str, set[str]]  # often given by the problem, so either side may leave one out
    restrictions: list[str]  # all the rest, which both sides must state

    def allows(self, other: "Condition") -> bool:
        shared = self.domains.keys() & other.domains.keys()
        return all(self.domains[name] == other.domains[name] for name in shared)


def without_declaring_verbs(text: str) -> str:
    """The "is" of "where c is a constant" does not introduce the answer."""
    return _DECLARATION.sub(r"\1,", text)


def bracket_clauses(text: str) -> str:
    """Bind each clause to the member that it follows, and drop lead-ins like "the functions"."""
    if text.startswith(r"\{") and text.endswith(r"\}") and min(depths(text[2:-2])) == 0:
        return rf"\{{{bracket_clauses(text[2:-2])}\}}"
    members: list[list[str]] = []  # a body, and then the pieces of its clause
    pieces = [_LEAD_IN.sub("", piece) for piece in split(text, SEPARATOR, keep=True)]
    text = "".join(pieces)
    for separator, member in zip(["", *pieces[1::2]], pieces[::2], strict=True):
        body, *clause = split(member, _OPENER, keep=True)
        in_clause = bool(members) and len(members[-1]) > 1
        continues = not body or (in_clause and not clause and not re.search(r"^\(|=", body))
        if members and (continues or re.match(rf"{_VARIABLE}\\in\\mathbb", body)):
            members[-1].append(separator + member)
        else:
            members.append([body, *clause])
    clauses = ["".join(clause) for _, *clause in members if clause]
    on_variables = (_letters(_ARTICLE.sub("", each)) or "otherwise" in each for each in clauses)
    if not (clauses and members[0][0] and all(on_variables)):
        return text  # "5 dollars for a ticket" is prose
    return ",".join(f"{body}{_MARK}{''.join(rest)}}}" if rest else body for body, *rest in members)


def condition(member: str) -> tuple[str, Condition]:
    """Split one member of a bracketed answer into its body and what its clause says."""
    body, *clauses = split(member, any_word(["where"]))
    if _MARK not in member or len(clauses) != 1 or len(split(member, ",")) > 1:
        return member, Condition({}, [])  # a list's clauses are read member by member
    clause = _ARTICLE.sub("", clauses[0][1:-1])
    pieces = [piece for piece in split(clause, rf"{any_word()}|,", keep=True) if piece.strip(",")]
    is_case = re.search(_CASE, clause)  # "1 if x > 0" is not the whole of "1"
    pieces = [piece for piece in pieces if not re.fullmatch(_PADDING, piece)]
    domains, others = ({}, pieces) if is_case else _domains(pieces)
    wording = [piece for piece in others if re.fullmatch(rf"{WORD.pattern}|{_VARIABLE}", piece)]
    restrictions = [piece for piece in others if piece not in wording]
    if words := [piece for piece in wording if WORD.fullmatch(piece)]:
        # With two variables, the order tells which of them is odd and which is even.
        telling = wording if is_case or len(_letters("".join(wording))) > 1 else words
        restrictions.append(rf"\text{{{spelling(''.join(telling))}}}")
    return body, Condition(domains, restrictions)


def _domains(pieces: list[str]) -> tuple[dict[str, set[str]], list[str]]:
    """Return the domain of each variable, and the pieces that name no domain."""
    domains: dict[str, set[str]] = {}
    others, described, applied = [], set[str](), False
    for piece in pieces:
        if WORD.fullmatch(piece) and (kinds := DOMAINS.get(spelling(piece))):
            described, applied = kinds if applied else kinds | described, False
            continue
        name, kinds = _membership(piece) or (piece, set())
        if re.fullmatch(_VARIABLE, name):
            domains.setdefault(name, set()).update(described, kinds)
            applied = True
        if not kinds:
            others.append(piece)
    # "c is an integer" describes its variable afterwards; "real" adds nothing to a sign.
    domains = {name: kinds or (set() if applied else described) for name, kinds in domains.items()}
    return {name: kinds - {"real"} or kinds for name, kinds in domains.items() if kinds}, others


def with_gold_letters(answer: str, gold: str) -> str:
    """Rename the answer's bound variables: a function's arguments, and declared constants."""
    renamed: dict[str, str] = {}
    given, wanted = _DEFINITION.search(answer), _DEFINITION.search(gold)
    if given and wanted and len(given[1]) == len(wanted[1]):
        renamed = dict(zip(given[1].split(","), wanted[1].split(","), strict=True))
    elif _MARK not in answer + gold:
        return answer
    letters = [letter for letter in _letters(_bodies(answer)) if letter not in renamed]
    gold_letters = [letter for letter in _letters(_bodies(gold)) if letter not in renamed.values()]
    own = [letter for letter in letters if letter not in gold_letters]
    golds_own = [letter for letter in gold_letters if letter not in letters]
    is_function = bool(renamed)
    declared = _declares(answer, own), _declares(gold, golds_own)
    if len(own) == len(golds_own) and (any(declared) if is_function else all(declared)):
        renamed |= zip(own, golds_own, strict=True)
    if any(letter not in renamed and letter in renamed.values() for letter in letters):
        return answer
    return "".join(renamed.get(token, token) for token in _TOKEN.findall(answer))


def _membership(piece: str) -> tuple[str, set[str]] | None:
    r"""Read ``x > 0`` or ``n \in \mathbb{Z}^+`` as the words that say the same."""
    if not (match := _MEMBERSHIP.fullmatch(piece)):
        return None
    name, relation, rest = match.groups()
    if relation in _SIGNS:
        return None if rest else (name, {_SIGNS[relation]})
    sign = _SIGNS.get(re.sub(r"^[_^]\{?|\}$", "", rest))
    return None if sign is None else (name, {*DOMAINS[_NUMBER_SETS[relation[-2]]], sign} - {""})


def _bodies(text: str) -> str:
    return ",".join(member.partition(_MARK)[0] for member in split(text, ","))


def _declares(text: str, letters: list[str]) -> bool:
    clauses = "".join(member.partition(_MARK)[2] for member in split(text, ","))
    return set(letters) <= set(_letters(clauses))


def _letters(text: str) -> list[str]:
    """The variables, in order of appearance."""
    return list(dict.fromkeys(token for token in _TOKEN.findall(text) if token.isalpha()))
