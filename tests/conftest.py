import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# Float32 on every CPU, in child processes too: many tests compare draws or weights exactly.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
# vLLM would close every log handler as it is imported, and with them the stream that pytest reads.
os.environ["VLLM_CONFIGURE_LOGGING"] = "0"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # workers that share cores stall each other's threads
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the public data sets in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(style, **changes)` is the folder of a tiny model with random weights."""
    from benchmarks.random_models import make_model

    @cache
    def folder(style="r1", name="tiny", **changes):
        return make_model(tmp_path_factory.mktemp("model") / name, style=style, **changes)

    return folder


@pytest.fixture
def thinktrim(tmp_path, monkeypatch, capsys):
    """Runs a command as a user would, in an empty folder, and returns what it printed."""
    from thinktrim.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(thinktrim, capsys):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            thinktrim(*arguments)
        assert exit.value.code not in (0, None)
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def quick_retries(monkeypatch):
    """An endpoint's back-off, in milliseconds."""
    from tenacity import wait_exponential_jitter

    back_off = wait_exponential_jitter(multiplier=0.001, max=0.01, jitter=0)
    monkeypatch.setattr("thinktrim.engines.on_endpoint.connection.BACK_OFF", back_off)


@pytest.fixture
def scripted(monkeypatch, tiny):
    """`scripted(reply)` gives the flags for a model that writes `reply(prompt)`."""
    from transformers import AutoTokenizer

    from thinktrim.engines.on_transformers import TransformersEngine

    tokenizer = AutoTokenizer.from_pretrained(tiny())

    def use(reply):
        def step(engine):
            request = engine.waiting.popleft()
            text = reply(tokenizer.decode(request.prompt))
            request.ids = tokenizer.encode(text, add_special_tokens=False)[: request.max_tokens]
            return [request]

        monkeypatch.setattr(TransformersEngine, "step", step)
        return "--model", tiny(), "--engine", "transformers", "--max-new-tokens", 200

    return use
