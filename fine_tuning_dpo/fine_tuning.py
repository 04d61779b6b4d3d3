"""Teach a model to think less. The same as `thinktrim dpo`."""

from dataclasses import replace

from safetensors import safe_open

from thinktrim.cli import script
from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.sweep import BUDGETS
from thinktrim.errors import UserError
from thinktrim.models.model import Identity, Model
from thinktrim.store import latest
from thinktrim.store.folders import RunFolder, read_folder


def main(config: DpoConfig) -> None:
    if config.data is None:
        config = replace(config, sweep=config.sweep or latest.require("sweep", "sweep"))
    elif config.model is None and (recent := latest.recall("sweep")):
        config = replace(config, model=_swept_with(read_folder(recent, "sweep")).name)

    if folder := dpo(config):
        print(*folder.facts["verdict"], sep="\n")
        if folder.facts["chosen"]:
            print(f"The adapter is in {config.out}")


def dpo(config: DpoConfig) -> RunFolder | None:
    """Learns from `config.sweep` or `.data`. Of several processes, the first gets the folder."""
    sweep = read_folder(config.sweep, "sweep") if config.sweep else None
    if sweep:
        swept = _swept_with(sweep)
        config = replace(
            config, model=config.model or swept.name, style=config.style or swept.style
        )
    if config.budget is None:
        config = replace(config, budget=max(sweep.settings["budgets"] if sweep else BUDGETS))
    model = Model(config)
    _check_targets(config, model)
    if sweep:
        swept.require(model.identity, f"The sweep {sweep.path}")

    # Each is imported only now, so that a mistake need not wait for pandas or TRL.
    from thinktrim.fine_tuning_dpo.lesson import prepare

    lesson = prepare(config, model, sweep)
    from thinktrim.fine_tuning_dpo.training import train

    return train(config, model, lesson)


def _swept_with(sweep: RunFolder) -> Identity:
    if "model" not in sweep.facts:
        raise UserError(f"{sweep.path} is unfinished; run its command again to finish it.")
    return Identity(**sweep.facts["model"])


def _check_targets(config: DpoConfig, model: Model) -> None:
    """From the weights' names, so that the mistake shows before they are loaded."""
    layers: set[str] = set()
    for path in model.folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            names = weights.keys()
        layers.update(part for name in names for part in name.split(".")[-2:-1])
    if missing := set(config.lora_targets) - (layers - {"lm_head"}):
        raise UserError(f"{config.model} has no layer {min(missing)} to adapt; see --lora-targets.")


if __name__ == "__main__":
    script("dpo")
