"""What a prompt asks for and what counts as right. `--task NAME` is the class in NAME.py."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from thinktrim.configs.options import flag
from thinktrim.configs.task import TaskConfig
from thinktrim.errors import UserError
from thinktrim.grading.user_grader import UserGrader
from thinktrim.tasks.math import FIRST_INSTRUCTION, Math
from thinktrim.tasks.task import Task

__all__ = ["UNRECORDED_TASK", "Math", "Task", "named_task", "recorded_task"]

UNRECORDED_TASK = Math(instruction=FIRST_INSTRUCTION).settings  # 0.1.0 had no other


def named_task(config: TaskConfig, default: str = "math") -> Task:
    name = config.task or ("reply" if config.grader else default)
    if name not in _tasks():
        raise UserError(f"There is no task {name!r}; use one of {', '.join(sorted(_tasks()))}.")
    grader = UserGrader.load(config.grader, config.grader_seconds) if config.grader else None
    task = _tasks()[name](system=config.system or None, grader=grader)
    return task if config.instruction is None else replace(task, instruction=config.instruction)


def recorded_task(settings: Mapping[str, Any], given: TaskConfig | None = None) -> Task:
    """A run's task and prompts. `given` must agree with them, and alone can name a grader."""
    given, recorded = given or TaskConfig(), UNRECORDED_TASK | dict(settings)
    prompts = {name: recorded[name] for name in ("task", "instruction", "system")}
    for name, value in prompts.items():
        if getattr(given, name) not in (None, value or ""):
            raise UserError(
                f"The run was made with {flag(name)} {value or ''!r}, and its results hold only for"
                " that; drop the flag, or sweep again with it."
            )
    return replace(named_task(given.to(TaskConfig, **prompts)), language=settings.get("short_code"))


@cache
def _tasks() -> dict[str, Any]:
    modules = {
        m.name: import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    }
    return {
        name: kind
        for name, module in modules.items()
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Task) and vars(kind).get("name") == name
    }
