"""Checkpoints: plain PEFT folders, with what a resume needs beside the adapter and no pickle."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from peft import set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from thinktrim.models.adapters import ADAPTER_FILES, record_learnt_from
from thinktrim.rp_opsd.progress import Progress

log = logging.getLogger(__name__)

DESCRIPTION, WEIGHTS = ADAPTER_FILES


def checkpoint(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def save(
    run: Path,
    network: Any,
    optimizer: torch.optim.Optimizer,
    progress: Progress,
    seen_texts: Iterable[str],
) -> None:
    """Every process calls this. The folder gets its name only once it is whole."""
    state, partial = PartialState(), run / ".partial-checkpoint"
    with state.main_process_first():
        if state.is_main_process:
            shutil.rmtree(partial, ignore_errors=True)
            with _as_os_error():
                network.save_pretrained(partial, save_embedding_layers=False)
            progress.save(partial)
            record_learnt_from(partial, seen_texts)
    moments = optimizer.state_dict()["state"].items()
    tensors = {f"{index}.{name}": value for index, own in moments for name, value in own.items()}
    with _as_os_error():
        save_file(tensors, partial / _optimizer_file(state.process_index))
    state.wait_for_everyone()
    if state.is_main_process:
        for path in partial.iterdir():
            with path.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(checkpoint(run, len(progress.steps)))


def last_whole(run: Path, processes: int) -> Path | None:
    """The checkpoint to resume from. Damaged ones after it are set aside, to be made again."""
    names = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in run.iterdir())
    for step in sorted((int(name[1]) for name in names if name), reverse=True):
        folder = checkpoint(run, step)
        try:
            Progress.load(folder)
            json.loads((folder / DESCRIPTION).read_text())
            for name in (WEIGHTS, *map(_optimizer_file, range(processes))):
                safe_open(folder / name, "pt")
        except (FileNotFoundError, SafetensorError, TypeError, ValueError):
            log.warning("%s is damaged; its steps will be taken again.", folder)
            aside = folder.with_name(f"_damaged-{folder.name}")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
        else:
            return folder
    return None


def load_adapter(folder: Path, network: Any) -> None:
    set_peft_model_state_dict(network, load_file(folder / WEIGHTS))


def load_optimizer(folder: Path, optimizer: torch.optim.Optimizer) -> None:
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in load_file(folder / _optimizer_file(PartialState().process_index)).items():
        index, name = key.split(".")
        moments.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _optimizer_file(process: int) -> str:
    """Under ZeRO, each process holds a part of the optimizer's state."""
    return f"optimizer-{process}.safetensors"


@contextmanager
def _as_os_error() -> Iterator[None]:
    """safetensors wraps a full disk in an error of its own."""
    try:
        yield
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
