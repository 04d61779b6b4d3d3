"""Deals tasks out to several workers, and takes them back from any that is lost."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from math import ceil
from typing import Protocol

from thinktrim.errors import UserError
from thinktrim.generation.jobs import Key, Task
from thinktrim.generation.workers.tabulation import Batch
from thinktrim.generation.workers.worker import Call, EngineNames, Reply

log = logging.getLogger(__name__)

LATE_SECONDS = 30  # after the first engine is up, a share is kept this long for those still to come


class WorkerLost(Exception):
    """A worker has died and will not come back."""


class Line(Protocol):
    """The driver's end of a worker."""

    def call(self, call: Call) -> Reply:
        """Raises `WorkerLost` when no reply can come."""

    def close(self) -> None: ...


class Crew:
    def __init__(
        self, lines: Sequence[Line], after_closing: Callable[[], None] = lambda: None
    ) -> None:
        # A thread for each keeps its calls in order.
        self.lines = {line: ThreadPoolExecutor(1) for line in lines}
        self.after_closing = after_closing

    def solve(
        self, method: bytes, tasks: Iterable[Task]
    ) -> Iterator[tuple[EngineNames, list[Batch]]]:
        """Yields what each started engine has finished since. Each task comes exactly once."""
        deal = Deal(tasks, self.lines)
        calls: dict[Future[Reply], Line] = {}

        def send(line: Line, call: Call) -> None:
            calls[self.lines[line].submit(line.call, call)] = line

        for line in self.lines:
            send(line, Call(method, []))
        while deal.unfinished:
            for answered in wait(calls, return_when=FIRST_COMPLETED).done:
                line = calls.pop(answered)
                try:
                    reply = answered.result()
                except WorkerLost as lost:
                    self._go_on_without(line, lost)
                    deal.dismiss(line)
                    continue
                deal.settle(line, (key for batch in reply.batches for key in batch.keys))
                if reply.engine is not None:
                    yield reply.engine, reply.batches
                if reply.error is not None:
                    raise reply.error
                if reply.has_method:
                    send(line, Call(None, deal.lend(line, reply.wanted)))
                else:
                    log.warning("A worker died; its problems are dealt again while it restarts.")
                    deal.take_back(line)
                    send(line, Call(method, []))

    def _go_on_without(self, line: Line, lost: WorkerLost) -> None:
        self.lines.pop(line).shutdown()
        line.close()
        if not self.lines:
            raise UserError(
                f"Every worker has died (the last: {lost}); if memory ran out, lower --replicas or"
                " --batch-size, and run the same command again; finished work is kept."
            )
        log.warning("A worker died (%s); the others take over its problems.", lost)

    def close(self) -> None:
        with ThreadPoolExecutor() as closing:  # each takes a while to give back its GPU's memory
            list(closing.map(lambda line: line.close(), self.lines))
        for thread in self.lines.values():
            thread.shutdown(cancel_futures=True)
        self.after_closing()


class Deal:
    """Who holds which task. None holds more than an even share of what is unfinished."""

    def __init__(self, tasks: Iterable[Task], lines: Iterable[Line]) -> None:
        self.waiting = deque(tasks)
        self.held: dict[Line, dict[Key, Task]] = {line: {} for line in lines}
        self.first_asked: dict[Line, float] = {}

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + sum(map(len, self.held.values()))

    def lend(self, line: Line, wanted: int) -> list[Task]:
        if wanted <= 0:
            return []
        self.first_asked.setdefault(line, now := time.monotonic())
        late = now - min(self.first_asked.values()) > LATE_SECONDS
        share = ceil(self.unfinished / len(self.first_asked if late else self.held))
        number = min(wanted, share - len(self.held[line]), len(self.waiting))
        tasks = [self.waiting.popleft() for _ in range(number)]
        self.held[line] |= {task.key: task for task in tasks}
        return tasks

    def settle(self, line: Line, finished: Iterable[Key]) -> None:
        for key in finished:
            del self.held[line][key]

    def take_back(self, line: Line) -> None:
        self.waiting.extendleft(self.held[line].values())
        self.held[line] = {}
        self.first_asked.pop(line, None)

    def dismiss(self, line: Line) -> None:
        self.take_back(line)
        del self.held[line]
