"""A solver in another process. Its driver calls again and again, with tasks and for results."""

import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Self

from thinktrim.errors import UserError
from thinktrim.generation.jobs import Task
from thinktrim.generation.workers.shipping import Blueprint, unpack
from thinktrim.generation.workers.solver import Solver
from thinktrim.generation.workers.tabulation import Batch

CALL_SECONDS = 0.05
VLLM_BACKLOG = 128  # tasks kept at hand, so that room in the engine is filled at its next step

type EngineNames = tuple[str, str]  # its own and its device's


@dataclass(frozen=True)
class Call:
    method: bytes | None  # sent until the worker says that it has it
    tasks: list[Task]


@dataclass(frozen=True)
class Reply:
    has_method: bool  # false after a fault, which loses its tasks too
    engine: EngineNames | None = None  # once it has started
    wanted: int = 0
    batches: list[Batch] = field(default_factory=list)
    error: Exception | None = None


class Order:
    """A method, and its tasks and results. Unlike a generator, it may run dry and fill again."""

    def __init__(self, method: bytes) -> None:
        self.method, self.tasks, self.batches = method, deque[Task](), SimpleQueue[Batch]()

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
        self.order: Order | None = None
        self.filled = SimpleQueue[Order]()
        self.engine: EngineNames | None = None
        self.backlog = 0
        self.error: Exception | None = None

    def serve(self) -> None:
        try:
            model = self.blueprint.build()
            with Solver(model) as solver:
                self.engine = name, _ = solver.engine.name, solver.engine.device_name
                self.backlog = VLLM_BACKLOG if name == "vllm" else model.config.batch_size
                while True:
                    if (order := self.filled.get()).tasks:
                        solver.solve(unpack(order.method, model), order, order.batches.put)
        except Exception as error:
            self.error = _portable(error)

    def answer(self, call: Call) -> Reply:
        """A method begins a new order, and nothing that belongs to the last is sent any more."""
        if call.method is not None:
            self.order = Order(call.method)
        if (order := self.order) is None:
            return Reply(has_method=False)
        if call.tasks:
            order.tasks += call.tasks
            self.filled.put(order)
        time.sleep(CALL_SECONDS)
        error = self.error  # read first, so that what finished before it goes along
        batches = [order.batches.get() for _ in range(order.batches.qsize())]
        return Reply(True, self.engine, self.backlog - len(order.tasks), batches, error)


def _portable(error: Exception) -> Exception:
    """The same message in a class that is sure to unpickle, with the traceback as a note."""
    if type(error).__module__ != "builtins" and not isinstance(error, UserError):
        copy: Exception = RuntimeError(str(error) or repr(error))
    else:
        copy = error
    copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    return copy
