"""Imports go one way: entry points, then stages, then shared code, then configs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAGES = {"regressor", "fine_tuning_dpo", "rp_opsd"}
ABOVE = {"run", "serve"}


def imported(path):
    text = path.read_text()
    names = re.findall(r"^\s*(?:from|import) thinktrim\.(\w+)", text, re.MULTILINE)
    listed = re.findall(r"^\s*from thinktrim import (.+)", text, re.MULTILINE)
    return {*names, *re.findall(r"\w+", " ".join(listed))}


def imports_of(folder, *leaving_out):
    paths = [
        path
        for path in (ROOT / folder).rglob("*.py")
        if not {*path.relative_to(ROOT).parts} & {*leaving_out}
    ]
    return set().union(*map(imported, paths))


def test_configs_import_only_each_other():
    assert imports_of("configs") == {"configs"}


def test_shared_code_imports_no_stage():
    assert not imports_of("src/thinktrim", "run.py", "serve") & (STAGES | ABOVE)


def test_no_stage_imports_another():
    for stage in STAGES:
        assert imports_of(stage) & (STAGES | ABOVE) == {stage}
