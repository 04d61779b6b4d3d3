"""`thinktrim distill`: every check that needs no weights, and then the training."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from thinktrim.configs.distill import PROJECTIONS, DistillConfig
from thinktrim.configs.model import ModelConfig
from thinktrim.data.hub import dataset_files
from thinktrim.errors import UserError
from thinktrim.models.adapters import check_targets
from thinktrim.models.model import Model, read_model
from thinktrim.rp_opsd.views import Views
from thinktrim.store.folders import predates
from thinktrim.tasks.languages import Language, named_language
from thinktrim.tasks.math import without_gsm8k_marks

if TYPE_CHECKING:
    from thinktrim.rp_opsd.rows import Row

# How model families say that their logits are more than a linear map of the last states.
LOGIT_TRANSFORMS = (
    "final_logit_softcapping",
    "lm_head_multiplier",
    "logit_scale",
    "logits_scaling",
    "output_multiplier",
)


@dataclass(frozen=True)
class TrainingData:
    config: DistillConfig
    model: Model
    language: Language
    views: dict["Row", Views]
    test_rows: int  # how many were left out as test rows
    long_prompts: int  # and for their length


def prepare(config: DistillConfig) -> TrainingData:
    language = named_language(config.language, config.language_file)
    if config.data is None and not Path(config.source).exists():
        raise UserError(
            f"There is no {config.source}; make it with `thinktrim translate`, or name a file or a"
            " hub set with --data (DATA_PATH for scripts/train.sh)."
        )
    paths = dataset_files(config.source)
    if config.effective_batch_size % (processes := int(os.environ.get("WORLD_SIZE", 1))):
        raise UserError(
            f"{config.effective_batch_size} problems cannot be divided evenly among {processes}"
            " processes; change --effective-batch-size."
        )
    if config.wandb and not find_spec("wandb"):
        raise UserError("Weights & Biases is not installed; pip install wandb, or leave it off.")

    if predates(config.folder, "distill", "train_on_test"):
        # It goes on with the rows that it began with.
        config = replace(config, train_on_test=True, tidy_solutions=False)

    # Imported only now, so that a wrong path need not wait for pandas.
    from thinktrim.rp_opsd.rows import read_rows, without_test_rows

    read = read_rows(paths, config)
    rows = read if config.train_on_test else without_test_rows(read)
    if not rows:
        raise UserError(
            f"Every row of {config.source} is a test problem; add rows, or give --train-on-test."
        )
    model = read_model(config.to(ModelConfig))
    views = {row: _views(row, config, model, language) for row in rows}
    kept = model.without_long_prompts(rows, lambda row: views[row].with_solution)
    teachers = ((f"The teacher of {row.place}", views[row].with_solution) for row in kept)
    model.longest_request(teachers, config.max_new_tokens)
    _check_model(model)
    views = {row: views[row] for row in kept}
    return TrainingData(
        config, model, language, views, len(read) - len(rows), len(rows) - len(kept)
    )


def distill(data: TrainingData) -> Path | None:
    """The last checkpoint. Of several processes, only the first gets it."""
    from thinktrim.rp_opsd.trainer import train

    return train(data.config, data.model, data.language, data.views, data.long_prompts)


def _views(row: "Row", config: DistillConfig, model: Model, language: Language) -> Views:
    solution = without_gsm8k_marks(row.solution) if config.tidy_solutions else row.solution
    english = row.english.text
    return Views.of(model.prompter, language, row.translation, english, solution, row.system)


def _check_model(model: Model) -> None:
    remedy = "list those in PROJECTIONS, in configs/distill.py"
    check_targets(PROJECTIONS, model.folder, model.config.trust_remote_code, remedy)
    for name in LOGIT_TRANSFORMS:
        if getattr(model.shape, name, None) not in (None, 1):
            raise UserError(
                f"{model.config.model} scales or caps its logits ({name}), which `distill` does"
                " not support; use another model."
            )
