"""The one error that commands show as a line and not as a traceback."""

from thinktrim.configs.options import UserError

__all__ = ["UserError", "first_line"]


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
