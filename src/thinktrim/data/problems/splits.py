"""Whether a problem is for training, validation or test."""

import re
from collections.abc import Collection
from functools import cache
from importlib.resources import files

from thinktrim.configs.data import SPLIT_PERCENT
from thinktrim.data.problems.sameness import letters_and_digits
from thinktrim.store.files import digest

OPENING = 80  # a MATH-500 problem is known by how it opens: other sets reword the last line
LEAST_QUOTED = 30  # fewer letters than this can be another problem's by chance
SENTENCE_END = re.compile(r"\n|(?<=[.?!:$\]])\s")
LEAST_HELD_OUT_FIRST = ("train", "validation", "test")


def split_of(text: str) -> str:
    if _is_math500(text):
        return "test"
    percentile = int(fingerprint(text), 16) % 100
    if percentile < SPLIT_PERCENT["train"]:
        return "train"
    return "test" if percentile >= 100 - SPLIT_PERCENT["test"] else "validation"


def marked_split(text: str, marks: Collection[str], used: Collection[str]) -> str:
    """The split of a problem whose copies have `marks`, where all the rows have those in `used`."""
    if _is_math500(text):
        return "test"
    marked = max(marks, key=LEAST_HELD_OUT_FIRST.index)
    if marked == "train" and (hashed := split_of(text)) not in used:
        return hashed  # a split that the data lacks is drawn from its training rows
    return marked


def fingerprint(text: str, letters: int | None = None) -> str:
    return digest(letters_and_digits(text)[:letters].encode())


def _is_math500(text: str) -> bool:
    """Tries each run of sentences too, as an instruction may come before or after the problem."""
    openings = {letters_and_digits(text)[:OPENING]}
    runs: list[str] = []
    for sentence in filter(None, map(letters_and_digits, SENTENCE_END.split(text))):
        runs = [(run + sentence)[:OPENING] for run in (*runs, "") if len(run) < OPENING]
        openings.update(run for run in runs if len(run) >= LEAST_QUOTED)
    return any(digest(opening.encode()) in _math500() for opening in openings)


@cache
def _math500() -> frozenset[str]:
    return frozenset(
        files("thinktrim.data.problems").joinpath("math500.txt").read_text().splitlines()
    )
