r"""Rewrite LaTeX, plain text and Unicode into one notation.

The result is LaTeX without layout, in which each word of prose is its own ``\text{word}``.
That keeps the unit in ``5 \text{ m}`` apart from the variable in ``5m``.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from unicodedata import category, name, normalize

from thinktrim.grading.words import CONJUNCTIONS, COPULAS, QUALIFIERS, SCALES, UNITS, is_unspaced


def _characters(*categories: str) -> str:
    return "".join(each for each in map(chr, range(0x80, 0x2100)) if category(each) in categories)


_LETTER = rf"(?:[^\W\d_]|[{_characters('Mn', 'Mc')}])"  # Thai and Indic vowels are marks
WORD = re.compile(rf"\\text\{{({_LETTER}+)\}}")
OTHER_SCRIPT = re.compile("[\u0400-\u1dff\u3040-\ud7ff]")  # than Latin and Greek

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|sec(?=[ ]?[(\\x])|ln|log|exp|sqrt|gcd"
_GREEK = "alpha|beta|gamma|theta|lambda|sigma|omega|phi|pi"
_SHORT_WORDS = {*CONJUNCTIONS, *COPULAS, *QUALIFIERS, *UNITS}
_SHORT_WORDS |= {
    "of",
    "to",
    "so",
    "it",
    "he",
    "we",
    "on",
    "at",
    "by",
    "all",
    "any",
    "an",
    "sq",
    "ya",
    "wa",
}
_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "⁄": "/",
    "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∞": r"\infty ",
    "∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "√": r"\sqrt ", "°": r"^\circ ",
    "π": r"\pi ", "θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda ",
    **{sign: f" {name(sign).removesuffix(' SIGN').split()[-1].lower()} "
       for sign in _characters("Sc")},
})  # fmt: skip

type _Rules = list[tuple[re.Pattern[str], str]]


def _rules(*rules: tuple[str, str]) -> _Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_TYPESET = r"\\(?:text(?:bf|it|rm|normal|tt)?|mathrm|mbox)\s*"
_ORDINAL = rf"(?:{_TYPESET}\{{(?:st|nd|rd|th)\}}|(?:st|nd|rd|th)\b)"
_UNIT_LETTERS = {"N": "newton", "J": "joule", "W": "watt", "V": "volt"}
_LAYOUT = _rules(
    # Backslashes that JSON swallowed or doubled.
    (r"\f(?=rac)", r"\\f"),
    (r"\t(?=ext|imes|heta|frac)", r"\\t"),
    (r"(?<!\\)\\\\(?=[a-zA-Z]{2}|[()\[\]{}])(?!(?s:.*)\\end)", r"\\"),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\[, ]|~)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\{:\}", ":"),
    (r"\\\$", " dollar "),
    (r"\\([_#])", r"\1"),
    (r"\\\\\[\d+\w\w\]", r"\\\\"),
    (r"\\forall", r"\\text{ for all }"),
    (r"the (?:constant )?zero function", "f(x)=0"),
    (r"\\mathbb ([A-Z])", r"\\mathbb{\1}"),
    (r"(?i)\bnon-(?=negative|zero)", "non"),
    (rf"(?<=\d)(?:\^\{{{_ORDINAL}\}}|\^?{_ORDINAL})", " "),
    (r"(?i)\b([kt]?shs?)\.", r"\1 "),
    (r"\\!|\$|^\*\*|\*\*(?![ ]?[-\d(])|(?<= )\*\*(?! )", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])", ""),
    (r"(\\\\)|\\[()\[\],;:\s]|\\q?quad|~", r"\1 "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(?:mathbf|boldsymbol)\s*\{([^{}]*)\}", r" \1"),
    (r"\s+", " "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", " degree "),
    (rf"degree +(?:{_TYPESET}\{{ ?C\}}|C\b)", "degree celsius "),
    (rf"degree +(?:{_TYPESET}\{{ ?F\}}|F\b)", "degree fahrenheit "),
    *(
        (rf"(?<=[\d}}])( ?{_TYPESET}\{{ ?){key}\b", rf"\1{unit}")
        for key, unit in _UNIT_LETTERS.items()
    ),
    (r"\\?%", " percent "),
    (r"(?i)(?<![a-z])([ap])\.m\b\.?", r" \1m "),
)
_MATHS = _rules(
    (rf"(?<![a-zA-Z\\])({_FUNCTIONS}|{_GREEK})(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])inf(?:inity)?\b", r"\\infty"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (r"\*\*", "^"),
    (r"\\neq", r"\\ne"),
    # Spaces are about to go, and they tell the subtraction 4 - 12 from the range 4-12.
    (r"(?:^|(?<==)) ?([1-9]\d*(?: - [1-9]\d*)+) ?$", r"(\1)"),
    (r"(?<=\)) ?\\equiv(?!.*mod)", "="),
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
_TEXT = re.compile(rf"{_TYPESET}\{{((?:[^{{}}]|\{{[^{{}}]*\}})*+)\}}")
_LETTERS = re.compile(rf"\\(?:text|begin|end|operatorname)\{{[^{{}}]*\}}|\\[a-zA-Z]+|{_LETTER}+")
_ROWS = re.compile(  # an array with no words in it is a matrix
    r"(?:\\\{ ?)?\\begin\{(aligned|align\*?|gathered|cases|array(?=.*\\text))\}(?:\{[lcr]+\})?"
    r"(.*?)\\end\{\1\}"
)
# Where words have no space between them, those that change a value are cut out.
_UNSPACED = [word for word in (*UNITS, *SCALES, *QUALIFIERS) if is_unspaced(word)]
_UNSPACED_WORD = re.compile("|".join(sorted(_UNSPACED, key=len, reverse=True)))
_THOUSANDS = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!,?\d)")


@lru_cache(maxsize=4096)
def normalise(text: str) -> str:
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = _apply(_LAYOUT, normalize("NFKC", text).translate(_SYMBOLS))
    text = _ROWS.sub(_rows_as_list, _UNSPACED_WORD.sub(r" \g<0> ", text))
    text = _TEXT.sub(_mark_typeset_words, text)
    text = _LETTERS.sub(_mark_bare_word, _brace_arguments(_apply(_MATHS, text)))
    if not re.search(r"[(\[]|\\\{", text):  # (1,200) is a point
        text = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    return _apply(_SPACING, text)


def any_word(words: Iterable[str] = (f"{_LETTER}+",)) -> str:
    """A pattern for one of these words in normalised text; by default, for any word."""
    return rf"(?:\\text\{{(?:{'|'.join(words)})\}})"


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _rows_as_list(environment: re.Match[str]) -> str:
    """Write aligned rows as a list, and the rows of cases as "value if condition"."""
    column = rf",? *& *(?:{_TYPESET}\{{ ?(?:if|for|when) ?\}})?"
    is_cases = environment[1] == "cases" or environment[0].startswith(r"\{")
    joint = r"\\text{ if }" if is_cases else " "
    rows = [row.strip(" ,.;") for row in environment[2].split(r"\\")]
    listed = ", ".join(re.sub(column, joint, row) for row in rows if row)
    return re.sub(r", +=", "=", listed)  # a row that opens with = goes on from the last


def _mark_typeset_words(prose: re.Match[str]) -> str:
    inside = _TEXT.sub(r" \1 ", prose[1])  # as in \textbf{\text{yes}}
    return f" {_LETTERS.sub(_mark_typeset_word, inside)} "


def _mark_typeset_word(letters: re.Match[str]) -> str:
    word = letters[0]
    is_maths = re.fullmatch(rf"\\.*|{_FUNCTIONS}|{_GREEK}|[^mgshlL]", word)
    return word if is_maths and not OTHER_SCRIPT.match(word) else rf"\text{{{word.lower()}}}"


def _mark_bare_word(letters: re.Match[str]) -> str:
    """Tell a word from a product of variables, such as ``abc`` or ``xy``, by its spelling."""
    word, before = letters[0], letters.string[: letters.start()]
    if OTHER_SCRIPT.match(word):
        return rf"\text{{{word.lower()}}}"
    if word.startswith("\\") or len(word) == 1 or before.endswith(("_", "_{", "^", "{")):
        return word
    spelt = len(word) > 2 and word[1:].islower() and re.search("[eiouEIOU]|.a", word)
    known = word.lower() in _SHORT_WORDS and (
        not word.isupper() or word in ("AM", "PM", "USD", "OR")
    )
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
