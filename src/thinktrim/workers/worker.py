"""A solver in another process. Its driver calls again and again, with tasks and for results."""

import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Self

from thinktrim.errors import UserError
from thinktrim.tasks import Task
from thinktrim.workers.shipping import Blueprint, unpack
from thinktrim.workers.solver import Solver
from thinktrim.workers.tabulation import Batch

CALL_SECONDS = 0.05
VLLM_BACKLOG = 128  # tasks kept at hand, so that room in the engine is filled at its next step

type EngineNames = tuple[str, str]  # its own and its device's


@dataclass(frozen=True)
class Call:
    number: int
    method: bytes | None  # sent until the worker says that it has it
    tasks: list[Task]


@dataclass(frozen=True)
class Reply:
    has_method: bool  # false after a restart, which loses its tasks too
    engine: EngineNames | None = None  # once it has started
    wanted: int = 0
    batches: list[Batch] = field(default_factory=list)
    error: Exception | None = None


class Inbox:
    """The tasks that wait for one method. Unlike a generator, it may run dry and fill again."""

    def __init__(self, method: bytes) -> None:
        self.method, self.tasks = method, deque[Task]()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Task:
        if not self.tasks:
            raise StopIteration
        return self.tasks.popleft()


class Worker:
    """`serve` takes up one thread for good, and `answer` is called on another."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.inbox: Inbox | None = None
        self.filled, self.outbox = SimpleQueue[Inbox](), SimpleQueue[Batch]()
        self.engine: EngineNames | None = None
        self.backlog = 0
        self.error: Exception | None = None
        self.last: tuple[int, Reply] | None = None

    def serve(self) -> None:
        try:
            model = self.blueprint.build()
            with Solver(model, self.outbox.put) as solver:
                self.engine = name, _ = solver.engine.name, solver.engine.device_name
                self.backlog = VLLM_BACKLOG if name == "vllm" else model.config.batch_size
                while True:
                    if (inbox := self.filled.get()).tasks:
                        solver.solve(unpack(inbox.method, model), inbox)
        except Exception as error:
            self.error = _portable(error)

    def answer(self, call: Call) -> Reply:
        """A call that is repeated, because its reply was lost, gets the same reply."""
        if self.last is None or self.last[0] != call.number:
            self.last = call.number, self._reply(call)
        return self.last[1]

    def _reply(self, call: Call) -> Reply:
        if call.method is not None:
            self.inbox = Inbox(call.method)
        if self.inbox is None:
            return Reply(has_method=False)
        if call.tasks:
            self.inbox.tasks += call.tasks
            self.filled.put(self.inbox)
        time.sleep(CALL_SECONDS)
        error = self.error  # read first, so that what finished before it goes along
        batches = [self.outbox.get() for _ in range(self.outbox.qsize())]
        return Reply(True, self.engine, self.backlog - len(self.inbox.tasks), batches, error)


def _portable(error: Exception) -> Exception:
    """The same message in a class that is sure to unpickle, with the traceback as a note."""
    if type(error).__module__ != "builtins" and not isinstance(error, UserError):
        copy: Exception = RuntimeError(str(error) or repr(error))
    else:
        copy = error
    copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    return copy
