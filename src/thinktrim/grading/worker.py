"""The worker process: reads [answer, gold] lines, and replies true, false, or null for a limit.

It ends when its input closes, so it cannot outlive its parent by more than one time limit.
"""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

from thinktrim.grading.algebra import equivalent, forbid_eval
from thinktrim.grading.comparison import Comparison

COMPARISON = Comparison(equivalent)


def main(cpu_seconds: float, memory_bytes: int) -> None:
    logging.disable()  # math-verify warns that its own time limit is off
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if the parent has gone
    forbid_eval()
    # Pay for the parser's tables and sympy's lazy imports before any clock runs.
    COMPARISON.accepts(r"\frac{\sin(2x)}{\sqrt{4}}", r"\sin(x)\cos(x)")
    print("ready", flush=True)
    # A fork does the work, so replacing one that hit a limit takes milliseconds, not seconds.
    while os.fork():
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGPROF:
            return
        print("null", flush=True)
    serve(cpu_seconds, memory_bytes)


def serve(cpu_seconds: float, memory_bytes: int) -> None:
    with suppress(ValueError):  # macOS refuses, as does a host whose limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # Left unhandled, SIGPROF kills the process, even in the middle of a call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            accepted = COMPARISON.accepts(*json.loads(request))
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)
        except Exception:  # sympy raises all sorts on nonsense
            accepted = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(accepted), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
