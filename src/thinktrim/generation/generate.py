"""Generates what a run folder still lacks. However many engines work, only this process writes."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from tqdm import tqdm

from thinktrim.configs.model import DrawConfig, Sampling
from thinktrim.configs.sweep import longest_reply
from thinktrim.data.problems import Problem, split_of
from thinktrim.engines import Job, StopRule
from thinktrim.generation.jobs import Method, Outcome, WorkItem
from thinktrim.generation.runtime import Runtime
from thinktrim.generation.workers.shipping import pack
from thinktrim.generation.workers.solver import Solver
from thinktrim.generation.workers.tabulation import Batch
from thinktrim.models.model import Model
from thinktrim.store.files import digest
from thinktrim.store.folders import UNRECORDED_SETTINGS, RunFolder, predates
from thinktrim.store.rollouts import Shards

log = logging.getLogger(__name__)

SHARD_SECONDS = 15  # the most finished work that a kill can cost
SHARD_ITEMS = 512
# An engine starts about this many solutions together, and the quickest of them foretell nothing.
FIRST_WAVE = {"vllm": 512, "transformers": 32, "endpoint": 256}


def run_settings(
    model: Model, problems: Sequence[Problem], sampling: Sampling, draws: DrawConfig
) -> dict[str, Any]:
    """What decides the results of any generating stage. Engine and batch size do not."""
    # A server's weights cannot be read, and may be a quantized copy of any that are here.
    served = model.config.endpoint and f"of a server's {model.identity.short_name}"
    return {
        "model_weights": served or model.identity.weights,
        "adapter_weights": model.identity.adapter_weights,
        **model.identity.prompting,
        **model.task.settings,
        "data": describe_data(problems),
        **asdict(sampling),
        "samples": draws.samples,
        "seed": draws.seed,
    }


def reply_limit(path: Path, stage: str, budget: int) -> int:
    """For the run at `path`. One that began with a shorter limit is finished with it."""
    if predates(path, stage, "reply_tokens"):
        return UNRECORDED_SETTINGS["reply_tokens"]
    return longest_reply(budget)


def describe_data(problems: Sequence[Problem]) -> str:
    def row(problem: Problem) -> tuple[str, ...]:
        # The id stands for a split that follows from the text, as it does in stored runs.
        marked = () if problem.split == split_of(problem.text) else (problem.split,)
        return problem.id, problem.answer or "", problem.difficulty or "", *marked

    content = repr(sorted(map(row, problems)))
    return f"{len(problems)} problems ({digest(content.encode())})"


def generate(
    folder: RunFolder,
    runtime: Runtime,
    problems: Sequence[Problem],
    job: Callable[[WorkItem], Job[Outcome]],
    rule: StopRule | None = None,
    *,
    requests_an_item: int = 1,
) -> None:
    """`requests_an_item` is how many long requests a job runs side by side."""
    samples, seed = folder.settings["samples"], folder.settings["seed"]
    model, shards = runtime.model, Shards(folder)
    shards.save_problems(problems)
    folder.record(model=asdict(model.identity), tasks=len(problems) * samples)
    finished = shards.recover()
    # Seeded by the problem and not its place, so every stage and every resume draws alike.
    items = [
        WorkItem(problem, sample, _seed(seed, problem.id, sample))
        for problem in problems
        for sample in range(samples)
        if (problem.id, sample) not in finished
    ]
    if not items:
        return

    method, pool = Method(job, rule), runtime.pool(len(items) * requests_an_item)
    recorder = Recorder(shards, len(finished))
    if pool is None:
        with recorder, Solver(model, runtime.engine) as solver:
            recorder.start(solver.engine.name, solver.engine.device_name, engines=1)
            solver.solve(method, items, recorder.add, idle=recorder.save_if_due)
        return
    try:
        with recorder:
            for engine, batches in pool.solve(pack(method, model), items):
                recorder.start(*engine, engines=len(pool.workers))
                for batch in batches:
                    recorder.add(batch)
                recorder.save_if_due()
    except BaseException:
        runtime.close()  # its workers still hold items
        raise


def _seed(*parts: object) -> int:
    return int(digest(repr(parts).encode())[:14], 16)


class Recorder:
    """Gathers batches into shards, and saves the rest however the run ends."""

    def __init__(self, shards: Shards, finished: int) -> None:
        self.shards, self.folder, self.finished = shards, shards.folder, finished
        self.bar: tqdm | None = None
        self.pending: list[Batch] = []
        self.timeouts = 0

    def start(self, engine: str, device: str, engines: int) -> None:
        """The clock runs from the first time that an engine is ready."""
        if self.bar is not None:
            return
        self.folder.record(engine=engine, device=device, engines=engines)
        self.saved_at, items = time.monotonic(), self.folder.facts["tasks"]
        first_wave = min(FIRST_WAVE[engine] * engines, (items - self.finished) // 2)
        self.foretells_at = self.finished + first_wave
        self.bar = tqdm(
            desc=self.folder.settings.get("type", self.folder.stage),
            initial=self.finished,
            total=items,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]",
            unit=" solutions",
            smoothing=0,  # solutions come in bursts, so only the overall rate tells the time left
            mininterval=1,
        )

    def add(self, batch: Batch) -> None:
        assert self.bar is not None
        self.pending.append(batch)
        if self.bar.n + len(batch.keys) >= self.foretells_at:
            self.bar.bar_format = None  # tqdm's own, which has the time left
        self.bar.update(len(batch.keys))
        self.timeouts += batch.timeouts
        self.save_if_due()

    def save_if_due(self) -> None:
        items = sum(len(batch.keys) for batch in self.pending)
        if items >= SHARD_ITEMS or time.monotonic() - self.saved_at > SHARD_SECONDS:
            self._save()

    def _save(self) -> None:
        batches, self.pending = self.pending, []
        if batches:
            kinds = batches[0].tables
            self.shards.write(**{k: pa.concat_tables(b.tables[k] for b in batches) for k in kinds})
        before, self.saved_at = self.saved_at, time.monotonic()
        self.folder.add(seconds=self.saved_at - before, tokens=sum(b.tokens for b in batches))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            with self.bar:
                self._save()
        if self.timeouts:
            log.warning(
                "%d answers could not be graded, and count as wrong. `thinktrim grade` grades a"
                " run again without generating.",
                self.timeouts,
            )
