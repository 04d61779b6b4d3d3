"""Run folders: each records its settings, admits one writer, and refuses other settings."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from thinktrim.errors import UserError
from thinktrim.store.files import write_json
from thinktrim.tasks import UNRECORDED_TASK

FORMAT = 2
MANIFEST = "_run.json"  # pandas skips names that start with an underscore
EPOCH_SWEEP = "sweep"  # in an epoch's folder, where a sweep judged its adapter
RESUME = "use the same settings to resume it"
PACKAGES = ("thinktrim", "torch", "transformers", "vllm", "peft", "trl", "flax", "math-verify")
# Settings that 0.1.0 did not record, at the values that it ran with. These never change.
UNRECORDED_PROMPTS = UNRECORDED_TASK | {
    "think_open": "<think>",
    "think_close": "</think>",
    "template_date": "2027-01-02",
}
UNRECORDED_SETTINGS: dict[str, Any] = {
    **UNRECORDED_PROMPTS,
    "reply_tokens": 512,
    "answer_tokens": 48,
    "overrun": [0.1, 64],
    "picks_budgets": False,
    "signals": ["state"],
    "reply": "answer",
    "gold": True,
    "states": True,
    "clearly_longer": 1.2,
    "least_progress": 0.02,
    "pairing": "shortest",
    "min_validation": 0,
    "dpo_weight": 1.0,
    "guard_margin": 0.1,
    "guard_standard_errors": 3,
    "projections": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "train_on_test": True,
    "tidy_solutions": False,
}


@dataclass
class RunFolder:
    """`settings` decide the results and never change; `facts` are what else is worth keeping."""

    path: Path
    stage: str
    settings: dict[str, Any]
    facts: dict[str, Any]
    versions: dict[str, str]

    def record(self, **facts: Any) -> None:
        self.facts |= facts
        manifest = {name: value for name, value in vars(self).items() if name != "path"}
        write_json(self.path / MANIFEST, {"format": FORMAT} | manifest)

    def add(self, **amounts: float) -> None:
        """Keeps totals over every time that the run was resumed."""
        self.record(**{name: self.facts.get(name, 0) + more for name, more in amounts.items()})

    def record_parts(self, parts: Sequence[Path], **facts: Any) -> None:
        relative = [os.path.relpath(part.resolve(), self.path.resolve()) for part in parts]
        self.record(parts=relative, **facts)

    def parts(self) -> list["RunFolder"]:
        return [read_folder(self.path / part) for part in self.facts.get("parts", [])]


def read_folder(path: Path, *stages: str) -> RunFolder:
    """Opens a run that one of `stages` wrote, or any stage when none is named."""
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} was written by a later thinktrim; upgrade to open it.")
        folder = RunFolder(path, *(manifest[k] for k in ("stage", "settings", "facts", "versions")))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{path} holds no {' or '.join(stages) or 'run'}; check the path."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path / MANIFEST} is damaged; restore it or use a new folder.") from error
    if stages and folder.stage not in stages:
        raise UserError(
            f"{path} was made by `{folder.stage}`, not by `{stages[0]}`; use another folder."
        )
    return folder


def epoch_folder(dpo: Path, epoch: int) -> Path:
    """An epoch's adapter, and its solutions to held-out problems. Epoch 0 has no adapter."""
    return dpo / "epochs" / str(epoch)


def predates(path: Path, stage: str, setting: str) -> bool:
    """Whether `path` holds a run from before `setting` was recorded."""
    return (path / MANIFEST).exists() and setting not in read_folder(path, stage).settings


@contextmanager
def write_folder(
    path: Path,
    stage: str,
    settings: Mapping[str, Any],
    *,
    overwrite: bool = False,
    hint: str = RESUME,
) -> Iterator[RunFolder]:
    """Starts a run, or resumes the one that is there."""
    wanted = _as_stored(settings)
    if not (path / MANIFEST).exists() and any(path.glob("part-*.parquet")):
        raise UserError(f"{path} already holds Parquet shards from elsewhere; use another folder.")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / "_run.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another command is writing to {path}; wait, or use another folder."
        ) from None
    try:
        folder = read_folder(path, stage) if (path / MANIFEST).exists() else None
        if folder is None or overwrite:
            folder = RunFolder(path, stage, wanted, {}, _versions())
            folder.record()
        _require_same(folder, {name: wanted.get(name) for name in wanted | folder.settings}, hint)
        yield folder
    finally:
        lock.release()


def require_resumable(path: Path, stage: str, settings: Mapping[str, Any], hint: str) -> None:
    """Refuses as `write_folder` will, for the settings that are known so far."""
    if (path / MANIFEST).exists():
        _require_same(read_folder(path, stage), _as_stored(settings), hint)


def _require_same(folder: RunFolder, wanted: Mapping[str, Any], hint: str) -> None:
    # A template that was not recorded is taken to be the one that is here.
    stored = UNRECORDED_SETTINGS | {"template": wanted.get("template")} | folder.settings
    for name, now in wanted.items():
        if (before := stored.get(name)) != now:
            raise UserError(
                f"{folder.path} was made with {name.replace('_', ' ')} {before}, not {now};"
                f" {hint}, or use another folder."
            )


def _as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
