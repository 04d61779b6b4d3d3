"""A checkout's scripts run the installed package, so the two must hold the same code."""

import filecmp
from importlib.resources import files
from pathlib import Path

from thinktrim.errors import UserError

PACKAGES = {
    "configs": "thinktrim.configs",
    "regressor": "thinktrim.regressor",
    "fine_tuning_dpo": "thinktrim.fine_tuning_dpo",
    "rp_opsd": "thinktrim.rp_opsd",
    "src/thinktrim": "thinktrim",
}


def check_installed(script: Path) -> None:
    """Refuses a script whose checkout has edits that would be ignored."""
    above = script.resolve().parents[:2]
    if not (root := next((p for p in above if (p / "configs/options.py").exists()), None)):
        return
    for folder, package in PACKAGES.items():
        for own in sorted((root / folder).rglob("[!.]*.py")):
            installed = Path(str(files(package)), own.relative_to(root / folder))
            if installed.exists() and not filecmp.cmp(own, installed):
                raise UserError(
                    f"{own} differs from the installed {installed}, which is what would run;"
                    f" install this checkout with `pip install -e {root}`."
                )
