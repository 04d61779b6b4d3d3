"""Times the whole `thinktrim sweep` command on a CPU, beside batched `transformers.generate`.

python -m benchmarks.cpu_sweep. Each side is a process of its own, timed from start to exit. The
stock side generates a budget at a time, and is spared the forced answers, states and grading.
"""

import argparse
import json
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

BUDGETS = (24, 48, 72, 96, 120)


def stock(name: str, data: str, limit: int) -> None:
    from benchmarks.stock import SAMPLING
    from thinktrim.configs.data import DataConfig
    from thinktrim.configs.model import ModelConfig
    from thinktrim.model import Model
    from thinktrim.problems import load_problems
    from thinktrim.weights import best_device, load_weights

    model = Model(ModelConfig(model=name))
    network = load_weights(model.config, model.folder, best_device(), "sdpa")
    problems = load_problems(DataConfig(data=data, limit=limit))
    prompts = {"input_ids": [model.prompter.problem(problem.text) for problem in problems]}
    batch = model.prompter.tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
    for budget in BUDGETS:
        network.generate(**batch, **SAMPLING, do_sample=True, top_k=0, max_new_tokens=budget)


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="demo")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--stock", action="store_true", help="be the stock side")
    given = parser.parse_args()
    if given.stock:
        stock(given.model, given.data, given.limit)
        sys.exit()
    flags = "--model", given.model, "--data", given.data, "--limit", given.limit
    with TemporaryDirectory() as out:
        ours = seconds("thinktrim", "sweep", *flags, "--budgets", *BUDGETS, "--out", out)
    theirs = seconds("benchmarks.cpu_sweep", *flags, "--stock")
    print(json.dumps({"thinktrim": ours, "stock": theirs, "speed_up": theirs / ours}))
