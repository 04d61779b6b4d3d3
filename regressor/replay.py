"""What a stopping rule would have done on a sweep's traces, at every threshold at once."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from thinktrim.regressor.labels import Outcomes, Traces

NEVER = -1


@dataclass(frozen=True)
class Replay:
    """A row a trace, and a column a threshold."""

    traces: Traces
    stops: np.ndarray  # the checkpoint that ends the thinking, or NEVER
    trial_tokens: np.ndarray  # of the trials before it

    @classmethod
    def of(
        cls, traces: Traces, risks: np.ndarray, thresholds: np.ndarray, *, trials: bool = True
    ) -> "Replay":
        """Stops at the first checkpoint whose risk is at most the threshold; those rise.

        A checkpoint with an infinite risk has no trial. Without `trials`, none is charged.
        """
        trace, count = traces.checkpoints["trace"].to_numpy(), len(traces.full)
        lowest = pd.Series(risks).groupby(trace).cummin().to_numpy()
        stopping_from = np.zeros((count, len(thresholds) + 1), int)
        np.add.at(stopping_from, (trace, thresholds.searchsorted(lowest)), 1)
        passed = stopping_from[:, :0:-1].cumsum(1)[:, ::-1]

        first = trace.searchsorted(np.arange(count + 1))[:, None]
        reached = first[:-1] + passed
        costs = traces.checkpoints["trial_tokens"].to_numpy() * (np.isfinite(risks) & trials)
        paid = np.concatenate([[0], costs.cumsum()])
        return cls(
            traces, np.where(reached < first[1:], reached, NEVER), paid[reached] - paid[first[:-1]]
        )

    def _taken(self, name: str, never: np.ndarray | float) -> np.ndarray:
        values = np.append(self.traces.checkpoints[name].to_numpy(float), np.nan)
        return np.where(self.stops == NEVER, never, values[self.stops])

    def outcomes(self) -> Outcomes:
        full = self.traces.full
        right, tokens = (
            self._taken(name, full[[name]].to_numpy(float)) for name in ("correct", "total_tokens")
        )
        right, tokens = (
            pd.DataFrame(values).groupby(full["problem"].to_numpy()).mean().to_numpy()
            for values in (right, tokens + self.trial_tokens)
        )
        return right, tokens

    def decisions(self, threshold: int | None) -> pd.DataFrame:
        """Each trace's `position`, or none, and `trial_tokens`, at the threshold of this index."""
        rows = self.traces.full[["problem_id", "sample"]].assign(position=np.nan, trial_tokens=0)
        if threshold is not None:
            rows["position"] = self._taken("position", np.nan)[:, threshold]
            rows["trial_tokens"] = self.trial_tokens[:, threshold]
        return rows.astype({"position": "Int32", "trial_tokens": "int32"})
