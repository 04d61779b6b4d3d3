"""How often does the promised accuracy loss hold?

python -m benchmarks.calibration static|dynamic. Each split draws a few problems from a simulated
population, fits and calibrates on them, and measures the policy's loss on all the rest.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

from thinktrim.configs.fit import FitConfig
from thinktrim.regressor.fitting import fit_dynamic, fit_static
from thinktrim.regressor.labels import Curves, Traces
from thinktrim.regressor.policies import should_stop, with_position

EVERY = 50
BUDGETS = np.arange(1, 7) * EVERY


class Population:
    """Problems need more or less thinking, some are hopeless, and a guess is sometimes right.

    A state shows these things only through noise, and shows whether the answer has been reached.
    """

    def __init__(self, count: int, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        hardness = rng.standard_normal((count, 1))
        solvable = rng.random((count, 1)) > 1 / (1 + np.exp(1.5 - 1.5 * hardness))
        reached = solvable & (np.arange(7) * EVERY >= 70 * np.exp(0.7 * hardness))
        self.correct = (reached | (rng.random((count, 7)) < 0.03))[:, 1:].astype(np.float32)
        self.tokens = np.tile(BUDGETS + 8, (count, 1)).astype(np.float32)
        signals = np.stack(np.broadcast_arrays(hardness, 2.0 * reached), axis=2)
        signals += 0.5 * rng.standard_normal(signals.shape)
        noise = rng.standard_normal((count, 7, 16))
        self.states = (signals @ rng.standard_normal((2, 16)) + noise).astype(np.float16)

    def labels(self, rows: np.ndarray) -> tuple[Curves, Traces]:
        count, checks = len(rows), len(BUDGETS) - 1
        splits = np.where(np.arange(count) % 8, "train", "validation")
        outcomes = self.correct[rows], self.tokens[rows]
        curves = Curves(rows, splits, self.states[rows, 0], BUDGETS.tolist(), *outcomes)
        trace, column = np.divmod(np.arange(count * checks), checks)
        states = self.states[rows, 1:-1].reshape(count * checks, -1)
        return curves, Traces(np.arange(count), *outcomes, trace, column, states)

    def trial(self, policy: str, size: int, config: FitConfig) -> tuple[float, float]:
        """The loss, and the share of tokens spent, on the problems that the fit did not see."""
        order = np.random.default_rng(config.seed).permutation(len(self.correct))
        (curves, traces), (unseen, ahead) = self.labels(order[:size]), self.labels(order[size:])
        if policy == "static":
            static = fit_static(curves, config).policy
            chosen = static.choose(static.network(unseen.states, np))
        else:
            fitted = fit_dynamic(curves, traces, EVERY, config)
            assert fitted is not None
            dynamic, stop = fitted.policy, np.zeros(unseen.accuracy.shape, bool)
            if (price := dynamic.calibration.price) is not None:
                positions = ((ahead.column + 1) * EVERY).astype(np.float32)
                forecast = dynamic.network(with_position(ahead.states, positions, np), np)
                stop[ahead.trace, ahead.column] = should_stop(forecast, price, dynamic.token_scale)
            stop[:, -1] = True
            chosen = np.asarray(stop.argmax(1))
        picked = np.arange(len(chosen)), chosen
        loss = (unseen.accuracy[:, -1] - unseen.accuracy[picked]).mean()
        return float(loss), float(unseen.tokens[picked].mean() / unseen.tokens[:, -1].mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", choices=["static", "dynamic"])
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--problems", type=int, default=400)
    arguments = parser.parse_args()
    config = FitConfig(max_accuracy_loss=0.02)
    population = Population(30_000 if arguments.policy == "static" else 10_000)
    losses, shares = np.transpose(
        [
            population.trial(arguments.policy, arguments.problems, replace(config, seed=seed))
            for seed in range(arguments.splits)
        ]
    )
    held = (losses <= config.max_accuracy_loss).mean()
    print(json.dumps({"held": held, "mean_loss": losses.mean(), "token_share": shares.mean()}))
