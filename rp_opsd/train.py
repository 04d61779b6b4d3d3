"""`thinktrim distill`: every check that needs no weights, and then the training."""

import os
from importlib.util import find_spec
from pathlib import Path

from thinktrim.configs.distill import DistillConfig
from thinktrim.configs.languages import LANGUAGES
from thinktrim.configs.model import ModelConfig
from thinktrim.data.hub import dataset_files
from thinktrim.errors import UserError
from thinktrim.models.model import Model
from thinktrim.rp_opsd.views import Views


def main(config: DistillConfig) -> None:
    if config.data is None and not Path(config.source).exists():
        raise UserError(
            f"There is no {config.source}; put the training rows there, or name a file or a hub"
            " set with --data (DATA_PATH for scripts/train.sh)."
        )
    paths = dataset_files(config.source)
    if config.effective_batch_size % (processes := int(os.environ.get("WORLD_SIZE", 1))):
        raise UserError(
            f"{config.effective_batch_size} problems cannot be shared equally by {processes}"
            " processes; change --effective-batch-size."
        )
    if config.wandb and not find_spec("wandb"):
        raise UserError("Weights & Biases is not installed; pip install wandb, or leave it off.")

    from thinktrim.rp_opsd.rows import read_rows  # a wrong path need not wait for pandas

    rows = read_rows(paths, config)
    model, language = Model(config.to(ModelConfig)), LANGUAGES[config.language]
    views = {
        row: Views.of(model.prompter, language, row.translation, row.english.text, row.solution)
        for row in rows
    }
    teachers = ((f"The teacher of {row.place}", views[row].with_solution) for row in rows)
    model.reserve(teachers, config.max_new_tokens)
    if config.check:
        print(f"{len(rows):,} rows of {config.source} are fit to train on.")
        return

    from thinktrim.rp_opsd.trainer import train

    train(config, model, views)
