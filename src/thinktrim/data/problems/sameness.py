"""When two texts are the same problem: they differ only in case, spacing and typesetting."""

import re
import unicodedata

from thinktrim.store.files import digest

SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")  # folding alone would make 23 of 2³
LOOK_ALIKES = str.maketrans("‐‑–—−×·⋅÷⁄‘’′“”。、", "-----***//'''\"\".,")
# In order. None touches a letter or a digit, which is why copies share a split.
TYPESETTING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u00ad\u200b-\u200f\ufeff]", ""),
        (r"(?<!\S)\*\*(\S[^*]*)\*\*", r"\1"),  # Markdown's bold
        (r"\\[][(),;:!\\]|[_^]\{\}|[$`\"~]", " "),
        (r"frac *(\d) *(\d)", r"frac \1 \2"),
        (r"(?<!\\)\{ *(\\[a-z]+|[\d.]+|\w) *\}", r" \1 "),  # braces that group nothing
        (r"(?<=\d),(?=\d{3}\b)", ""),
        (r"(?<=[^\W\d]{3})-(?=[^\W\d]{3})|(?<=[^\W\d]{3}) *!", " "),  # not a minus or a factorial
    ]
]
# A number, a mark of prose that is notation where it stands, or any other character.
TOKEN = re.compile(
    r"(\d*\.?\d+)|(?<=\d) *(:) *(?=\d)|(?<=\b[a-z]) *(,) *(?=[a-z]\b)|([^\s\\.,:;?])"
)


def problem_key(text: str) -> str:
    """Equal for copies of a problem. Signs, operators, brackets and where numbers end all count."""
    text = _folded(SUPERSCRIPT.sub(r"^{\g<0>}", text)).translate(LOOK_ALIKES)
    for pattern, replacement in TYPESETTING:
        text = pattern.sub(replacement, text)
    return digest(" ".join(map("".join, TOKEN.findall(text))).encode())


def letters_and_digits(text: str) -> str:
    """The part of the key that decides a split, so a copy with one sign changed stays beside it."""
    return "".join(filter(str.isalnum, _folded(text)))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
