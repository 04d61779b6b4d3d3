"""TRL's trainer, which owns the loss and the loop, given less work to do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer

from thinktrim.configs.dpo import DpoConfig
from thinktrim.errors import UserError, first_line
from thinktrim.fine_tuning_dpo.memory import parts_to_fit, set_recomputing, tokens_that_fit
from thinktrim.fine_tuning_dpo.packing import own_tokens, packed_forward
from thinktrim.fine_tuning_dpo.pairs import Pair
from thinktrim.models.packing import enable_packing
from thinktrim.models.weights import best_device, best_dtype

_RENAMED = hasattr(DPOConfig, "activation_checkpointing")  # varies by version
RECOMPUTE = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"


def processes() -> PartialState:
    """This process's place among those that `accelerate launch` started, if it did."""
    return PartialState(cpu=not torch.cuda.is_available())


def arguments(config: DpoConfig, folder: Path, **changes: Any) -> DPOConfig:
    """The recipe in TRL's words, with pairs kept whole."""
    device = best_device()
    args = DPOConfig(
        str(folder),
        loss_type=["sigmoid", "sft"],
        loss_weights=[config.dpo_weight, config.likelihood_weight],
        beta=config.beta,
        learning_rate=config.learning_rate,
        num_train_epochs=config.epochs,
        per_device_train_batch_size=config.pairs_per_step // config.parts,
        gradient_accumulation_steps=config.accumulation,
        max_length=None,
        seed=config.seed,
        use_cpu=device.type == "cpu",
        bf16=device.type == "cuda" and best_dtype(device) == torch.bfloat16,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **changes,
    )
    args._n_gpu = min(args.n_gpu, 1)  # TRL refuses several GPUs in one process
    return args


class PairTrainer(DPOTrainer):
    """`DPOTrainer` as it comes, on pairs that are token ids already, and with nothing sent out."""

    args: Any
    model: Any
    train_dataset: Any

    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        pairs: Sequence[Pair],
        config: DpoConfig,
        args: DPOConfig,
    ) -> None:
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            lora_dropout=config.lora_dropout,
            target_modules=list(config.lora_targets),
        )
        dataset = Dataset.from_list([vars(pair) for pair in pairs]).remove_columns("problem_id")
        super().__init__(
            network, args=args, train_dataset=dataset, processing_class=tokenizer, peft_config=lora
        )
        self.remove_callback(PrinterCallback)

    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset

    def _send_telemetry(self) -> None:
        return


class PackedTrainer(PairTrainer):
    """The same update with no padding or repeated tokens, and the reference scored once."""

    def __init__(
        self, network: Any, tokenizer: Any, pairs: Sequence[Pair], config: DpoConfig, folder: Path
    ) -> None:
        if not config.dpo_weight:  # a text that is the chosen one's copy costs nothing
            pairs = [replace(pair, rejected_ids=pair.chosen_ids) for pair in pairs]
        self.can_recompute = network.supports_gradient_checkpointing
        self.packs, self.most_tokens = enable_packing(network), tokens_that_fit(network)
        size, usual = config.pairs_per_step // config.parts, fmean(p.tokens for p in pairs)
        parts = parts_to_fit(size, self.most_tokens / usual) if self.packs else 1
        self.recipe = config = replace(config, accumulation=config.accumulation * parts)
        args = arguments(
            config,
            folder,
            disable_dropout=False,
            pad_to_multiple_of=None,
            ddp_find_unused_parameters=False,
            save_total_limit=2,
            **{RECOMPUTE: self.can_recompute},
        )
        super().__init__(network, tokenizer, pairs, config, args)

    def score_reference(self) -> torch.Tensor:
        """A row a pair. TRL's own pass first hashes every weight, and is lost in a kill."""
        if not self.recipe.dpo_weight:
            return torch.zeros(len(self.train_dataset), 2)
        batches = self.accelerator.prepare_data_loader(
            torch.utils.data.DataLoader(
                self.train_dataset,
                self.args.per_device_train_batch_size,
                collate_fn=self.data_collator,
            )
        )
        scores = []
        for batch in tqdm(batches, "reference", disable=not self.is_world_process_zero()):
            with _fitting():
                both = self.compute_ref_log_probs(self._forward(self.model), batch)
            scores.append(self.accelerator.gather_for_metrics(torch.stack(both, dim=1)))
        return torch.cat(scores).cpu()

    def use_reference(self, scores: torch.Tensor) -> None:
        for name, column in zip(("ref_chosen_logps", "ref_rejected_logps"), scores.T, strict=True):
            self.train_dataset = self.train_dataset.add_column(name, column.tolist())
        self.precompute_ref_logps = True

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: Any) -> tuple[Any, Any]:
        """An update's parts, and the mean count of chosen tokens in one, over all processes."""
        parts, _ = super().get_batch_samples(batches, count, device)
        tokens = torch.stack([_chosen_tokens(part) for part in parts]).to(device)
        return parts, self.accelerator.gather(tokens).mean()

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # TRL averages the likelihood over a part's own tokens, so a split would change the update.
        share = 1 if num_items_in_batch is None else _chosen_tokens(inputs) / num_items_in_batch
        self.loss_weights = [self.recipe.dpo_weight, self.recipe.likelihood_weight * share]
        return super().compute_loss(self._forward(model), inputs, return_outputs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
        tokens = int(own_tokens(ids, real).sum()) if self.packs else ids.numel()
        set_recomputing(self.model, self.can_recompute and tokens > self.most_tokens)
        # PEFT would cast each input up to the adapter's float32, for autocast to cast it back.
        with disable_input_dtype_casting(self.model, active=self.args.bf16), _fitting():
            return super().training_step(model, inputs, *args, **kwargs)

    def _forward(self, model: Any) -> Any:
        return partial(packed_forward, model) if self.packs else model

    def save_adapter(self, folder: Path, weights: Any = None) -> None:
        with _writing(folder):
            self.model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        """No tokenizer, and no pickle of the arguments."""
        if self.args.should_save:
            self.save_adapter(Path(output_dir), state_dict)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with _writing(self.args.output_dir):
            super()._save_checkpoint(model, trial)


@contextmanager
def _writing(folder: Path | str) -> Iterator[None]:
    """Neither safetensors nor torch raises an OSError on a full disk."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        raise UserError(
            f"{folder} could not be written ({first_line(error)}); free some space and run the same"
            " command again; finished work is kept."
        ) from error


@contextmanager
def _fitting() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "Training ran out of memory; raise --accumulation or lower --gpu-memory-utilization,"
            " and run the same command again; finished work is kept."
        ) from error


def _chosen_tokens(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return batch["completion_mask"].chunk(2)[0].sum().float()
