"""The caller's handle on one worker process."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress


class Sandbox:
    """Starts its worker on first use, and again if it dies."""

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
            if reply := _exchange(self._process or self._start(), json.dumps([answer, gold])):
                return json.loads(reply)
            self._stop()
        return None

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                with suppress(OSError), process:  # leaving closes the pipes and reaps
                    os.killpg(process.pid, signal.SIGKILL)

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
            self._stop()
            raise RuntimeError("the grading worker did not start")
        return process


def _exchange(process: subprocess.Popen[str], request: str | None = None) -> str:
    """Send a line and read one back, which is empty if the worker has died."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError, ValueError):  # ValueError: another thread closed the pipes
        if request:
            print(request, file=process.stdin, flush=True)
        return process.stdout.readline().strip()
    return ""
