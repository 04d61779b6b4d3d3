"""What the policies learn from, and how it is read from a sweep."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from thinktrim.configs.fit import CONFIDENCE, TargetConfig
from thinktrim.errors import UserError
from thinktrim.metrics import by_problem
from thinktrim.regressor.dynamic import Vector
from thinktrim.store.checkpoints import TRACE, agreeing
from thinktrim.store.folders import RunFolder
from thinktrim.store.reference import full_thinking, importance_of
from thinktrim.store.rollouts import Shards
from thinktrim.tasks.judge import Judge

type Outcomes = tuple[np.ndarray, np.ndarray]  # accuracy and tokens, with a row a problem


@dataclass(frozen=True)
class Curves:
    """A row a problem, and a column a budget, smallest first."""

    problem_ids: np.ndarray
    splits: np.ndarray
    states: np.ndarray
    budgets: list[int]
    accuracy: np.ndarray
    tokens: np.ndarray
    baselines: dict[str, Outcomes] = field(default_factory=dict)
    importance: np.ndarray | None = None  # see `importance_weights`
    reference: Outcomes | None = None  # what the promise is made against, if not the last column
    confidence: float = CONFIDENCE

    @property
    def base(self) -> Outcomes:
        return self.reference or (self.accuracy[:, -1], self.tokens[:, -1])


@dataclass(frozen=True)
class Unmodified:
    """The model without the adapter that was swept: the adapter and policy are set against it."""

    sweep: RunFolder
    confidence: float  # higher where the adapter was the best of several

    def as_reference(self, curves: Curves) -> Curves:
        scores = full_thinking(self.sweep).loc[curves.problem_ids]
        return replace(
            curves,
            reference=(scores["accuracy"].to_numpy(), scores["tokens"].to_numpy()),
            importance=scores["importance"].to_numpy() if "importance" in scores else None,
            confidence=self.confidence,
        )


@dataclass(frozen=True)
class Traces:
    """The full-length traces, and the checkpoints at which they could have been stopped."""

    # `problem_id`, `sample`, `problem` (its row in the curves), `correct` and `total_tokens`
    full: pd.DataFrame
    # In order: `trace` (its row above), `position`, what stopping there gives (`prediction`,
    # `agrees`, `correct`, `total_tokens`), `trial_tokens`, and any columns of confidence
    checkpoints: pd.DataFrame
    every: int
    forced: bool = True
    trials: bool = True  # false where an answer is a whole reply, which is too dear to throw away
    vectors: np.ndarray | None = None  # one for each checkpoint
    reads: Vector | None = None

    def of_trace(self, name: str) -> np.ndarray:
        """A column of `full`, for each checkpoint."""
        return self.full[name].to_numpy()[self.checkpoints["trace"].to_numpy()]


def read_sweep(folder: RunFolder, target: TargetConfig) -> tuple[Curves, Traces]:
    shards = Shards(folder)
    wanted = [
        "budget",
        "split",
        "correct",
        "prediction",
        "thinking_tokens",
        "total_tokens",
        "ended",
    ]
    rollouts, budgets, stops = shards.rollouts([*TRACE, *wanted]), shards.budgets, shards.stops()
    if target.gold and rollouts["correct"].isna().any():
        raise UserError(f"{folder.path} has problems with no answer; add --no-gold.")
    full = rollouts[rollouts["budget"] == budgets[-1]].reset_index(drop=True)
    first = stops[stops["position"] == 0].drop_duplicates("problem_id")
    task, baselines = shards.task, shards.baselines()

    with Judge(task) as judge:
        if not target.gold:
            for rows in (stops, rollouts, *baselines.values(), full):
                rows["correct"] = np.nan
        checkpoints = label_checkpoints(judge, full, stops)
        if not target.gold:
            checkpoints["correct"] = checkpoints["agrees"]
            for rows in (rollouts, *baselines.values(), full):
                rows["correct"] = agreeing(judge, rows, full)
    if target.reply == "full" and task.is_short:
        # Only an estimate, for the choice among policies: the answers stay as they are.
        finished = full[full["ended"] == "finished"]
        reply = int(np.nan_to_num((finished["total_tokens"] - finished["thinking_tokens"]).mean()))
        checkpoints["total_tokens"] += reply
        for rows in (rollouts, *baselines.values(), full):
            rows["total_tokens"] += reply * (rows["ended"] == "budget")
        baselines.pop("answer-only", None)

    by_budget = (
        rollouts.groupby(["problem_id", "budget"])[["correct", "total_tokens"]]
        .mean()
        .astype(np.float32)
    )
    curves = Curves(
        first["problem_id"].to_numpy(),
        full.groupby("problem_id")["split"].first().to_numpy(),
        shards.vectors(first.index.to_numpy()),
        budgets,
        by_budget["correct"].unstack().to_numpy(),
        by_budget["total_tokens"].unstack().to_numpy(),
        {name: _by_problem(rows) for name, rows in baselines.items()},
        importance_of(full),
    )
    full["problem"] = curves.problem_ids.searchsorted(full["problem_id"])
    forced = folder.settings["control"] == "forced"
    traces = Traces(full, checkpoints, folder.settings["every"], forced, task.is_short)
    if not target.states:
        return curves, traces
    reads: Vector = "window" if "window" in shards.signals else "state"
    vectors = shards.vectors(checkpoints.index.to_numpy(), reads)
    return curves, replace(traces, vectors=vectors, reads=reads)


def label_checkpoints(judge: Judge, full: pd.DataFrame, stops: pd.DataFrame) -> pd.DataFrame:
    """`Traces.checkpoints`, with the index that they have in `stops`."""
    rows = stops.assign(trace=_trace_of(stops, full))
    # At the limit the thinking ends anyway, so there is nothing to decide.
    limits = full["budget"].to_numpy()[rows["trace"]]
    rows = rows[(rows["position"] > 0) & (rows["position"] < limits)].copy()
    rows["agrees"] = agreeing(judge, rows, full).astype(bool)
    rows["trial_tokens"] = rows["total_tokens"] - rows["position"]
    return rows


def _trace_of(rows: pd.DataFrame, full: pd.DataFrame) -> np.ndarray:
    return pd.MultiIndex.from_frame(full[TRACE]).get_indexer(pd.MultiIndex.from_frame(rows[TRACE]))


def _by_problem(rollouts: pd.DataFrame) -> Outcomes:
    accuracy, tokens = by_problem(rollouts).to_numpy().T
    return accuracy, tokens
