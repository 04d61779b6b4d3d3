"""Times the forced sweep and the dynamic policy on a GPU, beside stock vLLM, in one run.

python -m benchmarks.sweep. The weights are random, in R1-Distill-1.5B's shape, so every trace runs
to its budget; forced answers average seven tokens, as SmolLM2's do. The sides take turns,
and the whole takes up to ten minutes.
"""

import argparse
import json
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import stock
from benchmarks.random_models import make_model
from thinktrim.configs.data import DataConfig
from thinktrim.configs.fit import RECIPES, WIDTHS
from thinktrim.configs.model import ModelConfig, Sampling
from thinktrim.configs.sweep import BUDGETS, SweepConfig
from thinktrim.engines import Request, complete
from thinktrim.model import Model
from thinktrim.problems import Problem, load_problems
from thinktrim.regressor.calibration import Calibration
from thinktrim.regressor.network import Network
from thinktrim.regressor.policies import LEARNT_PRICES, DynamicPolicy
from thinktrim.sweep import sweep
from thinktrim.thinking import Thinker

# Even traces are checked all at once, every 50th step. Uneven ones fall out of step, as real ones
# do, so some row is checked at every step.
LOADS = {"even": [600] * 256, "uneven": random.Random(0).choices(range(20, 300), k=2048)}


def problems(count: int) -> list[Problem]:
    """With no answers, so that neither side grades."""
    return [replace(p, answer=None) for p in load_problems(DataConfig(data="demo", limit=count))]


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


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
    return DynamicPolicy(network, 1, Calibration(-100, 0, 0, 0, 0, 0), 50)


def ours(folder: Path, count: int, scratch: Path) -> dict[str, Any]:
    config = SweepConfig(model=str(folder), generated_dir=scratch / "sweep", engine="vllm")
    with Model(config) as model:
        thinker = Thinker(model, Sampling())
        thinker.reserve(problems(count), max(BUDGETS))
        start_up, engine = timed(lambda: model.engine)
        sweep(replace(config, generated_dir=scratch / "warm", budgets=(60,)), model, problems(8))
        result = {"start_up": start_up}
        result["sweep"], _ = timed(lambda: sweep(config, model, problems(count)))
        print(json.dumps({"thinktrim": result}), flush=True)

        def plain(tasks: list[tuple[Problem, int]]) -> int:
            requests = [Request(thinker.prompt(p, 0), n, Sampling(), n) for p, n in tasks]
            complete(engine, requests)
            return sum(len(request.ids) for request in requests)

        def dynamic(tasks: list[tuple[Problem, int]]) -> int:
            jobs = [thinker.solve(problem, 1000, n, checks=50) for problem, n in tasks]
            requests = [
                replace(next(job)[0], max_tokens=n) for job, (_, n) in zip(jobs, tasks, strict=True)
            ]
            complete(engine, requests)
            return sum(len(request.ids) for request in requests)

        engine.use_rule(patient_policy(model.identity.hidden_size))
        for load, lengths in LOADS.items():
            tasks = list(zip(problems(len(lengths)), lengths, strict=True))
            for way in (plain, dynamic, dynamic, plain):  # the better of two
                seconds, tokens = timed(partial(way, tasks))
                name = f"{way.__name__}_{load}_tokens_a_second"
                result[name] = max(result.get(name, 0), tokens / seconds)
    return result


def theirs(folder: Path, count: int, _: Path) -> dict[str, Any]:
    prompter = Model(ModelConfig(model=str(folder))).prompter
    prompts = [prompter.problem(problem.text) for problem in problems(count)]
    start_up, llm = timed(lambda: stock.start_vllm(folder))
    stock.vllm_generate(llm, prompts[:8], [60] * 8)
    repeated = [prompt for prompt in prompts for _ in BUDGETS]
    generation, traces = timed(lambda: stock.vllm_generate(llm, repeated, list(BUDGETS) * count))
    # Like thinktrim, it reads states only along each problem's longest trace.
    states = stock.second_pass(folder, prompts, traces[len(BUDGETS) - 1 :: len(BUDGETS)])
    result = {"start_up": start_up, "sweep": generation + states, "second_pass": states}
    print(json.dumps({"stock": result}), flush=True)
    for load, lengths in LOADS.items():
        prompts = [prompter.problem(problem.text) for problem in problems(len(lengths))]
        seconds, traces = timed(partial(stock.vllm_generate, llm, prompts, lengths))
        result[f"plain_{load}_tokens_a_second"] = sum(map(len, traces)) / seconds
    return result


def apart[T](work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=256)
    parser.add_argument("--model", type=Path, help="a model folder to use in place of a new one")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = arguments.model or apart(make_model, Path(scratch, "model"), "r1-1.5b")
        results = {}
        for side, work in (("thinktrim", ours), ("stock", theirs)):
            results[side] = apart(work, folder, arguments.problems, Path(scratch))
            print(json.dumps({side: results[side]}), flush=True)
    print(json.dumps({"speed_up": results["stock"]["sweep"] / results["thinktrim"]["sweep"]}))
