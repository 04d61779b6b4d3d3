"""Pairs a second in DPO training, against `DPOTrainer` on its default settings.

Both sides get the same bfloat16 weights, LoRA, loss, whole pairs and pairs a step, and one untimed
epoch to compile their kernels. Ours then runs all the epochs, its reference pass included. Every
epoch of the stock trainer costs the same, so it runs fewer. Neither saves or validates.
"""

import argparse
import gc
import json
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import SHAPES, make_tokenizer
from thinktrim.configs.dpo import DpoConfig
from thinktrim.fine_tuning_dpo.pairs import Pair
from thinktrim.fine_tuning_dpo.trainer import PackedTrainer, PairTrainer, arguments
from thinktrim.models.weights import best_device, best_dtype, describe

# Mean tokens of a prompt, a chosen text and a rejected one.
LENGTHS = {"r1-1.5b": (100, 400, 2000), "tiny": (25, 100, 500)}


def random_pairs(count: int, lengths: tuple[int, ...], vocabulary: int) -> list[Pair]:
    """Each text is within a quarter of its mean length."""
    rng = random.Random(0)

    def text(mean: int) -> list[int]:
        return rng.choices(range(vocabulary), k=round(mean * rng.uniform(0.75, 1.25)))

    return [Pair(str(number), *map(text, lengths)) for number in range(count)]


def measure(
    ours: bool, shape: str, pairs: list[Pair], epochs: int, tokenizer: Any
) -> dict[str, float]:
    device, config = best_device(), DpoConfig(epochs=epochs)
    markers = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with device:
        settings = AutoConfig.for_model(**SHAPES[shape], **markers)
        network = AutoModelForCausalLM.from_config(settings, dtype=best_dtype(device))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if ours:
            trainer: Any = PackedTrainer(network, tokenizer, pairs, config, folder)
        else:
            trainer = PairTrainer(network, tokenizer, pairs, config, arguments(config, folder))
        started = time.perf_counter()
        if ours:
            trainer.use_reference(trainer.score_reference())
        loss = trainer.train().training_loss  # reading the loss waits for the GPU
        seconds = time.perf_counter() - started
    trainer.accelerator.free_memory()
    measured = {"epochs": epochs, "pairs_per_second": epochs * len(pairs) / seconds, "loss": loss}
    if device.type == "cuda":
        measured["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        measured["peak_reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dpo", description=__doc__)
    parser.add_argument("--shape", choices=LENGTHS, default="r1-1.5b")
    parser.add_argument("--pairs", type=int, default=DpoConfig.pairs_per_step)
    parser.add_argument("--stock-epochs", type=int, default=5)
    given = parser.parse_args()
    pairs = random_pairs(given.pairs, LENGTHS[given.shape], SHAPES[given.shape]["vocab_size"])
    tokenizer = make_tokenizer("r1", SHAPES["tiny"]["vocab_size"])  # it only names the pad token

    sides = {}
    for name, epochs in {"ours": DpoConfig.epochs, "stock": given.stock_epochs}.items():
        first = measure(name == "ours", given.shape, pairs, 1, tokenizer)
        sides[name] = measure(name == "ours", given.shape, pairs, epochs, tokenizer)
        sides[name]["loss"] = first["loss"]  # of the first epoch, which both sides have in common
    ratio = sides["ours"]["pairs_per_second"] / sides["stock"]["pairs_per_second"]
    setting = {"shape": given.shape, "device": describe(best_device()), "pairs": len(pairs)}
    print(json.dumps(setting | sides | {"ratio": ratio}))


if __name__ == "__main__":
    main()
