"""A simulated sweep, for tests of fitting that need no model."""

import numpy as np
import pandas as pd

from thinktrim.regressor.labels import Curves, Traces

EVERY, TRIAL = 50, 8
BUDGETS = np.arange(1, 7) * EVERY


class Population:
    """Problems need more or less thinking, some are hopeless, and a guess is sometimes right.

    A state shows these things only through noise, and shows whether the answer has been reached.
    """

    def __init__(self, count, seed=0):
        rng = np.random.default_rng(seed)
        hardness = rng.standard_normal((count, 1))
        solvable = rng.random((count, 1)) > 1 / (1 + np.exp(1.5 - 1.5 * hardness))
        reached = solvable & (np.arange(7) * EVERY >= 70 * np.exp(0.7 * hardness))
        self.correct = (reached | (rng.random((count, 7)) < 0.03))[:, 1:].astype(np.float32)
        self.tokens = np.tile(BUDGETS + TRIAL, (count, 1)).astype(np.float32)
        signals = np.stack(np.broadcast_arrays(hardness, 2.0 * reached), axis=2)
        signals += 0.5 * rng.standard_normal(signals.shape)
        noise = rng.standard_normal((count, 7, 16))
        self.states = (signals @ rng.standard_normal((2, 16)) + noise).astype(np.float16)
        self.answers = np.where(self.correct, 0, rng.integers(1, 9, self.correct.shape))

    def labels(self):
        count, checks = len(self.correct), len(BUDGETS) - 1
        ids = np.arange(count)
        splits = np.where(ids % 8, "train", "validation")
        curves = Curves(ids, splits, self.states[:, 0], BUDGETS.tolist(), self.correct, self.tokens)
        full = pd.DataFrame({"problem_id": ids, "sample": 0, "problem": ids})
        full = full.assign(correct=self.correct[:, -1], total_tokens=self.tokens[:, -1])
        checkpoints = pd.DataFrame(
            {
                "trace": ids.repeat(checks),
                "position": np.tile(BUDGETS[:-1], count),
                "prediction": self.answers[:, :-1].ravel().astype(str),
                "agrees": (self.answers[:, :-1] == self.answers[:, -1:]).ravel(),
                "correct": self.correct[:, :-1].ravel(),
                "total_tokens": self.tokens[:, :-1].ravel(),
                "trial_tokens": TRIAL,
            }
        )
        windows = self.states[:, 1:-1].reshape(count * checks, -1)
        return curves, Traces(full, checkpoints, EVERY, vectors=windows, reads="window")
