"""Generates with the model in training: before it begins, or with any of its saved adapters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from accelerate.utils import DistributedType, gather_object
from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from thinktrim.configs.dpo import DpoConfig
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.sweep import SweepConfig
from thinktrim.data.problems import Problem
from thinktrim.engines import Engine, uses_vllm
from thinktrim.engines.on_transformers import TransformersEngine
from thinktrim.engines.on_vllm.engine import VllmEngine
from thinktrim.fine_tuning_dpo.trainer import processes
from thinktrim.generation.runtime import Runtime
from thinktrim.metrics import by_problem
from thinktrim.models.model import Model
from thinktrim.models.weights import best_device, load_weights
from thinktrim.stages.evaluate import evaluate
from thinktrim.stages.sweep import sweep
from thinktrim.store.folders import EPOCH_SWEEP, read_folder
from thinktrim.store.reference import full_thinking


class Evaluator:
    """One engine serves the whole run: vLLM beside the trainer, or the trainer's own network."""

    def __init__(
        self, config: DpoConfig, model: Model, length: int, sweeping: SweepConfig | None
    ) -> None:
        self.config, self.model, self.length = config, model, min(length, model.context)
        self.markers, self.sweeping = model.prompter.markers, sweeping
        # vLLM would take the trainers' process group for its own.
        alone = processes().distributed_type == DistributedType.NO
        self.on_vllm = alone and uses_vllm(config)
        self.vllm: VllmEngine | None = None

    @cached_property
    def network(self) -> Any:
        """Once a trainer has put an adapter on it, set this to the wrapped one."""
        network = load_weights(self.config, self.model.folder, best_device())
        if not self.on_vllm:
            TransformersEngine(network.eval(), self.markers, 1).check()
        return network

    def start(self) -> None:
        if self.on_vllm and self.vllm is None:
            config, folder = self.config, self.model.folder
            self.vllm = VllmEngine(
                config, folder, self.markers, self.length, lora_rank=config.lora_rank
            )

    def solve_untrained(
        self, model: Model, problems: Sequence[Problem], budget: int, out: Path
    ) -> pd.DataFrame:
        """The rollouts of a `model` that differs only in its prompts."""
        scoring = self.config.to(EvaluateConfig, budget=budget, out=out)
        return self._solve(scoring, Runtime(model, self._engine()), problems)

    def score(self, adapter: Path | None, problems: Sequence[Problem], out: Path) -> pd.DataFrame:
        """Each problem's accuracy and tokens."""
        with self._with_adapter(adapter) as runtime:
            return by_problem(
                self._solve(self.config.to(EvaluateConfig, out=out), runtime, problems)
            )

    def validate(self, adapter: Path, problems: Sequence[Problem]) -> pd.DataFrame:
        """As `score`. With `sweeping`, a policy can then be fitted on the very same traces."""
        if self.sweeping is None:
            return self.score(adapter, problems, adapter / "validation")
        out, to_fit_on = adapter / EPOCH_SWEEP, [replace(p, split="train") for p in problems]
        with self._with_adapter(adapter) as runtime:
            sweep(replace(self.sweeping, generated_dir=out), runtime, to_fit_on)
        return full_thinking(read_folder(out, "sweep"))

    def _solve(
        self, scoring: EvaluateConfig, runtime: Runtime, problems: Sequence[Problem]
    ) -> pd.DataFrame:
        """Processes share the work, and all get the result."""
        rank, count = processes().process_index, processes().num_processes
        if count > 1:
            scoring = scoring.to(EvaluateConfig, out=scoring.out / f"{rank + 1}-of-{count}")
        share = problems[rank::count]
        own = [evaluate(scoring, runtime, share, self.config.sweep)] if share else []
        return pd.concat(gather_object(own), ignore_index=True)

    def _engine(self) -> Engine:
        self.start()
        return self.vllm or TransformersEngine(
            self.network.eval(), self.markers, self.config.batch_size
        )

    @contextmanager
    def _with_adapter(self, adapter: Path | None) -> Iterator[Runtime]:
        runtime = Runtime(self.model.with_adapter(adapter), self._engine())
        if self.vllm:
            self.vllm.use_adapter(adapter and adapter.resolve())
            yield runtime
            return

        live = deepcopy(get_peft_model_state_dict(self.network, save_embedding_layers=False))
        if adapter:
            set_peft_model_state_dict(self.network, load_peft_weights(str(adapter), "cpu"))
        with nullcontext() if adapter else self.network.disable_adapter():
            yield runtime
        set_peft_model_state_dict(self.network, live)

    def close(self) -> None:
        if self.vllm is not None:
            self.vllm.close()
