"""What an engine does, and the loop that keeps one busy."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from thinktrim.configs.model import Sampling

if TYPE_CHECKING:
    import numpy as np
    import torch


@dataclass(frozen=True)
class Signals:
    """The hidden states and token scores that an engine recorded for a request."""

    # At 0, `states_every`, ... tokens: the last layer's state, and the middle layer's mean state
    # over the tokens since the checkpoint before.
    states: list[np.ndarray] = field(default_factory=list)
    windows: list[np.ndarray] = field(default_factory=list)
    # For each token of a forced answer, from the opening one: its log-probability and its entropy.
    token_scores: list[list[float]] = field(default_factory=list)
    margin: float | None = None  # the stop rule's, if that is what closed the thinking


@dataclass(eq=False)
class Request:
    """A prompt to continue. The engine fills in `ids` and `signals`.

    A request that is made with `ids` goes on from them, and its limits count them too.
    """

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int  # with a position, it fixes the random numbers for that token in any batch
    budget: int | None = None  # thinking still open after this many tokens is closed in place
    effort: float = 0  # passed to the stop rule's `at`; infinity turns the rule off
    answering: bool = False  # the prompt is a prefix of its parent, then text to force an answer
    states_every: int | None = None  # with a stop rule, this must be the rule's `every`
    until: Callable[[list[int]], bool] | None = None  # asked after each token whether to stop
    forkable: bool = False  # later requests may name this one as their parent
    parent: Request | None = None  # a finished request that this prompt shares a beginning with
    inherited: int = 0  # it begins with at least this many of its parent's tokens, prompt included
    likely_tokens: int | None = None  # the usual length, where it is known to be under the limit
    seeded: bool = True  # false where nobody chose the seed: vLLM's server is quicker without one

    ids: list[int] = field(default_factory=list)  # an end token included
    signals: Signals = field(default_factory=Signals)
    cache: Any = None  # the engine's, such as a KV cache, for requests that name this as parent

    def __post_init__(self) -> None:
        self.given = len(self.ids)

    @property
    def states(self) -> list[np.ndarray]:
        return self.signals.states

    def add(self, token: int, ends: frozenset[int]) -> bool:
        """Takes the next token, and says whether that was the last."""
        self.ids.append(token)
        stopped = self.until is not None and self.until(self.ids)
        return stopped or token in ends or len(self.ids) >= self.max_tokens


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences begin with in common."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


class StopRule(Protocol):
    """Says, every so many tokens, which rows should close their thinking and answer."""

    @property
    def every(self) -> int: ...

    def __call__(
        self, states: torch.Tensor, windows: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """A margin for each row. A row closes its thinking if that is at least 0."""

    def at(self, effort: float) -> StopRule:
        """The same rule, slower to stop at an effort above 0 and quicker below."""

    def to(self, device: torch.device) -> StopRule: ...


class Engine(Protocol):
    name: str
    device_name: str

    def has_room(self) -> bool:
        """Whether another request would raise its throughput."""

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Request]:
        """Takes the running requests a token or a few further, and returns those that finished."""

    def use_rule(self, rule: StopRule | None) -> None:
        """While a rule is set, it may end the thinking of any request that has a budget."""

    def use_adapter(self, folder: Path | None) -> None:
        """Later requests use this adapter as it is on disk now, and no cache made before it."""

    def close(self) -> None: ...


# A job reads as straight-line code: it yields requests, and goes on when all of them have finished.
type Job[Result] = Generator[list[Request], None, Result]


def run_jobs[Result](
    engine: Engine,
    jobs: Iterable[Job[Result]],
    after_step: Callable[[list[Request]], None] = lambda _: None,
) -> Iterator[Result]:
    """Yields results as they come. A job starts once there is room, so none holds up the rest."""
    unstarted = iter(jobs)
    owners: dict[Request, Job[Result]] = {}
    awaited: dict[Job[Result], int] = {}

    def advance(job: Job[Result]) -> Iterator[Result]:
        try:
            while not (requests := next(job)):
                pass
        except StopIteration as returned:
            awaited.pop(job, None)
            yield returned.value
            return
        awaited[job] = len(requests)
        for request in requests:
            owners[request] = job
            engine.submit(request)

    while True:
        while engine.has_room() and (job := next(unstarted, None)):
            yield from advance(job)
        if not owners:
            return
        for request in (finished := engine.step()):
            job = owners.pop(request)
            awaited[job] -= 1
            if not awaited[job]:
                yield from advance(job)
        after_step(finished)


def together(jobs: Sequence[Job[Any]]) -> Job[list[Any]]:
    """Runs jobs side by side as one, and returns their results in order."""
    results: dict[int, Any] = {}
    while len(results) < len(jobs):
        requests = []
        for index, job in enumerate(jobs):
            try:
                requests += [] if index in results else next(job)
            except StopIteration as returned:
                results[index] = returned.value
        yield requests
    return [results[index] for index in range(len(jobs))]


def alone(request: Request) -> Job[None]:
    yield [request]


def complete(engine: Engine, requests: list[Request]) -> None:
    """Runs requests that need no follow-up."""
    for _ in run_jobs(engine, map(alone, requests)):
        pass
