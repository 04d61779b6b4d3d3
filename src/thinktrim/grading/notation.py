r"""Rewrite LaTeX, plain text and Unicode into one notation.

The result is LaTeX without layout, in which each word of prose is its own ``\text{word}``.
That keeps the unit in ``5 \text{ m}`` apart from the variable in ``5m``.
"""

import re
import unicodedata
from functools import lru_cache

from thinktrim.grading.words import CONJUNCTIONS, COPULAS, QUALIFIERS, UNITS

WORD = re.compile(r"\\text\{([^\W\d_]+)\}")

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|sec(?=[ ]?[(\\x])|ln|log|exp|sqrt|gcd"
_GREEK = "alpha|beta|gamma|theta|lambda|sigma|omega|phi|pi"
_SHORT_WORDS = {*CONJUNCTIONS, *COPULAS, *QUALIFIERS, *UNITS}
_SHORT_WORDS |= {"of", "to", "so", "it", "he", "we", "on", "at", "by", "all", "sq", "ya", "wa"}
_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "⁄": "/",
    "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∞": r"\infty ",
    "∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "√": r"\sqrt ", "°": r"^\circ ",
    "π": r"\pi ", "θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda ",
    "€": " euro ", "£": " pound ", "¥": " yen ", "₹": " rupee ", "¢": " cent ",
})  # fmt: skip

type _Rules = list[tuple[re.Pattern[str], str]]


def _rules(*rules: tuple[str, str]) -> _Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_LAYOUT = _rules(
    # Backslashes that JSON swallowed or doubled.
    (r"\f(?=rac)", r"\\f"),
    (r"\t(?=ext|imes|heta|frac)", r"\\t"),
    (r"\\\\(?=[a-zA-Z]{2}|[()\[\]{}])(?!(?s:.*)\\end)", r"\\"),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\[, ]|~)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\{:\}", ":"),
    (r"\\\$", " dollar "),
    (r"(?i)\b([kt]?shs?)\.", r"\1 "),
    (r"\\!|\$|^\*\*|\*\*(?![ ]?[-\d(])|(?<= )\*\*(?! )", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])", ""),
    (r"(\\\\)|\\[()\[\],;:\s]|\\q?quad|~", r"\1 "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(?:mathbf|boldsymbol)\s*\{([^{}]*)\}", r" \1"),
    (r"\s+", " "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", " degree "),
    (r"\\?%", " percent "),
    (r"(?i)(?<![a-z])([ap])\.m\b\.?", r" \1m "),
)
_MATHS = _rules(
    (rf"(?<![a-zA-Z\\])({_FUNCTIONS}|{_GREEK})(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])inf(?:inity)?\b", r"\\infty"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (r"\*\*", "^"),
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r">=|\\geq(?:slant)?", r"\\ge "),
    (r"(\^|\\sqrt(?:\[\d+\])?) ?(-?\d+(?:\.\d+)?|-[a-z])", r"\1{\2}"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\frac ?(\d) ?(?=\{)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
)
_SPACING = _rules(
    (r"\s+", " "),
    # A space matters only between digits, and where it ends a command.
    (r"(\\[a-zA-Z]+ (?=[a-zA-Z])|\d (?=\d))| ", r"\1"),
    (r"^(?:\\approx|[=:,])|(?<!\.)[.,;]$", ""),
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*\{([^{}]*)\}")
_LETTERS = re.compile(r"\\(?:text|begin|end|operatorname)\{\w*\}|\\[a-zA-Z]+|[^\W\d_]+")
_THOUSANDS = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!,?\d)")


@lru_cache(maxsize=4096)
def normalise(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = _apply(_LAYOUT, unicodedata.normalize("NFKC", text).translate(_SYMBOLS))
    text = _TEXT.sub(lambda prose: f" {_LETTERS.sub(_mark_typeset_word, prose[1])} ", text)
    text = _LETTERS.sub(_mark_bare_word, _brace_arguments(_apply(_MATHS, text)))
    if not re.search(r"[(\[]|\\\{", text):  # (1,200) is a point
        text = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    return _apply(_SPACING, text)


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _mark_typeset_word(letters: re.Match[str]) -> str:
    word = letters[0]
    is_maths = re.fullmatch(rf"\\.*|{_FUNCTIONS}|{_GREEK}|[^mgshlL]", word)
    return word if is_maths else rf"\text{{{word.lower()}}}"


def _mark_bare_word(letters: re.Match[str]) -> str:
    """Tell a word from a product of variables, such as ``abc`` or ``xy``, by its spelling."""
    word, before = letters[0], letters.string[: letters.start()]
    if word.startswith("\\") or len(word) == 1 or before.endswith(("_", "_{", "^", "{")):
        return word
    spelt = len(word) > 2 and word[1:].islower() and re.search("[eiouEIOU]|.a", word)
    known = word.lower() in _SHORT_WORDS and (not word.isupper() or word in ("AM", "PM", "USD"))
    return rf"\text{{{word.lower()}}}" if known or (spelt and before[-1:] in " (/'") else word


def _brace_arguments(text: str) -> str:
    """Turn ``sqrt(x)`` and ``e^(x)`` into LaTeX's ``sqrt{x}`` and ``e^{x}``."""
    characters, opened = list(text), []
    for bracket in re.finditer(r"(\^ ?|\\sqrt ?)?\(|\)", text):
        if bracket[0] != ")":
            opened.append(bracket)
        elif opened and (opening := opened.pop())[1]:
            characters[opening.end() - 1], characters[bracket.start()] = "{", "}"
    return "".join(characters)
