"""The worker process: reads [answer, gold] lines, and replies to each with a verdict.

It ends when its input closes, so it cannot outlive its parent by more than one time limit.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

from thinktrim.grading.algebra import equivalent, forbid_eval
from thinktrim.grading.comparison import Comparison


def serve(cpu_seconds: float, memory_bytes: int) -> None:
    logging.disable()  # math-verify warns that its own time limit is off
    forbid_eval()
    comparison = Comparison(equivalent)
    # Pay for the parser's tables and sympy's lazy imports before any clock runs.
    comparison.accepts(r"\frac{\sin(2x)}{\sqrt{4}}", r"\sin(x)\cos(x)")
    with suppress(ValueError):  # macOS refuses, as does a host whose limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # Left unhandled, SIGPROF kills the process, even in the middle of a call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    print("ready", flush=True)
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            reply = "right" if comparison.accepts(*json.loads(request)) else "wrong"
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)
        except Exception:  # sympy raises all sorts on nonsense
            reply = "wrong"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if the parent has gone
    serve(float(sys.argv[1]), int(sys.argv[2]))
