"""Grade responses: exactly and at once where possible, otherwise in a worker under limits."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from queue import LifoQueue
from threading import Lock
from typing import NoReturn, Self

from thinktrim.grading.answers import final_answer
from thinktrim.grading.comparison import Comparison
from thinktrim.grading.sandbox import Sandbox

LONGEST_ANSWER = 1_000  # characters; past this, only the gold's very text is accepted


@dataclass(frozen=True)
class Verdict:
    correct: bool
    timed_out: bool = False  # the comparison ran into the time or memory limit


class Grader:
    """A thread-safe grader. Its workers start when an answer first needs algebra."""

    def __init__(
        self,
        *,
        cpu_seconds: float = 3.0,
        memory_bytes: int = 2**30,
        workers: int | None = None,
        cache_size: int = 2**16,
    ) -> None:
        workers = workers or max(1, min(4, (os.cpu_count() or 1) // 2))
        self._sandboxes = [Sandbox(cpu_seconds, memory_bytes) for _ in range(workers)]
        self._idle: LifoQueue[Sandbox] = LifoQueue()  # the warmest worker goes first
        for sandbox in self._sandboxes:
            self._idle.put(sandbox)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="grader")
        # Futures are cached too, so a repeat never queues behind its own first copy.
        self._cached_compare = lru_cache(cache_size)(self._compare)
        self._cache_lock = Lock()

    def grade(self, pairs: Iterable[tuple[str, str]]) -> list[Verdict]:
        """Return a verdict for each (response, gold) pair, in order."""
        verdicts = [self._judge(response, gold) for response, gold in pairs]
        return [each.result() if isinstance(each, Future) else each for each in verdicts]

    def close(self) -> None:
        """Stop the workers, without waiting for answers that they still hold."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for sandbox in self._sandboxes:
            sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _judge(self, response: str, gold: str) -> Verdict | Future[Verdict]:
        if response == gold and gold.strip():
            return Verdict(True)
        if (answer := final_answer(response)) is None:
            return Verdict(False)
        if answer == gold.strip() or max(len(answer), len(gold)) > LONGEST_ANSWER:
            return Verdict(answer == gold.strip())
        with self._cache_lock:
            return self._cached_compare(answer, gold)

    def _compare(self, answer: str, gold: str) -> Verdict | Future[Verdict]:
        try:
            return Verdict(Comparison(_defer).accepts(answer, gold))
        except _NeedsAlgebra:
            return self._threads.submit(self._compare_in_worker, answer, gold)

    def _compare_in_worker(self, answer: str, gold: str) -> Verdict:
        sandbox = self._idle.get()
        try:
            accepted = sandbox.accepts(answer, gold)
        finally:
            self._idle.put(sandbox)
        return Verdict(bool(accepted), timed_out=accepted is None)


class _NeedsAlgebra(Exception):
    pass


def _defer(answer: str, gold: str) -> NoReturn:
    raise _NeedsAlgebra
