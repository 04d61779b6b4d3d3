"""The whole comparison on the laboratory reasoner, with longer chains as the second data set."""

import random
from pathlib import Path

from benchmarks.commands import thinktrim
from benchmarks.lab.budgets import scores_of
from benchmarks.lab.dpo import EPOCHS, LEARNING_RATE
from benchmarks.lab.reasoner import english_lab
from benchmarks.lab.task import MOST_STEPS, Chain, draw_chain, write_problems

PROBLEMS, LONG_PROBLEMS, BUDGETS = 2000, 300, (8, 12, 16, 20, 24, 32, 64, 128)


def study(seed: int, folder: Path) -> dict[str, dict[str, float]]:
    model, problems = english_lab(folder, seed, PROBLEMS)
    second = write_problems(folder / "long.jsonl", long_chains(random.Random(f"long {seed}")))
    thinktrim(
        *("run", "--model", model, "--data", problems, "--out", folder / "run", "--seed", seed),
        *("--budgets", *BUDGETS, "--every", 2, "--samples", 3, "--batch-size", 512),
        *("--max-accuracy-loss", 0.01, "--transfer", second),
        # The toy knows no words for brevity, which the default recipe needs.
        *("--dpo", "--recipe", "original"),
        *("--dpo-learning-rate", LEARNING_RATE, "--dpo-epochs", EPOCHS),
    )
    home, away = scores_of(folder / "run")
    return home | {f"{name}, on long chains": score for name, score in away.items()}


def long_chains(rng: random.Random) -> list[Chain]:
    chains: dict[Chain, None] = {}
    while len(chains) < LONG_PROBLEMS:
        chain = draw_chain(rng, held_out=True)
        if len(chain.steps) > MOST_STEPS - 3:
            chains[chain] = None
    return list(chains)
