"""Compare two expressions with math-verify. Only worker processes import this."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanAtom
from sympy.parsing import sympy_parser

from thinktrim.grading.numbers import ROUNDED, read_number, rounds_to

# Units and boxes are gone by now, and math-verify would take the d of "2d" for a unit.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(malformed_operators=True, boxed="none")
)
# math-verify reads 2(3) as the mixed number 5, and the 50 of \frac{1}{2}50 as 5 times 0.
_IMPLIED_PRODUCT = re.compile(
    r"(?:(?<![_\d])\d+|\))(?=\((?:[\d/{}]|\\frac)+\)|\\(?:binom|lfloor|lceil|gcd))"
    r"|\}\{[^{}]*\}(?=\d)"
)
_PLAIN_LOG = re.compile(r"\\log(?!_)")


def equivalent(answer: str, gold: str) -> bool:
    if _equivalent(answer, gold):
        return True
    # A log with no base is to base 10, or else natural if the other side writes ln.
    natural = [_PLAIN_LOG.sub(r"\\ln", text) for text in (answer, gold)]
    return natural != [answer, gold] and r"\ln" in answer + gold and _equivalent(*natural)


def _equivalent(answer: str, gold: str) -> bool:
    given, wanted = _parse(answer), _parse(gold)
    if given is None or wanted is None:
        return False
    for text, other in ((answer, wanted), (gold, given)):
        if ROUNDED.fullmatch(text) and _rounds_to(other, text):
            return True
    if _is_relation(given) != _is_relation(wanted) and _is_value(given, wanted):
        return False  # math-verify would read "2x = 7" as 7
    if _is_relation(given) and not given.free_symbols:
        return False  # and would take any two true statements for the same one
    if _certainly_differ(given, wanted):
        return False
    return verify(wanted, given, allow_set_relation_comp=True, timeout_seconds=None)


def forbid_eval() -> None:
    """Let only a lone numeral or name reach `eval`, which is how sympy reads any string."""
    to_python = sympy_parser.stringify_expr

    def token_to_python(text: str, *args: Any) -> str:
        if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|[a-zA-Z]+", text):
            raise ValueError("text may not be evaluated")
        return to_python(text, *args)

    sympy_parser.stringify_expr = token_to_python


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    if (number := read_number(text)) is not None:
        return sympy.Rational(number)
    if re.search(r"\d_", text):  # math-verify would drop the base of a numeral
        return None
    latex = _IMPLIED_PRODUCT.sub(r"\g<0>\\cdot ", _keep_case(text))
    found = parse(f"${latex}$", [_LATEX], "no_fallback", "first_match", parsing_timeout=0)
    if not found or not isinstance(found[0], sympy.Basic | sympy.MatrixBase):
        return None
    # Decimals are exact here; math-verify would round them to six places.
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in found[0].atoms(sympy.Float)}
    return found[0].xreplace(exact)


def _keep_case(text: str) -> str:
    """math-verify ignores case, so give R a hat where r appears as well."""
    tokens = re.findall(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|.", text)
    clashes = {token for token in tokens if token.isupper() and token.lower() in tokens}
    return "".join(rf"\hat{{{token}}}" if token in clashes else token for token in tokens)


def _is_relation(expression: Any) -> bool:
    return isinstance(expression, Relational | sympy.And | BooleanAtom)


def _is_value(*expressions: Any) -> bool:
    return any(isinstance(expression, sympy.Expr) for expression in expressions)


def _rounds_to(expression: Any, text: str) -> bool:
    value = expression.evalf(len(text) + 10) if _is_value(expression) else None
    return isinstance(value, sympy.Float) and rounds_to(Fraction(str(value)), text)


def _certainly_differ(given: Any, wanted: Any) -> bool:
    """Look for a counter-example: it is quicker than simplifying, and no gap is too small."""
    symbols = sorted(given.free_symbols | wanted.free_symbols, key=str)
    here, there = (
        {symbol: sympy.Integer(sympy.prime(first + place)) for place, symbol in enumerate(symbols)}
        for first in (3, 5)
    )
    try:
        if _is_value(given) and _is_value(wanted):
            return _nonzero((given - wanted).xreplace(here))
        if isinstance(given, Relational) and isinstance(wanted, Relational):
            ratio = (given.lhs - given.rhs) / (wanted.lhs - wanted.rhs)
            return _nonzero(ratio.xreplace(here) - ratio.xreplace(there))
    except (ArithmeticError, TypeError, ValueError):  # includes "too near zero to tell"
        pass
    return False


def _nonzero(number: Any) -> bool:
    """Rounding noise changes with the precision; a real difference does not."""
    exact = number.doit()
    if exact.is_Rational:
        return exact != 0
    coarse, fine = (exact.evalf(digits, strict=True) for digits in (15, 30))
    return bool(abs(coarse - fine) < abs(fine) / 10**9)
