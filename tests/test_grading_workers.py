"""The grader's limits, threads and processes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from thinktrim.grading import Grader, Verdict

TOWER = (r"\boxed{7^{7^{7^{7}}}}", "3")
RADICAL = (r"\boxed{\sqrt{12}}", r"2\sqrt3")


def workers(parent=None):
    """The workers and their forks, with each fork after its worker."""
    children = filter(alive, psutil.Process(parent).children(recursive=True))
    return [child for child in children if "thinktrim.grading.worker" in child.cmdline()]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def test_plain_answers_need_neither_sympy_nor_a_worker():
    script = r"""
import sys, psutil
from thinktrim.grading import Grader
verdicts = Grader().grade([(r"\boxed{1,200}", "1200"), (r"\boxed{7}", "(1, 2)"), ("1/2", "3")])
print([each.correct for each in verdicts], "sympy" in sys.modules, psutil.Process().children())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "[True, False, False] False []\n"


def test_one_grader_outlives_a_time_out_a_stall_and_a_killed_worker():
    # The limit is far below the worker's start-up time, which must not count.
    with Grader(cpu_seconds=0.5, workers=1) as grader, ThreadPoolExecutor(4) as threads:
        batches = threads.map(grader.grade, [[TOWER, RADICAL, ("4", "5")]] * 4)
        expected = [Verdict(False, timed_out=True), Verdict(True), Verdict(False)]
        assert list(batches) == [expected] * 4

        _, worker = before = workers()
        assert grader.grade([TOWER]) == [Verdict(False, timed_out=True)]
        assert workers() == before  # the repeat came from the cache

        worker.suspend()  # as on a busy machine: time passes, but no CPU time
        stalled = threads.submit(grader.grade, [(r"\sqrt{18}", r"3\sqrt2")])
        time.sleep(0.7)
        worker.resume()
        assert stalled.result() == [Verdict(True)]

        worker.kill()
        assert grader.grade([(r"\sqrt{20}", r"2\sqrt5")]) == [Verdict(True)]
    assert not workers()


def test_closing_does_not_wait_for_a_slow_answer():
    grader = Grader(cpu_seconds=600)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(grader.grade, [TOWER])
        wait_until(workers)
        grader.close()
        with pytest.raises(RuntimeError):
            slow.result(timeout=30)
    assert not workers()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the limits of another process")
def test_a_worker_is_capped_in_memory_and_dies_with_a_killed_parent():
    script = f"""
from thinktrim.grading import Grader
grader = Grader(cpu_seconds=1, memory_bytes=2**29)
print(grader.grade([{RADICAL!r}])[0].correct, flush=True)
grader.grade([{TOWER!r}])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"True\n"
        processes = workers(parent.pid)
        assert processes[-1].rlimit(psutil.RLIMIT_AS) == (2**29, 2**29)
        parent.kill()
    wait_until(lambda: not any(map(alive, processes)))


def test_text_is_never_run_as_code(tmp_path):
    script = r"""
import sys, sympy
from thinktrim.grading.algebra import equivalent, forbid_eval
forbid_eval()
code = "open('marker', 'w')"
for shape in ["#", r"\text{#}", r"\operatorname{#}(1)", r"\variable{#}", "x_{#}", "f(#)"]:
    assert not equivalent(shape.replace("#", code), "x")
try:
    sympy.sympify(code)
except ValueError:
    print("refused")
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "refused\n"
    assert list(tmp_path.iterdir()) == []
