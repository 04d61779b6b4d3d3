"""Times a whole command, and watches its memory. Linux only."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure(folder: str, module: str, *arguments: object) -> dict[str, float]:
    """Runs `python -m module` in `folder`, and reads the kernel's high-water marks meanwhile."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    started, peaks = time.monotonic(), dict[int, float]()
    process = psutil.Popen(command, cwd=folder, stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for each in (process, *process.children()):
                peaks[each.pid] = max(peaks.get(each.pid, 0), _peak_gib(each.pid))
            cpu_seconds = sum(process.cpu_times()[:2])
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "whole_seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "peak_gib": peaks.pop(process.pid),
        "largest_child_gib": max(peaks.values(), default=0),
    }


def _peak_gib(pid: int) -> float:
    sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(max(map(int, sizes), default=0) / 2**20, 3)
