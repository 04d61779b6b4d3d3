"""The stock ways to do thinktrim's work, each as quick as its library's documentation makes it."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95}


def start_vllm(folder: Path, **engine_args: Any) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # quicker than the default, at this size
    from vllm import LLM

    return LLM(str(folder), **{"max_model_len": 4096, "gpu_memory_utilization": 0.85} | engine_args)


def vllm_generate(llm: Any, prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
    from vllm import SamplingParams

    sampling = [SamplingParams(**SAMPLING, max_tokens=length) for length in lengths]
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


@torch.inference_mode()
def second_pass(folder: Path, prompts: list[list[int]], traces: list[list[int]]) -> float:
    """Seconds to read a state every 50 tokens, not counting the loading of the model."""
    decoder = AutoModel.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    rows = sorted(zip(prompts, traces, strict=True), key=lambda row: len(row[1]))
    started, states = time.perf_counter(), []
    for first in range(0, len(rows), 16):
        batch = rows[first : first + 16]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + t) for p, t in batch], True)
        hidden = decoder(ids.cuda(), use_cache=False).last_hidden_state
        for row, (prompt, trace) in zip(hidden, batch, strict=True):
            states.append(row[len(prompt) - 1 : len(prompt) + len(trace) : 50].half().cpu())
    return time.perf_counter() - started
