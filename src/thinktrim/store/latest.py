"""Lets each command find what the one before wrote, through a note in the working folder."""

import json
from pathlib import Path

from thinktrim.errors import UserError
from thinktrim.store.files import write_json

NOTE = ".thinktrim.json"


def _note() -> Path:
    """The scripts that run from a stage's own folder share the note of the folder above."""
    here = Path.cwd()
    return (here.parent if here.name in ("regressor", "fine_tuning_dpo") else here) / NOTE


def _read() -> dict[str, str]:
    try:
        return dict(json.loads(_note().read_text())) if _note().exists() else {}
    except (ValueError, TypeError):
        raise UserError(f"{_note()} is damaged; delete it, and run the command again.") from None


def remember(kind: str, path: Path) -> None:
    write_json(_note(), _read() | {kind: str(path.resolve())})


def recall(kind: str) -> Path | None:
    path = _read().get(kind)
    return Path(path) if path else None


def require(kind: str, command: str) -> Path:
    if path := recall(kind):
        return path
    raise UserError(f"No {kind} was made here; run `thinktrim {command}`, or give --{kind}.")
