"""What vLLM is told at its start and with each request, in this process or as a server."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from typing import Any

from thinktrim.configs.model import ModelConfig
from thinktrim.engines.interface import Request
from thinktrim.engines.monitor import Terms
from thinktrim.errors import UserError, first_line
from thinktrim.models.markers import Markers
from thinktrim.models.weights import adapter_rank

TESTED_VERSION = "0.26."
MAX_REQUESTS = 1024
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM has kernels for
GRAPH_SIZES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 896, 1024)


def prepare(
    config: ModelConfig, length: int, lora_rank: int = 0, rows: int = MAX_REQUESTS
) -> dict[str, Any]:
    """Sets vLLM's environment, and returns its engine's arguments. Call before importing it."""
    if not version("vllm").startswith(TESTED_VERSION):
        raise UserError(
            f"vLLM {version('vllm')} is installed, but states can be read only from"
            f" {TESTED_VERSION}x; install that, or use --engine transformers."
        )
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it warns of the choices made here
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    arguments = {
        "max_model_len": length,
        "max_num_seqs": rows,
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "tensor_parallel_size": config.tensor_parallel_size,
        "trust_remote_code": config.trust_remote_code,
        "enable_prefix_caching": True,
        "block_size": 32,  # a fork costs the host a little for each block that it shares
        "skip_tokenizer_init": True,
        "language_model_only": True,  # a multimodal model's processor would need the tokenizer
        "use_tqdm_on_load": False,
        "worker_cls": f"{__package__}.worker.HookedWorker",
        "model_class_overrides": {
            "SmolLM3ForCausalLM": f"{__package__}.smollm3:SmolLM3ForCausalLM"
        },
        # Part of the compile cache's key, so that a graph without the worker's copy is never used.
        "additional_config": {"keeps": "middle layer", "speculate": config.speculate},
        # Compiling the model and capturing vLLM's fifty sizes take longer than most jobs.
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            # It captures none above `rows`, but makes room for steps with that many drafts.
            "cudagraph_capture_sizes": sorted({*GRAPH_SIZES, rows}),
        },
    }
    if rank := max(lora_rank, adapter_rank(config.adapter) if config.adapter else 0):
        fitting = next((size for size in LORA_RANKS if size >= rank), rank)
        arguments |= {"enable_lora": True, "max_lora_rank": fitting}
    return arguments


@contextmanager
def starting(*errors: type[Exception]) -> Iterator[None]:
    try:
        with redirect_stdout(sys.__stdout__):  # vLLM needs a file, which a notebook's is not
            yield
    except errors as error:
        raise UserError(
            f"vLLM could not start ({first_line(error)}); free the GPU, change"
            " --gpu-memory-utilization, or use --engine transformers."
        ) from error


def sampling_params(request: Request, markers: Markers, kept: bool = True, **others: Any) -> Any:
    """Its signals are `kept` in the worker until they are taken."""
    from vllm.sampling_params import SamplingParams

    return SamplingParams(
        temperature=request.sampling.temperature,
        top_p=request.sampling.top_p,
        top_k=max(request.sampling.top_k, 0),
        seed=request.seed,
        max_tokens=request.max_tokens - request.given,
        detokenize=False,
        extra_args={"terms": tuple(Terms.of(request, markers)), "kept": kept},
        **others,
    )


def extra_arg(inner: Any, name: str) -> Any:
    """What `sampling_params` gave one of vLLM's requests. One from its own routes has none."""
    return (inner.sampling_params.extra_args or {}).get(name)
