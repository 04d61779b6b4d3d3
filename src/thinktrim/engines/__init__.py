"""Two engines behind one interface, in token ids."""

import logging
from importlib.util import find_spec
from pathlib import Path

from thinktrim.configs.model import ModelConfig
from thinktrim.engines.interface import Engine, Job, Request, StopRule, complete, run_jobs, together
from thinktrim.errors import UserError
from thinktrim.prompts import Markers

__all__ = [
    "Engine",
    "Job",
    "Request",
    "StopRule",
    "complete",
    "run_jobs",
    "start_engine",
    "together",
]

log = logging.getLogger(__name__)
INSTALL_VLLM = "pip install 'thinktrim[vllm]'"


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def uses_vllm(config: ModelConfig) -> bool:
    available = has_gpu() and find_spec("vllm") is not None
    if config.engine == "vllm" and not available:
        raise UserError(f"--engine vllm needs a GPU and vLLM; {INSTALL_VLLM}, or drop the flag.")
    if config.engine == "auto" and has_gpu() and not available:
        log.warning("Generating with transformers. vLLM is many times faster: %s", INSTALL_VLLM)
    return available and config.engine != "transformers"


def start_engine(config: ModelConfig, folder: Path, markers: Markers, length: int) -> Engine:
    """`length` is the most tokens that a request will hold, its prompt included."""
    if uses_vllm(config):
        from thinktrim.engines.on_vllm.engine import VllmEngine

        return VllmEngine(config, folder, markers, length)

    from thinktrim.engines.on_transformers import TransformersEngine
    from thinktrim.weights import load_for_generation

    engine = TransformersEngine(load_for_generation(config, folder), markers, config.batch_size)
    if config.adapter:
        engine.use_adapter(config.adapter)
    return engine
