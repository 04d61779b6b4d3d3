"""Generates what a run folder still lacks, grading and saving beside the engine as it goes."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from thinktrim.configs.model import DrawConfig, Sampling
from thinktrim.engines import Job, Request, StopRule, run_jobs
from thinktrim.files import digest
from thinktrim.folders import RunFolder
from thinktrim.grading import Grader
from thinktrim.grading.boxes import last_box
from thinktrim.model import Model
from thinktrim.problems import Problem
from thinktrim.rollouts import Row, Shards
from thinktrim.thinking import Solution

log = logging.getLogger(__name__)

SHARD_SECONDS = 15  # the most finished work that a kill can cost
SHARD_TASKS = 512


@dataclass(frozen=True)
class Task:
    problem: Problem
    sample: int
    seed: int


@dataclass(frozen=True)
class Stop:
    """A state, and the solution that comes of stopping to think there."""

    position: int
    state: np.ndarray
    solution: Solution | None


@dataclass(frozen=True)
class Outcome:
    task: Task
    solutions: dict[int, Solution]  # by budget
    stops: list[Stop] = field(default_factory=list)


def run_settings(
    model: Model, problems: Sequence[Problem], sampling: Sampling, draws: DrawConfig
) -> dict[str, Any]:
    """What decides the results of any generating stage. Engine and batch size do not."""
    return {
        "model_weights": model.identity.weights,
        "adapter_weights": model.identity.adapter_weights,
        "style": model.identity.style,
        "data": describe_data(problems),
        **asdict(sampling),
        "samples": draws.samples,
        "seed": draws.seed,
    }


def describe_data(problems: Sequence[Problem]) -> str:
    content = repr(sorted((p.id, p.answer or "", p.difficulty or "") for p in problems))
    return f"{len(problems)} problems ({digest(content.encode())})"


def generate(
    folder: RunFolder,
    model: Model,
    problems: Sequence[Problem],
    job: Callable[[Task], Job[Outcome]],
    rule: StopRule | None = None,
) -> None:
    samples, seed = folder.settings["samples"], folder.settings["seed"]
    shards = Shards(folder)
    shards.save_problems(problems)
    folder.record(model=asdict(model.identity), tasks=len(problems) * samples)
    finished = shards.recover()
    # Seeded by the problem and not its place, so every stage and every resume draws alike.
    tasks = [
        Task(problem, sample, _seed(seed, problem.id, sample))
        for problem in problems
        for sample in range(samples)
        if (problem.id, sample) not in finished
    ]
    if not tasks:
        return

    engine = model.engine
    engine.use_rule(rule)
    folder.record(engine=engine.name, device=engine.device_name)
    bar = tqdm(
        desc=folder.settings.get("type", folder.stage),
        initial=len(finished),
        total=len(finished) + len(tasks),
        unit=" solutions",
        smoothing=0,  # solutions come in bursts, so only the overall rate predicts the time left
        mininterval=1,
    )
    with bar, Recorder(shards, model) as recorder:
        for outcome in run_jobs(engine, map(job, tasks), recorder.after_step):
            recorder.add(outcome)
            bar.update()
    engine.use_rule(None)


def _seed(*parts: object) -> int:
    return int(digest(repr(parts).encode())[:14], 16)


class Recorder:
    """Turns outcomes into shards on its own thread, and saves the rest however the run ends."""

    def __init__(self, shards: Shards, model: Model) -> None:
        self.shards, self.prompter = shards, model.prompter
        self.grader, self.thread = Grader(), ThreadPoolExecutor(1)
        self.pending: list[Outcome] = []
        self.saving: Future[None] | None = None
        self.saved_at = self.counted_at = time.monotonic()
        self.tokens = self.timeouts = 0

    def add(self, outcome: Outcome) -> None:
        for solution in outcome.solutions.values():
            solution.trunk.cache = solution.trunk.parent = None
        self.pending.append(outcome)

    def after_step(self, finished: list[Request]) -> None:
        self.tokens += sum(len(request.ids) for request in finished)
        if len(self.pending) >= SHARD_TASKS or time.monotonic() - self.saved_at > SHARD_SECONDS:
            self._hand_over()

    def _hand_over(self) -> None:
        if self.saving is not None:
            self.saving.result()  # a full disk stops the run here
        self.saving = self.thread.submit(self._save, self.pending, self.tokens)
        self.pending, self.tokens, self.saved_at = [], 0, time.monotonic()

    def _save(self, outcomes: list[Outcome], tokens: int) -> None:
        rollouts, states, answers = [], [], {}
        for outcome in outcomes:
            problem = outcome.task.problem
            key = {"problem_id": problem.id, "sample": outcome.task.sample}
            answers[problem.id] = problem.answer
            about = {"split": problem.split, "difficulty": problem.difficulty}
            for budget, solution in outcome.solutions.items():
                rollouts.append(key | about | {"budget": budget} | self._describe(solution))
            for stop in outcome.stops:
                states.append(key | {"position": stop.position, "state": stop.state})
                if stop.solution is not None:
                    states[-1] |= self._describe(stop.solution, stop.position)
        self.timeouts += grade_rows(self.grader, rollouts + states, answers)
        if outcomes:
            self.shards.write(rollouts, states)
        now = time.monotonic()
        self.shards.folder.add(seconds=now - self.counted_at, tokens=tokens)
        self.counted_at = now

    def _describe(self, solution: Solution, skipped: int = 0) -> Row:
        text = self.prompter.decode(solution.ids[skipped:])
        return {
            "text": text,
            "prediction": None if solution.ended == "cut off" else last_box(text),
            "thinking_tokens": solution.thinking_tokens,
            "total_tokens": solution.total_tokens,
            "ended": solution.ended,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.grader, self.thread:
            self._hand_over()
            assert self.saving is not None
            self.saving.result()
        if self.timeouts:
            log.warning("%d answers timed out in grading and count as wrong.", self.timeouts)


def grade_rows(grader: Grader, rows: list[Row], answers: dict[str, str | None]) -> int:
    """Sets `correct` on each row that has a text and a gold. Returns how many timed out."""
    gradable = [
        (row, gold)
        for row in rows
        if row.get("text") is not None and (gold := answers[row["problem_id"]]) is not None
    ]
    # Thinking that was cut off has no answer, whatever it boxed on the way.
    pairs = (("" if row.get("ended") == "cut off" else row["text"], gold) for row, gold in gradable)
    verdicts = grader.grade(pairs)
    for (row, _), verdict in zip(gradable, verdicts, strict=True):
        row.update(correct=verdict.correct, timed_out=verdict.timed_out)
    return sum(verdict.timed_out for verdict in verdicts)
