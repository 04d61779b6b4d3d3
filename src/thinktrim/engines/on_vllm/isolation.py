"""Keeps vLLM from changing the transformers classes that a trainer in this process also uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def transformers_classes_kept() -> Iterator[None]:
    """vLLM's transformers backend rewrites a model's class for good, to compile it.

    Only vLLM can then build or call that class. Compilation is off here, so the rewrite is skipped.
    """
    from transformers import PreTrainedModel
    from vllm.compilation import decorators

    rewrite = decorators._support_torch_compile

    def rewrite_only_its_own(cls: type, *args: Any, **kwargs: Any) -> type:
        return cls if issubclass(cls, PreTrainedModel) else rewrite(cls, *args, **kwargs)

    with patch.object(decorators, "_support_torch_compile", rewrite_only_its_own):
        yield
