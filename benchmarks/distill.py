"""Times a whole RP-OPSD step against a plain one, on one engine, and ends with a line of JSON.

The plain step samples one batch with the adapter, and then learns from four full tensors of logits
with gradient checkpointing, in micro-batches of whichever size is quickest. It gets our engine too,
so the ratio owes nothing to that. Weights and prompts are random, and every completion runs to its
full length. On vLLM our step is timed twice: with the adapter, and with `--merge-sampler`.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import batched, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import get_peft_model

from benchmarks.random_models import SHAPES, make_model
from thinktrim.configs.distill import DistillConfig
from thinktrim.configs.model import ModelConfig
from thinktrim.engines import Request, uses_vllm
from thinktrim.model import Model
from thinktrim.rp_opsd.gate import Moments, gate
from thinktrim.rp_opsd.learner import Learner, start_accelerator
from thinktrim.rp_opsd.loss import kl, log_probabilities, token_terms
from thinktrim.rp_opsd.policy import Policy
from thinktrim.rp_opsd.progress import Progress
from thinktrim.rp_opsd.sampler import LiveSampler, VllmSampler, requests_for
from thinktrim.rp_opsd.views import Views
from thinktrim.weights import best_device, describe, load_weights

SIZES = {  # completions, their tokens, and the tokens of the prompts of p, q+ and q-
    "qwen3-1.7b": (32, 2048, (128, 640, 256)),
    "tiny": (8, 64, (16, 80, 32)),
}
PARTS = ("check", "r", "q+", "q-", "gate", "p, loss, backward and AdamW", "second check")
STEP = 50  # past the warm-up, so that the gate and the reference are at work
GPU, GIB = torch.cuda.is_available(), 2**30
STARTED = time.perf_counter()


class Figures(dict[str, Any]):
    def note(self, name: str, value: Any) -> None:
        self[name] = value
        print(f"[{time.perf_counter() - STARTED:5.0f} s] {name}: {value}", flush=True)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = clock()
        yield
        self.note(f"{name}_seconds", round(clock() - started, 3))


def clock() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def allocated() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated() if GPU else 0


@dataclass
class Bench:
    config: DistillConfig
    model: Model
    views: list[Views]
    learner: Learner

    @classmethod
    def build(cls, folder: Path, shape: str, compile: bool) -> "Bench":
        rows, tokens, prompts = SIZES[shape]
        config = DistillConfig(
            model=str(folder), effective_batch_size=rows, max_new_tokens=tokens, compile=compile
        )
        model, rng = Model(config.to(ModelConfig)), random.Random(0)
        model.prompter.markers = replace(model.prompter.markers, ends=frozenset())
        draw = partial(rng.choices, range(SHAPES[shape]["vocab_size"]))
        views = [Views(*(draw(k=length) for length in prompts)) for _ in range(rows)]
        accelerator = start_accelerator(config)
        policy = Policy(config, model, accelerator.device)
        for layer in policy.adapted_layers().values():  # as if it had been trained for a while
            torch.nn.init.normal_(layer.lora_B["default"].weight, std=3e-3)
        return cls(config, model, views, Learner(config, policy, accelerator))

    def sample(self, sampler: Any, tokens: int | None = None) -> list[Request]:
        config = replace(self.config, max_new_tokens=tokens or self.config.max_new_tokens)
        requests = requests_for(config, self.views, range(len(self.views)))
        sampler.complete(requests)
        assert {len(request.ids) for request in requests} == {config.max_new_tokens}
        return requests

    def warm_up(self) -> None:
        self.learner.update(STEP, self.views, [[1] * self.config.max_new_tokens] * len(self.views))


class Plain:
    """The update as it is usually written, with PEFT's defaults."""

    def __init__(self, bench: Bench) -> None:
        self.bench, model = bench, bench.model
        base = load_weights(model.config, model.folder, best_device(), "sdpa")
        base.gradient_checkpointing_enable({"use_reentrant": False})
        lora = replace(
            bench.learner.policy.network.active_peft_config, base_model_name_or_path=None
        )
        self.network: Any = get_peft_model(base, lora).train()
        self.adapter = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.adapter, bench.config.learning_rate, fused=True)

    def update(self, completions: list[list[int]], micro_batch: int) -> None:
        for batch in batched(zip(self.bench.views, completions, strict=False), micro_batch):
            (self.loss(batch) * len(batch) / len(completions)).backward()
        torch.nn.utils.clip_grad_norm_(self.adapter, self.bench.config.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss(self, batch: tuple[tuple[Views, list[int]], ...]) -> torch.Tensor:
        def logits(view: str) -> torch.Tensor:
            rows = [getattr(views, view) + ids[:-1] for views, ids in batch]
            ids, kept = torch.tensor(rows, device=self.network.device), len(batch[0][1])
            return self.network(ids, use_cache=False, logits_to_keep=kept).logits

        with torch.no_grad():
            q = logits("with_solution")
            a = kl(log_probabilities(q), log_probabilities(logits("without_solution")))
            g = gate(a, Moments.after(None, a, 0), 1, self.bench.config)
            with self.network.disable_adapter():
                r = logits("student")
        return token_terms(logits("student"), q, r, g, self.bench.config)[..., 0].mean()

    def quickest_micro_batch(self, figures: Figures) -> int:
        seconds, ids = {}, [1] * self.bench.config.max_new_tokens
        for size in (4, 2, 1):
            with suppress(torch.OutOfMemoryError):
                self.update([ids] * size, size)
                started = clock()
                self.update([ids] * size, size)
                seconds[size] = round((clock() - started) / size, 4)
            self.optimizer.zero_grad()
            allocated()
        figures.note("plain_seconds_a_completion_by_micro_batch", seconds)
        size = min(seconds, key=seconds.__getitem__)
        self.update([ids] * size, size)  # so that the timed step finds its memory ready
        return size


def plain_step(bench: Bench, sampler: Any, figures: Figures) -> None:
    plain = Plain(bench)
    size = plain.quickest_micro_batch(figures)
    with figures.timing("plain_step"):
        with figures.timing("plain_sampling"):
            requests = bench.sample(sampler)
        with figures.timing("plain_update"):
            plain.update([request.ids for request in requests], size)


def our_step(name: str, bench: Bench, sampler: Any, others: int, figures: Figures) -> None:
    """`others` is the memory that the sampler holds, which is no part of the update's."""
    with figures.timing(f"{name}_step"):
        with figures.timing(f"{name}_sampling"):
            requests = bench.sample(sampler)
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        with figures.timing(f"{name}_update"), profiled(bench.learner) as calls:
            update = bench.learner.learn(STEP, bench.views, requests)
    if GPU:
        peak = (torch.cuda.max_memory_allocated() - others) / GIB
        figures.note(f"{name}_update_peak_gib", round(peak, 2))
    figures.note(f"{name}_update_profile", dict(zip(PARTS, calls, strict=True)))
    figures.note(f"{name}_figures", update.figures)
    ratio = figures["plain_step_seconds"] / figures[f"{name}_step_seconds"]
    figures.note(f"{name}_ratio", round(ratio, 2))


@contextmanager
def profiled(learner: Learner) -> Iterator[list[float]]:
    """Times the learner's calls in place. The waits that this adds count against our step."""
    calls: list[float] = []

    def timed(method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        started = clock()
        result = method(*arguments, **named)
        calls.append(round(clock() - started, 3))
        return result

    for name in ("states", "gate", "descend"):
        setattr(learner, name, partial(timed, getattr(learner, name)))
    yield calls
    for name in ("states", "gate", "descend"):
        delattr(learner, name)


def fill_compile_cache(folder: Path, shape: str) -> None:
    with suppress(ImportError):
        # Choosing its platform, vLLM changes settings that the cache is keyed by.
        import_module("vllm.platforms").current_platform.is_cuda()
    Bench.build(folder, shape, compile=True).warm_up()


def start_vllm(bench: Bench, shape: str) -> VllmSampler:
    rows, tokens, (prompt, *_) = SIZES[shape]
    size = SHAPES[shape]
    token_bytes = 4 * size["num_hidden_layers"] * size["num_key_value_heads"] * size["head_dim"]
    caches = {name: os.environ[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    sampler = VllmSampler(
        replace(bench.config, merge_sampler=False),
        bench.model,
        bench.learner.policy,
        rows,
        prompt + tokens + 1,
        # Just enough for the batch: the plain update needs most of the card.
        kv_cache_memory_bytes=(rows + 2) * (prompt + tokens + 32) * token_bytes,
    )
    os.environ.update(caches)  # vLLM points them at its own
    return sampler


def main(shape: str, compile: bool, scratch: Path) -> Figures:
    figures = Figures(shape=shape, device=describe(best_device()), sizes=SIZES[shape])
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(scratch / name)
    with figures.timing("making_the_model"):
        folder = make_model(scratch / "model", shape, "qwen3")
    # Compiling takes about as long as vLLM's start, so another process does it meanwhile.
    spawn = multiprocessing.get_context("spawn")
    compiler = spawn.Process(target=fill_compile_cache, args=(folder, shape), daemon=True)
    if GPU and compile:
        compiler.start()

    with figures.timing("loading_the_policy"):
        bench = Bench.build(folder, shape, compile)
    policy, before = bench.learner.policy, allocated()
    on_vllm = uses_vllm(bench.model.config)
    with figures.timing("engine_start"):
        sampler: Any = (
            start_vllm(bench, shape)
            if on_vllm
            else LiveSampler(bench.model, policy, SIZES[shape][0])
        )
        bench.sample(sampler, tokens=16)
    others = allocated() - before
    figures.note("engine", sampler.engine.name)
    if compiler.pid:
        with figures.timing("waiting_for_the_compiler"):
            compiler.join()

    plain_step(bench, sampler, figures)
    allocated()
    with figures.timing("warm_up"):
        try:
            bench.warm_up()
        except torch._dynamo.exc.TorchDynamoException:
            traceback.print_exc()
            torch.compiler.set_stance("force_eager")
            policy.compiled, bench.learner.accelerator.step = False, 0
            bench.warm_up()
    figures.note("compiled", policy.compiled)
    our_step("adapter", bench, sampler, others, figures)

    if on_vllm:  # last, since it overwrites vLLM's weights
        sampler.merge = True
        bench.sample(sampler, tokens=16)
        our_step("merged", bench, sampler, others, figures)
        alike = figures["merged_sampling_seconds"] + figures["plain_update_seconds"]
        figures.note(
            "merged_ratio_if_plain_merged", round(alike / figures["merged_step_seconds"], 2)
        )
    return figures


def sampler_follows(run: Path) -> bool:
    """Needs a run whose updates stand out from rounding, as with --learning-rate 1e-3."""
    steps = Progress.load(run).steps
    gaps = [(now["sampler_gap"], before["stale_gap"]) for before, now in pairwise(steps)]
    for step, (gap, stale) in enumerate(gaps, 2):
        print(f"step {step}: KL(sampler ‖ policy) {gap:.2e}; one update behind, {stale:.2e}")
    return bool(gaps) and all(gap < stale / 5 for gap, stale in gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill", description=__doc__)
    parser.add_argument("--shape", choices=SIZES, default="qwen3-1.7b" if GPU else "tiny")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--check", type=Path, help="only check the sampler of this finished run")
    arguments = parser.parse_args()
    if arguments.check:
        sys.exit(0 if sampler_follows(arguments.check) else "The sampler did not follow.")
    with TemporaryDirectory() as scratch:
        print(json.dumps(main(arguments.shape, arguments.compile, Path(scratch))), flush=True)
