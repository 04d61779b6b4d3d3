"""How many drafts a step verifies, and the CUDA graphs for such steps.

vLLM's model runner takes drafts with any plan. vLLM's own speculative decoding is left off: with
this runner it has no n-gram drafter.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

DRAFTS = {16: 7, 32: 5, 64: 3, 128: 2, 512: 1}  # for each row, in batches of up to so many rows
TOKENS_A_STEP = (1, 1.4, 1.6, 1.65, 1.7, 1.75, 1.75, 1.75)  # by drafts, on replayed traces
TOKENS_A_PRIVATE_STEP = (1, 1.27, 1.38, 1.42, 1.44, 1.45, 1.46, 1.46)  # from a trace's own n-grams
FREE_TOKENS = 200  # a step's matrix products take as long for these as the weights take to read


@dataclass(frozen=True)
class DraftSchedule:
    graphs: dict[int, int]  # the drafts in the graph of each number of rows, from the smallest
    weights: float  # the model's size, in tokens of KV cache

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        """As `prepare_drafting` left it. Without that, it never drafts."""
        return cls(**vllm_config.additional_config.get("drafting", {"graphs": {}, "weights": 0}))

    def most(self, rows: int) -> int:
        return next((drafts for size, drafts in self.graphs.items() if rows <= size), 0)

    def drafts(self, rows: int, cached: int, gains: Sequence[float] = TOKENS_A_STEP) -> int:
        """None where they would cost more than they save: in a large batch of short rows."""

        def cost(drafts: int) -> float:
            products = self.weights * max(1, rows * (1 + drafts) / FREE_TOKENS)
            return (cached + products) / gains[drafts]

        return min(0, self.most(rows), key=cost)


def new_secret() -> int:
    """For `PrivateDrafter`."""
    return secrets.randbits(63)


def prepare_drafting(runner: Any) -> None:
    """Call before the runner captures its graphs. The scheduler shares its config."""
    # Recurrent layers cannot take a draft back, other backends want each row's length on the host,
    # and the GPUs that share a model would each guess differently.
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    if backends != {"FLASH_ATTN"} or runner.parallel_config.tensor_parallel_size > 1:
        return
    cache = runner.kv_cache_config
    tokens = cache.num_blocks * runner.cache_config.block_size
    token_bytes = sum(tensor.size for tensor in cache.kv_cache_tensors) / tokens
    graphs = _add_graphs(runner.cudagraph_manager)
    schedule = DraftSchedule(graphs, runner.model_memory_usage / token_bytes)
    runner.vllm_config.additional_config["drafting"] = asdict(schedule)


def _add_graphs(manager: Any) -> dict[int, int]:
    """Gives each graph of plain decoding a twin with drafts."""
    from vllm.config import CUDAGraphMode

    graphs, shapes = {}, manager._capture_descs.get(CUDAGraphMode.FULL, [])
    for plain in list(shapes):  # from the largest, so that a batch finds the smallest that fits
        rows = plain.num_reqs
        wanted = next((drafts for size, drafts in DRAFTS.items() if rows <= size), 0)
        width = min(1 + wanted, manager.compilation_config.max_cudagraph_capture_size // rows)
        if width > 1:
            graphs[rows] = width - 1
            shapes.append(replace(plain, num_tokens=rows * width, uniform_token_count=width))
            for tokens in range(width, rows * width + 1, width):
                key = tokens, plain.num_active_loras
                manager._candidates[key] = [shapes[-1], *manager._candidates.get(key, [])]
    shapes.sort(key=lambda shape: -shape.num_tokens)  # the first sizes the buffer of outputs
    return dict(sorted(graphs.items()))
