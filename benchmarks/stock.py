"""The stock ways to do thinktrim's work, each as quick as its library's documentation makes it.

`benchmarks.speed` runs each as a process. Their sweeps are spared forced answers and grading.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from thinktrim.configs.data import DataConfig
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.languages import LANGUAGES
from thinktrim.configs.model import ModelConfig, Sampling
from thinktrim.configs.sweep import BudgetConfig
from thinktrim.folders import MANIFEST
from thinktrim.model import Model
from thinktrim.problems import Problem, load_problems
from thinktrim.rp_opsd.views import ask
from thinktrim.weights import best_device, load_weights

EVERY = BudgetConfig.every
SAMPLING: dict[str, Any] = {"temperature": Sampling.temperature, "top_p": Sampling.top_p}


def start_vllm(folder: Path, **engine_args: Any) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # quicker than the default, at this size
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM

    return LLM(str(folder), **{"max_model_len": 4096, "gpu_memory_utilization": 0.85} | engine_args)


def complete(llm: Any, prompts: list[list[int]], settings: list[dict[str, Any]]) -> list[Any]:
    from vllm import SamplingParams

    sampling = [SamplingParams(**own) for own in settings]
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [completion for output in outputs for completion in output.outputs]


def sweep_on_vllm(model: Model, problems: list[Problem], budgets: list[int], out: Path) -> dict:
    """A request a budget, then a second pass for the states along each problem's longest."""
    llm = start_vllm(model.folder)
    decoder = load_weights(model.config, model.folder, best_device(), "sdpa").get_decoder()
    started = time.perf_counter()
    prompts = [model.prompter.problem(problem.text) for problem in problems]
    settings = [SAMPLING | {"max_tokens": budget} for budget in budgets]
    traces = complete(llm, [p for p in prompts for _ in budgets], settings * len(prompts))
    longest = [list(trace.token_ids) for trace in traces[len(budgets) - 1 :: len(budgets)]]
    states = second_pass(decoder, prompts, longest)
    pd.DataFrame({"text": [trace.text for trace in traces]}).to_parquet(out / "solutions.parquet")
    torch.save(states, out / "states.pt")
    tokens = sum(len(trace.token_ids) for trace in traces)
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


@torch.inference_mode()
def second_pass(decoder: Any, prompts: list[list[int]], traces: list[list[int]]) -> list:
    rows, states = sorted(zip(prompts, traces, strict=True), key=lambda row: len(row[1])), []
    for first in range(0, len(rows), 16):
        batch = rows[first : first + 16]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + t) for p, t in batch], True)
        hidden = decoder(ids.cuda(), use_cache=False).last_hidden_state
        for row, (prompt, trace) in zip(hidden, batch, strict=True):
            states.append(row[len(prompt) - 1 : len(prompt + trace) : EVERY].half().cpu())
    return states


def sweep_on_cpu(model: Model, problems: list[Problem], budgets: list[int], _: Path) -> dict:
    """One batch of `generate` a budget, with no states."""
    network = load_weights(model.config, model.folder, best_device(), "sdpa")
    started = time.perf_counter()
    prompts = {"input_ids": [model.prompter.problem(problem.text) for problem in problems]}
    batch = model.prompter.tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
    for budget in budgets:
        network.generate(**batch, **SAMPLING, do_sample=True, top_k=0, max_new_tokens=budget)
    return {"seconds": time.perf_counter() - started}


def afrimgsm(model: Model, problems: list[Problem], _: list[int], out: Path) -> dict:
    """Twelve samples a request, then math-verify."""
    from math_verify import parse, verify

    config, llm = EvaluateConfig(benchmark="afrimgsm"), start_vllm(model.folder)
    started = time.perf_counter()
    prompts = [ask(model.prompter, LANGUAGES["swa"], problem.text) for problem in problems]
    settings = {"temperature": config.temperature, "top_p": config.top_p}
    settings |= {"n": config.samples, "max_tokens": config.budget}
    traces = complete(llm, prompts, [settings] * len(prompts))
    generated = time.perf_counter()
    golds = [gold for p in problems for gold in [parse(f"${p.answer}$")] * config.samples]
    rows = pd.DataFrame({"text": [trace.text for trace in traces]})
    rows["correct"] = [verify(g, parse(text)) for g, text in zip(golds, rows["text"], strict=True)]
    rows.to_parquet(out / "solutions.parquet")
    now, tokens = time.perf_counter(), sum(len(trace.token_ids) for trace in traces)
    return {"seconds": now - started, "grading_seconds": now - generated, "tokens": tokens}


WAYS = {way.__name__: way for way in (sweep_on_vllm, sweep_on_cpu, afrimgsm)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--budgets", type=int, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    model = Model(ModelConfig(model=given.model))
    problems = load_problems(DataConfig(data=given.data, limit=given.limit))
    facts = WAYS[given.way](model, problems, given.budgets, given.out)
    (given.out / MANIFEST).write_text(json.dumps({"facts": facts}))
