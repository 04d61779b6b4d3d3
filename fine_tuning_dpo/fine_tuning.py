"""Teach a model to think less. The same as `thinktrim dpo`."""

from dataclasses import replace
from pathlib import Path

from thinktrim import latest
from thinktrim.cli import script
from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.sweep import BUDGETS
from thinktrim.errors import UserError
from thinktrim.folders import RunFolder, read_folder
from thinktrim.model import Identity, Model


def main(config: DpoConfig) -> None:
    if config.data is None:
        config = replace(config, sweep=config.sweep or latest.require("sweep", "sweep"))
    elif not Path(config.data).expanduser().is_file():
        raise UserError(f"There is no file {config.data}; check the path.")
    elif config.model is None and (recent := latest.recall("sweep")):
        config = replace(config, model=_swept_with(read_folder(recent, "sweep")).name)

    if folder := dpo(config):
        print(*folder.facts["verdict"], sep="\n")
        if folder.facts["chosen"]:
            latest.remember("adapter", config.out)
            print(f"The adapter is in {config.out}")


def dpo(config: DpoConfig) -> RunFolder | None:
    """Learns from `config.sweep` or `config.data`. Of several processes, the first gets the folder."""
    sweep = read_folder(config.sweep, "sweep") if config.sweep else None
    if sweep:
        swept = _swept_with(sweep)
        config = replace(
            config, model=config.model or swept.name, style=config.style or swept.style
        )
    if config.budget is None:
        config = replace(config, budget=max(sweep.settings["budgets"] if sweep else BUDGETS))
    model = Model(config)
    if sweep:
        swept.require(model.identity, f"The sweep {sweep.path}")

    # Only now, so that a wrong path need not wait for pandas and TRL.
    from thinktrim.fine_tuning_dpo.lesson import prepare

    lesson = prepare(config, model, sweep)
    from thinktrim.fine_tuning_dpo.training import train

    return train(config, model, lesson)


def _swept_with(sweep: RunFolder) -> Identity:
    if "model" not in sweep.facts:
        raise UserError(f"{sweep.path} is unfinished; run its command again to finish it.")
    return Identity(**sweep.facts["model"])


if __name__ == "__main__":
    script("dpo")
