"""vLLM leaves transformers' classes alone. A stand-in plays its decorator, so no GPU is needed."""

import sys
from types import SimpleNamespace

import pytest
from transformers import Olmo2Model, SmolLM3Model

from thinktrim.engines.on_vllm.isolation import transformers_classes_kept


@pytest.mark.parametrize("decoder", [SmolLM3Model, Olmo2Model])
def test_only_its_own_classes_are_rewritten_while_it_starts(monkeypatch, decoder):
    class Native:
        pass

    rewritten = []

    def rewrite(cls, dimensions):
        rewritten.append(cls)
        return cls

    decorators = SimpleNamespace(_support_torch_compile=rewrite)
    monkeypatch.setitem(sys.modules, "vllm.compilation", SimpleNamespace(decorators=decorators))
    with transformers_classes_kept():
        for cls in (decoder, Native):
            assert decorators._support_torch_compile(cls, {}) is cls
    assert rewritten == [Native]
    assert decorators._support_torch_compile is rewrite
