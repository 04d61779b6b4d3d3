"""Follows training: saves it, judges each epoch by generating, and stops when none helps."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, set_seed

from thinktrim.configs.dpo import DpoConfig
from thinktrim.errors import UserError
from thinktrim.fine_tuning_dpo.checkpoints import (
    is_adapter,
    last_whole_checkpoint,
    reference_scores,
)
from thinktrim.fine_tuning_dpo.choice import Result, epoch_confidence, epochs_without_progress
from thinktrim.fine_tuning_dpo.evaluator import Evaluator
from thinktrim.fine_tuning_dpo.plan import Plan
from thinktrim.fine_tuning_dpo.trainer import PackedTrainer, processes
from thinktrim.models.adapters import record_learnt_from
from thinktrim.store.folders import epoch_folder

log = logging.getLogger(__name__)


class Epochs(TrainerCallback):
    def __init__(
        self,
        config: DpoConfig,
        trainer: PackedTrainer,
        evaluator: Evaluator,
        plan: Plan,
        seen_texts: list[str],
        on_progress: Callable[[], None],
    ) -> None:
        self.config, self.trainer, self.evaluator = config, trainer, evaluator
        self.plan, self.seen_texts, self.on_progress = plan, seen_texts, on_progress
        if (base := plan.swept_scores(plan.validation)) is None:
            base = evaluator.score(
                None, plan.validation, epoch_folder(config.out, 0) / "validation"
            )
        self.base = base
        self.results: dict[int, Result] = {}

    def run(self) -> dict[int, Result]:
        """Trains what is left, and returns each epoch's result on the validation problems."""
        for epoch in range(1, self.config.epochs + 1):
            if is_adapter(epoch_folder(self.config.out, epoch)):
                self._judge(epoch)
        if not self._finished():
            self.evaluator.start()  # an engine that cannot start should not cost an epoch
            saves = Path(self.trainer.args.output_dir)
            self.trainer.use_reference(reference_scores(self.trainer, saves / "reference.parquet"))
            self.trainer.add_callback(self)
            set_seed(self.config.seed)  # whatever was skipped above, dropout then draws alike
            self.trainer.train(resume_from_checkpoint=last_whole_checkpoint(saves))
        if not self.results:
            raise UserError(f"The adapters in {self.config.out} are damaged; use a new --out.")
        return dict(sorted(self.results.items()))

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.bar = tqdm(
            desc="dpo",
            initial=state.global_step,
            total=state.max_steps,
            unit=" steps",
            mininterval=1,
            disable=not state.is_world_process_zero,
        )

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.bar.update()
        ended = _ended_epoch(state)
        control.should_save = bool(ended) or state.global_step % self.config.save_every == 0
        control.should_log = bool(ended)
        # Before the save, so that a run never resumes past an epoch whose adapter is missing.
        folder = epoch_folder(self.config.out, ended)
        if ended and state.is_world_process_zero and not is_adapter(folder):
            shutil.rmtree(folder, ignore_errors=True)
            self.trainer.save_adapter(folder)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if epoch := _ended_epoch(state):
            processes().wait_for_everyone()
            self._judge(epoch)
            control.should_training_stop = self._finished()
        self.on_progress()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    def _judge(self, epoch: int) -> None:
        config, folder = self.config, epoch_folder(self.config.out, epoch)
        if processes().is_main_process:
            record_learnt_from(folder, self.seen_texts)
        scores = self.evaluator.validate(folder, self.plan.validation)
        confidence = epoch_confidence(epoch, config.epochs, self.results, config.max_accuracy_loss)
        self.results[epoch] = Result.of(scores, self.base, confidence, self.plan.importance)
        log.info("Epoch %d: %s.", epoch, self.results[epoch])

    def _finished(self) -> bool:
        idle = epochs_without_progress(self.results, self.config.max_accuracy_loss)
        return idle >= self.config.patience or self.config.epochs in self.results


def _ended_epoch(state: TrainerState) -> int:
    """The epoch that this step was the last of, or 0."""
    epoch, steps = divmod(state.global_step, state.max_steps // state.num_train_epochs)
    return 0 if steps else epoch
