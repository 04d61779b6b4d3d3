"""`thinktrim evaluate`: finds the model, then scores it in a language or within a budget."""

import json
from dataclasses import replace

from thinktrim.configs.distill import DISTILL_MODEL
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.errors import UserError
from thinktrim.models.adapters import ADAPTER_FILES, check_adapter
from thinktrim.rp_opsd import benchmarks
from thinktrim.stages import evaluate


def main(config: EvaluateConfig) -> None:
    config = replace(config, model=config.model or _default_model(config))
    (benchmarks if config.language else evaluate).main(config)


def _default_model(config: EvaluateConfig) -> str | None:
    if config.adapter is None:
        return config.benchmark and DISTILL_MODEL
    description = check_adapter(config.adapter) / ADAPTER_FILES[0]
    try:
        return json.loads(description.read_text())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{description} names no model; give --model.") from None
