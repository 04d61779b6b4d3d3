"""What a run keeps on disk so that it can carry on: the reference scores, and its last saves."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import TrainerState
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import get_last_checkpoint

from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.trainer import PackedTrainer, processes
from thinktrim.models.adapters import ADAPTER_FILES, LEARNT_FROM, check_adapter
from thinktrim.store.files import replacing
from thinktrim.store.rollouts import read_shard, write_shard

log = logging.getLogger(__name__)


def reference_scores(trainer: PackedTrainer, path: Path) -> torch.Tensor:
    with suppress(UserError):
        return torch.tensor(read_shard(path).to_pandas().to_numpy())
    scores = trainer.score_reference()
    if processes().is_main_process:
        write_shard(pa.table(list(scores.T.numpy()), ["chosen", "rejected"]), path)
    return scores


def last_whole_checkpoint(folder: Path) -> str | None:
    """The trainer's saves are not atomic, so one that a fault has damaged is deleted."""
    with processes().main_process_first():
        while (last := get_last_checkpoint(folder)) and not _is_whole(Path(last)):
            log.warning("%s is damaged; training goes back to the save before it.", last)
            shutil.rmtree(last)
    return last


def _is_whole(checkpoint: Path) -> bool:
    try:
        TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))  # written last
        for path in [*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")]:
            with safe_globals():
                torch.load(path, "cpu", weights_only=True)
    except Exception:  # a damaged archive can fail anywhere inside its library
        return False
    return is_adapter(checkpoint)


def is_adapter(folder: Path) -> bool:
    try:
        json.loads((check_adapter(folder) / ADAPTER_FILES[0]).read_text())
        load_file(folder / ADAPTER_FILES[1])
    except (UserError, ValueError, SafetensorError):
        return False
    return True


def hand_over(adapter: Path | None, out: Path) -> None:
    """Leaves this adapter at the top of `out`, or none."""
    for name in (LEARNT_FROM, *ADAPTER_FILES):
        if adapter is None:
            (out / name).unlink(missing_ok=True)
        else:
            with replacing(out / name) as partial:
                shutil.copyfile(adapter / name, partial)
