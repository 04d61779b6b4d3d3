"""Ends a command that failed with one line, and keeps the traceback where it could help."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import NoReturn

from thinktrim.errors import UserError, first_line

ENGINE_FAULT = re.compile("CUDA|RPC|NCCL")


@contextmanager
def one_line_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _fail("Interrupted. Finished work is saved; run the same command to carry on.", 130)
    except UserError as error:
        from_engine = error.__cause__ and ENGINE_FAULT.search(str(error.__cause__))
        _fail(f"error: {error}{_keep_traceback(error) if from_engine else ''}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if remedy := _remedy(error):
            log = "" if _disk_is_full(error) else _keep_traceback(error)
            _fail(f"error: {first_line(error)}; {remedy}.{log}")
        raise


def _remedy(error: Exception) -> str | None:
    """What to do about a fault of the machine. Anything else is a bug, and shows its traceback."""
    again = "run the same command again; finished work is kept"
    if isinstance(error, OSError):
        return f"{'free some space' if _disk_is_full(error) else 'check the path'} and {again}"
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return f"lower --batch-size or --gpu-memory-utilization and {again}"
    return f"if the engine crashed, {again}" if ENGINE_FAULT.search(str(error)) else None


def _disk_is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _keep_traceback(error: Exception) -> str:
    """Writes it to a log, and returns the sentence that says where."""
    try:
        with NamedTemporaryFile("w", prefix="thinktrim-", suffix=".log", delete=False) as log:
            traceback.print_exception(error, file=log)
    except OSError:
        traceback.print_exception(error)
        return ""
    return f" The traceback is in {log.name}"


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
