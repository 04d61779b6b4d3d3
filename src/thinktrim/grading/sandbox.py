"""The caller's handle on one worker process."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress


class Sandbox:
    """Starts its worker on first use, and again after a limit has killed it."""

    def __init__(self, cpu_seconds: float, memory_bytes: int) -> None:
        # A fresh interpreter inherits no threads, CUDA or __main__; -P keeps the working folder,
        # which may hold a stranger's files, off its import path.
        worker = [sys.executable, "-P", "-m", "thinktrim.grading.worker"]
        self._command = [*worker, str(cpu_seconds), str(memory_bytes)]
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def accepts(self, answer: str, gold: str) -> bool | None:
        """Return the worker's verdict, or None if the answer ran into a limit."""
        for _ in range(2):  # a worker killed from outside is not the answer's fault
            process = self._process or self._start()
            if reply := _exchange(process, json.dumps([answer, gold])):
                return reply == "right"
            self._process = None
            if _reap(process) == -signal.SIGPROF:
                break
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
                _reap(self._process)

    def _start(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the grader is closed")
            process = self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        if _exchange(process) != "ready":
            self._process = None
            raise RuntimeError(f"the grading worker did not start (exit status {_reap(process)})")
        return process


def _exchange(process: subprocess.Popen[str], request: str | None = None) -> str:
    """Send a line and read one back, which is empty if the worker has died."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError, ValueError):  # ValueError: another thread closed the pipes
        if request:
            print(request, file=process.stdin, flush=True)
        return process.stdout.readline().strip()
    return ""


def _reap(process: subprocess.Popen[str]) -> int:
    with suppress(BrokenPipeError), process:  # closes the pipes
        pass
    return process.wait()
