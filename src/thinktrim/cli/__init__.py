"""The command line. Flags come from each stage's dataclass, and no stage loads until they parse."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from thinktrim.configs.data import DEMO_DATA
from thinktrim.configs.options import Config, flag
from thinktrim.data.hub import dataset_files, is_hub_name, model_folder, typed_path
from thinktrim.errors import UserError, first_line

# command: (its settings in thinktrim.configs, the module whose `main` takes them)
COMMANDS = {
    "run": ("run:RunConfig", "stages.run"),
    "sweep": ("sweep:SweepConfig", "stages.sweep"),
    "sweep-aime": ("sweep:AimeSweepConfig", "stages.sweep"),
    "fit": ("fit:FitConfig", "regressor.fit"),
    "solve": ("solve:SolveConfig", "regressor.solve"),
    "dpo": ("dpo:DpoConfig", "fine_tuning_dpo.fine_tuning"),
    "distill": ("distill:DistillConfig", "rp_opsd.train"),
    "evaluate": ("evaluate:EvaluateConfig", "rp_opsd.evaluate"),
    "report": ("report:ReportConfig", "report.comparison"),
    "serve": ("serve:ServeConfig", "serve.server"),
    "grade": ("grade:GradeConfig", "stages.grade"),
    "download": ("hub:DownloadConfig", "stages.download"),
    "problems": ("data:ProblemsConfig", "data.problems.show"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(prog="thinktrim", description=import_module("thinktrim").__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (settings, _) in COMMANDS.items():
        kind = resolve_name(f"thinktrim.configs.{settings}")
        summary = kind.__doc__.splitlines()[0]
        command = commands.add_parser(name, help=summary, description=kind.__doc__)
        command.set_defaults(kind=kind, parser=command)
        for setting in fields(kind):
            _add_flag(command, setting)
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        parsed.parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    try:
        _run(COMMANDS[parsed.command][1], _config(parsed))
    except KeyboardInterrupt:
        _fail("Interrupted. Finished work is saved; run the same command to carry on.", 130)
    except UserError as error:
        _fail(f"error: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if remedy := _remedy(error):
            _fail(f"error: {first_line(error)}; {remedy}.")
        raise


def script(command: str) -> None:
    """What a launch script calls, so that it and its `thinktrim` twin are one function."""
    main([command, *sys.argv[1:]])


def _add_flag(parser: argparse.ArgumentParser, setting: Field[Any]) -> None:
    kind, how = setting.type, dict[str, Any]()
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    kind = getattr(kind, "__value__", kind)
    if get_origin(kind) is tuple:
        kind, how["nargs"] = get_args(kind)[0], "+"
    if kind is bool:
        how["action"] = argparse.BooleanOptionalAction if setting.default else "store_true"
    elif get_origin(kind) is Literal:
        how["choices"] = get_args(kind)
    else:
        how["type"] = typed_path if kind is Path else kind

    default, text = setting.default, setting.metadata["help"]
    if default not in (MISSING, None, ()) and default is not False:
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" (default: {shown})"
    how |= {"help": text.replace("%", "%%"), "default": None}
    if setting.metadata["positional"]:
        if default is not MISSING:
            how["nargs"] = "*" if "nargs" in how else "?"
        parser.add_argument(setting.name, **how)
    else:
        names = [flag(setting.name), *setting.metadata["aliases"]]
        parser.add_argument(*names, required=default is MISSING, **how)


def _config(parsed: argparse.Namespace) -> Config:
    given = {setting.name: getattr(parsed, setting.name) for setting in fields(parsed.kind)}
    return parsed.kind(
        **{
            name: tuple(value) if isinstance(value, list) else value
            for name, value in given.items()
            if value not in (None, [])
        }
    )


def _run(module: str, config: Config) -> None:
    log = logging.getLogger("thinktrim")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    _check_paths(config)
    import_module(f"thinktrim.{module}").main(config)


def _check_paths(config: Config) -> None:
    """Refuses a mistyped path before the stage's libraries take their seconds to load."""
    for setting in fields(config):
        value = getattr(config, setting.name)
        if value is not None:
            for each in value if isinstance(value, tuple) else [value]:
                _check_path(setting, each)


def _check_path(setting: Field[Any], path: Any) -> None:
    if setting.name in ("data", "transfer") and path != DEMO_DATA and not is_hub_name(path):
        dataset_files(path)
    elif setting.name == "model" and not is_hub_name(path):
        model_folder(path)
    elif setting.metadata["existing"] and not path.exists():
        use = "" if setting.metadata["positional"] else f" for {flag(setting.name)}"
        raise UserError(f"There is no file or folder {path}{use}; check the path.")


def _remedy(error: Exception) -> str | None:
    """What to do about a fault of the machine. Anything else is a bug, and keeps its traceback."""
    again = "run the same command again; finished work is kept"
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return f"free some space and {again}" if full else f"check the path and {again}"
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return f"lower --batch-size or --gpu-memory-utilization and {again}"
    crashed = "CUDA" in str(error) or "RPC" in str(error) or "NCCL" in str(error)
    return f"the engine crashed, so {again}" if crashed else None


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
