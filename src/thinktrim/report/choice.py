"""Which fit or DPO run to use: what `report` advises, and so what `serve` serves."""

from collections.abc import Sequence
from typing import Any

from thinktrim.store.folders import RunFolder


def advised(runs: Sequence[RunFolder], folders: Sequence[RunFolder]) -> RunFolder | None:
    """The one that keeps its promise on the fewest tokens. A policy wins a tie."""
    eligible = [run for run in runs if run.stage == "fit" or keeps_promise(run)]
    return min(
        eligible, key=lambda run: (token_share(run, folders), run.stage != "fit"), default=None
    )


def keeps_promise(dpo: RunFolder) -> bool:
    """0.1.0 chose an epoch by its measured loss, so being chosen is not enough."""
    if dpo.stage != "dpo" or not dpo.facts.get("chosen"):
        return False
    return bool(_chosen_epoch(dpo)["loss_bound"] <= dpo.facts["max_accuracy_loss"])


def token_share(run: RunFolder, folders: Sequence[RunFolder]) -> float:
    """Of the full budget's tokens, on the problems that calibrated what `run` recommends."""
    if run.stage == "fit":
        calibration = _recommended_policy(run)
        return float((calibration.get("tokens") or 1) / (calibration.get("full_tokens") or 1))
    epoch = _chosen_epoch(run)
    base = None if run.facts.get("against_sweep") else _prompted_tokens(run, folders)
    return float(epoch["tokens"] / (base or epoch["base_tokens"]))


def _prompted_tokens(dpo: RunFolder, folders: Sequence[RunFolder]) -> float | None:
    """The policies' base, where that is the model asked for a length and not the plain model."""
    prompted = {
        folder.facts.get("id")
        for folder in folders
        if folder.settings.get("control") == "prompted"
        and folder.settings["model_weights"] == dpo.settings["model_weights"]
    }
    fits = (f for f in folders if f.stage == "fit" and f.facts.get("trained_on") in prompted)
    return next((_recommended_policy(fit).get("full_tokens") for fit in fits), None)


def _recommended_policy(fit: RunFolder) -> dict[str, Any]:
    return dict(fit.facts["calibration"].get(fit.facts["recommended"], {}))


def _chosen_epoch(dpo: RunFolder) -> dict[str, Any]:
    return next(row for row in dpo.facts["checkpoints"] if row["epoch"] == dpo.facts["chosen"])
