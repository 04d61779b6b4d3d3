"""Imports go one way: entry points, then stages and methods, then shared code, then configs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
METHODS = {"regressor", "fine_tuning_dpo", "rp_opsd"}
# A folder may import the folders of the layers above it in this list.
LAYERS = [
    {"configs", "__version__"},
    {"errors"},
    {"grading", "metrics"},
    {"tasks"},
    {"store", "data"},
    {"models", "engines"},
    {"generation"},
    {"report"},
    {"stages"},
    METHODS,
    {"serve", "stages/run"},
    {"api"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = {
    **{p.relative_to(ROOT / "src/thinktrim"): p for p in (ROOT / "src/thinktrim").rglob("*.py")},
    **{
        p.relative_to(ROOT): p for name in {"configs", *METHODS} for p in (ROOT / name).glob("*.py")
    },
}


def imported(path):
    text = path.read_text().replace("from thinktrim.cli import script", "")  # a method's script
    return set(re.findall(r"^\s*(?:from|import) thinktrim(?:\.| import )(\w+)", text, re.MULTILINE))


@pytest.mark.parametrize("module", sorted(MODULES), ids=str)
def test_a_module_imports_only_its_own_layer_and_those_before(module):
    folder = module.parent.as_posix()
    home = folder if folder in LEVELS else module.with_suffix("").parts[0]
    others = imported(MODULES[module]) - {home}
    assert {other for other in others if LEVELS[other] > LEVELS[home]} == set()
    assert home not in METHODS or not {other for other in others if LEVELS[other] == LEVELS[home]}
