"""Two copies of a sweep in one folder: each trace counts once, and comes whole from one copy."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from thinktrim.cli import main
from thinktrim.configs.fit import TargetConfig
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.solutions import from_sweep
from thinktrim.regressor.labels import read_sweep
from thinktrim.store.checkpoints import add_picked_budgets
from thinktrim.store.folders import read_folder
from thinktrim.store.rollouts import Shards

STORED = Path(__file__).parent / "fixtures" / "format_1"
SWEEP = ["sweep", "--model", STORED / "model", "--data", STORED / "problems.jsonl", "--every", 3]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Other seeds stand for another GPU's rounding: the traces differ in length."""
    with chdir(home := tmp_path_factory.mktemp("copies")):
        for seed in (0, 1):
            flags = ["--engine", "transformers", "--max-budget", 24, "--seed", seed, "--out", seed]
            main(list(map(str, [*SWEEP, *flags])))
    return [home / "0", home / "1"]


def merge(first, second, into):
    """The shards of `second` sort last."""
    shutil.copytree(first, into)
    for path in second.rglob("*-*.parquet"):
        twin = into / path.relative_to(second)
        shutil.copy(path, twin.with_name(twin.name.replace("-", "-z")))
    return Shards(read_folder(into))


@pytest.mark.parametrize("order", [1, -1])
def test_all_of_a_trace_comes_from_one_copy(copies, tmp_path, order):
    first, second = copies[::order]
    alone, merged = Shards(read_folder(first)), merge(first, second, tmp_path / "merged")
    for path in merged.folder.path.glob("budgets-*.parquet"):
        path.unlink()
    add_picked_budgets(merged)

    checkpoints = [Shards(read_folder(each)).stops() for each in (first, second)]
    own, other = (each.groupby("problem_id").size() for each in checkpoints)
    assert (other > own).any()
    assert_frame_equal(merged.rollouts(), alone.rollouts())
    assert_frame_equal(merged.stops(), alone.stops())
    assert_frame_equal(merged.baselines()["answer-only"], alone.baselines()["answer-only"])
    assert from_sweep(merged.folder) == from_sweep(alone.folder)
    traces = [read_sweep(each.folder, TargetConfig())[1] for each in (merged, alone)]
    np.testing.assert_array_equal(traces[0].vectors, traces[1].vectors)


def test_rollouts_at_the_budgets_that_another_copy_picked_are_refused(copies, tmp_path):
    merged = merge(*copies, tmp_path / "merged")
    merged.folder.record(budgets=merged.budgets[1:])
    with pytest.raises(UserError, match="picked different budgets; delete"):
        merged.rollouts()
