"""The fit stage: from a sweep, or a file of curves, to `regressor.pkl`."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from thinktrim.configs.fit import FitConfig
from thinktrim.configs.solve import PolicyName
from thinktrim.errors import UserError
from thinktrim.models.model import Identity
from thinktrim.regressor.fitting import Fitted, fit_dynamic, fit_static
from thinktrim.regressor.labels import Curves, read_curves, read_sweep
from thinktrim.regressor.policies import StaticPolicy, threshold_choice
from thinktrim.regressor.storage import FILE, Regressor, load_regressor
from thinktrim.store import latest
from thinktrim.store.files import digest
from thinktrim.store.folders import RunFolder, read_folder, write_folder
from thinktrim.store.rollouts import write_shard

PREDICTIONS = "predictions.parquet"


def main(config: FitConfig) -> None:
    if config.curves is None:
        config = replace(config, sweep=config.sweep or latest.require("sweep", "sweep"))
    regressor = fit(config)
    latest.remember("regressor", config.out)
    for name, policy in (("static", regressor.static), ("dynamic", regressor.dynamic)):
        if policy is not None:
            print(f"{name}: {policy.calibration}")
    print(f"Wrote {config.out / FILE}, which recommends the {regressor.recommended} policy.")


def fit(config: FitConfig) -> Regressor:
    sweep = read_folder(config.sweep, "sweep") if config.sweep else None
    if sweep:
        curves, traces = read_sweep(sweep)
    else:
        assert config.curves is not None
        curves, traces = read_curves(config.curves), None
    if (count := (curves.splits == "train").sum()) < 2:
        raise UserError(f"Fitting needs at least 2 training problems, not {count}; use more.")

    settings = {
        "labels": digest(curves.states, curves.accuracy, curves.tokens, curves.splits.astype("U")),
        **{name: getattr(config, name) for name in ("max_accuracy_loss", "mean_tokens", "recipe")},
        "seed": config.seed,
    }
    hint = "add --overwrite to `fit`, give `run` a new --out with the old --sweep"
    with write_folder(config.out, "fit", settings, overwrite=config.overwrite, hint=hint) as folder:
        if _finished(folder):
            return load_regressor(config.out / FILE)
        started = time.monotonic()
        static = fit_static(curves, config)
        fitted: dict[PolicyName, Fitted[Any]] = {"static": static}
        dynamic = None
        if sweep and traces:
            dynamic = fit_dynamic(curves, traces, sweep.settings["every"], config)
        if dynamic:
            fitted["dynamic"] = dynamic
        regressor = Regressor(
            budgets=curves.budgets,
            static=static.policy,
            dynamic=dynamic.policy if dynamic else None,
            recommended=_recommend(fitted, curves, config),
            model=Identity(**sweep.facts["model"]) if sweep else None,
            sweep=str(sweep.path.resolve()) if sweep else None,
            settings=sweep.settings | {"id": sweep.facts["id"]} if sweep else {},
        )
        _write_predictions(config.out / PREDICTIONS, curves, static)
        regressor.save(config.out / FILE)
        folder.record(
            regressor=digest((config.out / FILE).read_bytes()),
            trained_on=regressor.settings.get("id"),
            recommended=regressor.recommended,
            calibration={name: asdict(each.policy.calibration) for name, each in fitted.items()},
            validation={name: _on_validation(each, curves) for name, each in fitted.items()},
            seconds=time.monotonic() - started,
        )
    return regressor


def _finished(folder: RunFolder) -> bool:
    saved = folder.path / FILE
    whole = saved.exists() and digest(saved.read_bytes()) == folder.facts.get("regressor")
    return whole and (folder.path / PREDICTIONS).exists()


def _on_validation(fitted: Fitted[Any], curves: Curves) -> dict[str, float]:
    """With no validation problems, cross-fitted training problems stand in. Test ones never do."""
    rows = curves.splits == ("validation" if "validation" in curves.splits else "train")
    accuracy, tokens = (float(values[rows].mean()) for values in fitted.outcomes)
    return {
        "accuracy": accuracy,
        "token_share": tokens / max(float(curves.tokens[rows, -1].mean()), 1),
    }


def _recommend(
    fitted: dict[PolicyName, Fitted[Any]], curves: Curves, config: FitConfig
) -> PolicyName:
    """The fewest tokens under a promised accuracy, or the best accuracy under promised tokens."""

    def cost(name: PolicyName) -> tuple[float, float]:
        scores = _on_validation(fitted[name], curves)
        if config.mean_tokens is None:
            return 0, scores["token_share"]
        overspent = max(0, fitted[name].policy.calibration.tokens - config.mean_tokens)
        return overspent, -scores["accuracy"]

    return min(fitted, key=cost)


def _write_predictions(path: Path, curves: Curves, static: Fitted[StaticPolicy]) -> None:
    budgets = np.array(curves.budgets)
    columns = {
        "problem_id": curves.problem_ids,
        "split": curves.splits,
        "predicted": list(static.forecast[:, : len(budgets)]),
        "budget": budgets[static.policy.choose(static.forecast)],
        "threshold_budget": budgets[threshold_choice(static.forecast)],
    }
    write_shard(pa.table(columns), path)
