"""What the dynamic policy's checks cost, as a share of plain generation's tokens a second.

Both run on one vLLM engine, with random weights in R1-Distill-1.5B's shape, and take turns.
"""

import argparse
import json
import random
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.random_models import FOR_TIMING, random_model
from thinktrim.configs.data import DataConfig
from thinktrim.configs.fit import RECIPES, WIDTHS
from thinktrim.configs.model import ModelConfig, Sampling
from thinktrim.data.problems import load_problems
from thinktrim.engines import complete
from thinktrim.generation.thinking import Thinker
from thinktrim.models.model import Model
from thinktrim.regressor.calibration import Calibration
from thinktrim.regressor.network import Network
from thinktrim.regressor.policies import LEARNT_PRICES, DynamicPolicy

EVERY = 50
# Even traces are checked all at once, every 50th step. Uneven ones fall out of step, as real ones
# do, so some row is checked at every step.
LOADS = {"even": [600] * 256, "uneven": random.Random(0).choices(range(20, 300), k=2048)}


def patient_policy(hidden_size: int) -> DynamicPolicy:
    """A full-size policy whose price is so low that it never stops, so the work stays the same."""
    rng = np.random.default_rng(0)
    members, outputs = RECIPES["careful"].folds, 3 * len(LEARNT_PRICES)

    def layer(inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        kernel = rng.standard_normal((members, inputs, outputs), np.float32) / inputs
        return kernel, np.zeros((members, outputs), np.float32)

    size = hidden_size + 2
    layers = [layer(*sizes) for sizes in pairwise((size, *WIDTHS, outputs))]
    network = Network(
        np.zeros(size, np.float32), np.ones(size, np.float32), layers, layer(size, outputs)
    )
    return DynamicPolicy(network, 1, Calibration(-100, 0, 0, 0, 0, 0), EVERY)


def tokens_a_second(thinker: Thinker, lengths: list[int], checked: bool) -> float:
    requests = []
    problems = load_problems(DataConfig(data="demo", limit=len(lengths)))
    for seed, (problem, length) in enumerate(zip(problems, lengths, strict=True)):
        (request,) = next(thinker.solve(problem, 1000, seed, checks=EVERY))
        request.max_tokens = length
        requests.append(request if checked else replace(request, budget=None, until=None))
    started = time.perf_counter()
    complete(thinker.model.engine, requests)
    return sum(len(request.ids) for request in requests) / (time.perf_counter() - started)


def measure(model: Model, rounds: int = 2) -> dict[str, dict[str, float]]:
    thinker, results = Thinker(model, Sampling()), {}
    thinker.reserve(load_problems(DataConfig(data="demo", limit=1)), 1000)
    model.engine.use_rule(patient_policy(model.identity.hidden_size))
    for load, lengths in LOADS.items():
        rates = [
            [tokens_a_second(thinker, lengths, checked) for checked in (False, True)]
            for _ in range(rounds)
        ]
        plain, dynamic = np.max(rates, 0).tolist()
        results[load] = {"plain": plain, "dynamic": dynamic, "cost": 1 - dynamic / plain}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic", description=__doc__)
    parser.add_argument("--models", type=Path, help="where to keep the random model")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = random_model(given.models or Path(scratch), "r1-1.5b")
        FOR_TIMING["r1-1.5b"]["ending"].use(folder, uneven=False)
        with Model(ModelConfig(model=str(folder), engine="vllm")) as model:
            print(json.dumps({"work": "dynamic"} | measure(model)))
