"""A sweep's peak memory at one size and at ten times that, on a tiny model.

python -m benchmarks.peak_memory [--problems 600] [flags of `thinktrim sweep`]
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def measure(folder: str, *arguments: object) -> dict[str, float]:
    """Runs a command, and reads the kernel's high-water marks while it does. Linux only."""
    command = [sys.executable, "-m", "thinktrim", *map(str, arguments)]
    started, peaks = time.monotonic(), dict[int, float]()
    process = psutil.Popen(command, cwd=folder, stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, OSError):
            for each in (process, *process.children()):
                if peak := re.search(
                    r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text()
                ):
                    peaks[each.pid] = round(int(peak[1]) / 2**20, 3)
            cpu_seconds = sum(process.cpu_times()[:2])
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "peak_gib": peaks.pop(process.pid),
        "largest_child_gib": max(peaks.values(), default=0),
    }


def main() -> None:
    from benchmarks.random_models import make_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=600)
    arguments, flags = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        model = make_model(Path(scratch, "tiny"), style="r1")
        sweep = ["sweep", "--model", model, "--data", "demo", "--budgets", 10, 20, "--every", 20]
        figures = {
            count: measure(scratch, *sweep, *flags, "--limit", count, "--out", count)
            for count in (arguments.problems, 10 * arguments.problems)
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
