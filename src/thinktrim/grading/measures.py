"""Convert a normalised length, mass, volume or duration, so that units that differ compare."""

from fractions import Fraction

from thinktrim.grading.notation import WORD
from thinktrim.grading.numbers import read_number
from thinktrim.grading.words import UNITS

_SYSTEMS = [
    {"millimeter": 1, "centimeter": 10, "meter": 1_000, "kilometer": 1_000_000},
    {"inch": 1, "foot": 12, "yard": 36, "mile": 63_360},
    {"milligram": 1, "gram": 1_000, "kilogram": 1_000_000},
    {"milliliter": 1, "liter": 1_000},
    {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400, "week": 604_800},
    {"cent": 1, "dollar": 100},
]


def same_measure(answer: str, gold: str) -> bool:
    """Whether both name their units and are exactly equal, as 2 hours 5 minutes is 125 minutes."""
    size = _size(answer)
    return size is not None and size == _size(gold)


def _size(text: str) -> tuple[int, Fraction] | None:
    """The system of units, and the size in its smallest. Areas and rates have none."""
    pieces = [piece for piece in WORD.split(text) if piece and piece != "and"]
    units = [UNITS[piece] for piece in pieces if piece in UNITS]
    numbers = [read_number(piece) for piece in pieces if piece not in UNITS]
    sizes = [number for number in numbers if number is not None and number >= 0]
    if not units or not len(set(units)) == len(units) == len(numbers) == len(sizes):
        return None
    for place, system in enumerate(_SYSTEMS):
        if system.keys() >= set(units):
            parts = (size * system[unit] for size, unit in zip(sizes, units, strict=True))
            return place, sum(parts, Fraction())
    return None
