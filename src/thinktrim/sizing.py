"""How many engines a job gets, and how they divide a GPU's memory."""

from dataclasses import dataclass
from pathlib import Path

from thinktrim.configs.model import ModelConfig

GIB = 2**30
ENGINE_BYTES = 5 * GIB  # a vLLM engine's CUDA context, graphs, activations and logits
LEAST_CACHE_IN_WEIGHTS = 3  # with less cache than this, another copy of the weights does not pay
MOST_REPLICAS = 3
CORES_AN_ENGINE = 3
REQUESTS_A_REPLICA = 256  # fewer leave an engine waiting on the GPU, and not on its own thread
REQUESTS_A_PLACE = 16


@dataclass(frozen=True)
class Gpu:
    memory: int
    cores: float  # its share of the host's


def places_to_use(available: int, requests: int) -> int:
    """How many GPUs, or hosts with none, are worth starting."""
    return max(1, min(available, requests // REQUESTS_A_PLACE))


def default_replicas(config: ModelConfig, gpu: Gpu, weights: int, requests: int) -> int:
    """The vLLM engines for a GPU that has `requests` to serve. One alone waits on its Python."""
    least = ENGINE_BYTES + (1 + LEAST_CACHE_IN_WEIGHTS) * weights / config.tensor_parallel_size
    limits = (
        gpu.memory * config.gpu_memory_utilization / least,
        gpu.cores / CORES_AN_ENGINE,
        requests / REQUESTS_A_REPLICA,
        MOST_REPLICAS,
    )
    return max(1, int(min(limits)))


def cache_bytes(config: ModelConfig, memory: int, weights: int, replicas: int) -> int:
    """What is left for attention's cache of one engine's share of a GPU."""
    share = memory * config.gpu_memory_utilization / replicas
    return int(share - weights / config.tensor_parallel_size - ENGINE_BYTES)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
