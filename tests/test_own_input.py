"""No command writes over what it reads."""

from pathlib import Path

import pytest

from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.run import RunConfig

FILES = [
    "sums.json",
    "predictions.parquet",
    "set/a.jsonl",
    "kept/summary.json",
    "kept/progress.json",
    "kept/sums.csv",
    "model/config.json",
    "adapter/adapter_config.json",
    "demo/summary.json",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    Path("link.json").symlink_to("sums.json")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --data sums.json --scores set/../sums.json",
        "evaluate --data link.json --scores sums.json",
        "evaluate --data=~/sums.json --scores sums.json",
        "evaluate --data set --scores set/scores.json",
        "evaluate --model model --scores model/config.json",
        "evaluate --adapter adapter --scores adapter/adapter_config.json",
        "grade kept --data sums.json --out sums.json",
        "grade kept --data set --out set/a.jsonl",
        "fit --curves predictions.parquet",
        "sweep --data set --out set",
        "sweep --data set --hidden-dir set",
        "solve --data set --out set",
        "dpo --model model --out model",
        "distill --data kept/progress.json --out kept",
        "run --transfer kept/summary.json --out kept",
    ],
)
def test_an_output_that_would_change_an_input_is_refused(refusal, command):
    assert "which this command reads" in refusal(*command.split())
    assert [Path(name).read_text() for name in FILES] == ["mine"] * len(FILES)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (RunConfig, {"data": "kept/sums.csv", "out": Path("kept")}),
        (RunConfig, {"data": "set", "out": Path("set/run")}),
        (RunConfig, {"data": "demo", "out": Path("demo")}),
        (EvaluateConfig, {"adapter": Path("adapter"), "scores": Path("adapter/scores.json")}),
    ],
)
def test_an_output_may_lie_beside_an_input(kind, settings):
    assert settings.items() <= vars(kind(**settings)).items()
