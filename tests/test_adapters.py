"""An adapter is applied whole, or refused before any work."""

import json
import os
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from thinktrim.errors import UserError
from thinktrim.models.adapters import ADAPTER_FILES, LEARNT_FROM, learnt_from

STORED = Path(__file__).parent / "fixtures" / "format_1"
PREFIX = "base_model.model."
EVALUATE = ("evaluate", "--model", STORED / "model", "--data", STORED / "problems.jsonl")
EVALUATE += ("--ignore-columns", "problem_swa", "solution")
EVALUATE += ("--limit", 2, "--budget", 4, "--out", "scores", "--adapter")


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(STORED / "dpo", tmp_path / "adapter")


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PREFIX, ""),
        (PREFIX, PREFIX * 2),
        ("model.layers", "model.language_model.layers"),
        ("layers.1", "layers.7"),
    ],
)
def test_keys_that_match_no_layer_are_refused(refusal, adapter, engine, old, new):
    path = adapter / ADAPTER_FILES[1]
    save_file({name.replace(old, new): each for name, each in load_file(path).items()}, path)
    said = refusal(*EVALUATE, adapter, "--engine", engine)
    assert "matches no layer" in said and f"it lacks {PREFIX}model.layers." in said
    assert not Path("scores").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target_modules": ["q_proj"]}, "matches no layer that it targets"),
        ({"target_modules": ["query"]}, "cannot be loaded"),
        ({"r": 4}, "its shapes differ"),
    ],
)
def test_a_description_at_odds_with_the_weights_is_refused(refusal, adapter, change, words):
    path = adapter / ADAPTER_FILES[0]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert words in refusal(*EVALUATE, adapter)


@pytest.mark.parametrize("name", ADAPTER_FILES)
def test_a_truncated_file_is_refused(refusal, adapter, name):
    os.truncate(adapter / name, 99)
    assert "cannot be loaded" in refusal(*EVALUATE, adapter)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "init_lora_weights": "pissa"},
    ],
)
def test_other_adapters_that_peft_saves_are_accepted(thinktrim, settings):
    network = AutoModelForCausalLM.from_pretrained(STORED / "model")
    get_peft_model(network, LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained("other")
    assert "2 problems" in thinktrim(*EVALUATE, "other", "--engine", "transformers").out


def test_what_an_adapter_learnt_from_is_unknown_without_a_sound_record(adapter):
    assert learnt_from(adapter) is None
    assert learnt_from(adapter / "gone") is None
    (adapter / LEARNT_FROM).write_text("[")
    with pytest.raises(UserError, match="is damaged"):
        learnt_from(adapter)
