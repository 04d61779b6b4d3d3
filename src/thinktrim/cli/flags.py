"""From the command line to a config. Flags come from each stage's dataclass."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from thinktrim import __version__
from thinktrim.cli.commands import COMMANDS
from thinktrim.configs.options import Config, flag
from thinktrim.data.hub import typed_path


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`.\n")


def parse(arguments: Sequence[str] | None) -> tuple[str, Config]:
    """The command's name and its settings."""
    parser = Parser(prog="thinktrim", description=import_module("thinktrim").__doc__)
    parser.add_argument("--version", action="version", version=f"thinktrim {__version__}")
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
    return parsed.command, _config(parsed)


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
