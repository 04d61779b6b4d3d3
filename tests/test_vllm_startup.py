"""Starting and closing vLLM in this process. It needs a GPU."""

import gc
import subprocess
import sys
import weakref

from tests.test_engines import GREEDY, SMOLLM3, cramped_vllm, needs_vllm, running
from thinktrim.engines import Request, complete

pytestmark = needs_vllm


def test_smollm3_starts_on_fused_layers_with_no_second_python(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))  # as on a new machine
    commands, start = [], subprocess.Popen.__init__

    def recorded(self, args, *others, **options):
        commands.append(args)
        start(self, args, *others, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", recorded)
    engine = running(tiny(**SMOLLM3), cramped_vllm).engine
    (layer,) = engine.llm.apply_model(lambda served: type(served.model.layers[0]).__name__)
    engine.close()
    assert layer == "LlamaDecoderLayer"
    assert not [command for command in commands if command[0] == sys.executable]


def test_a_closed_engine_frees_its_weights_and_the_next_one_draws_alike(tiny):
    drawn, thresholds = [], gc.get_threshold()
    for _ in range(2):
        engine = running(tiny(), cramped_vllm).engine
        (weight,) = engine.llm.apply_model(lambda served: weakref.ref(next(served.parameters())))
        complete(engine, [request := Request([5, 6, 7], 40, GREEDY, 0)])
        drawn.append(request.ids)
        engine.close()
        assert weight() is None and gc.get_threshold() == thresholds
    assert drawn[0] == drawn[1]
