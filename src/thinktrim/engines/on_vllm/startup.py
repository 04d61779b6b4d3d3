"""Spares an engine in this process the parts of vLLM's start-up that only a server needs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import call
from unittest.mock import patch


def collect_rarely() -> Callable[[], None]:
    """Each collection walks every module, and later every waiting fork. Returns what undoes it."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    return partial(gc.set_threshold, *usual)


@contextmanager
def quick_start() -> Iterator[None]:
    """Enter it before vLLM is imported. vLLM unfreezes the heap when the engine shuts down."""
    gc.collect()  # garbage that is frozen would keep its GPU memory
    from vllm.entrypoints import llm  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.v1.worker import gpu_worker

    gc.freeze()  # vLLM collects a dozen times as it starts
    with (
        # It would import all of vLLM again in a child process, to read the model class's traits.
        patch.object(registry, "_run_in_subprocess", call),
        # It would compile the kernels of every sampling option. Those that we use compile on use.
        patch.object(gpu_worker, "warmup_kernels", lambda *_: None),
    ):
        yield
