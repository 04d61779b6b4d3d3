"""One optimizer step, whose result does not depend on micro-batches or processes."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from torch import Tensor

from thinktrim.configs.distill import DistillConfig
from thinktrim.engines import Request
from thinktrim.rp_opsd.gate import Moments, gate, phase_in
from thinktrim.rp_opsd.loss import ChunkedLoss
from thinktrim.rp_opsd.policy import Pair, Policy
from thinktrim.rp_opsd.views import Views

# Tokens in a pass without gradients, and in a chunk of logits. A CPU likes what fits its caches.
PASS_TOKENS = {"cuda": 16384, "cpu": 2048}
CHUNK_TOKENS = {"cuda": 1024, "cpu": 256}
LONG_ROW = 2048  # tokens


@dataclass(frozen=True)
class Update:
    figures: dict[str, float]  # over all processes
    gates: list[list[float]]  # for each token of each of this process's completions


def start_accelerator(config: DistillConfig) -> Accelerator:
    if "ACCELERATE_USE_DEEPSPEED" in os.environ and not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        from deepspeed.ops import __compatible_ops__

        __compatible_ops__["deepspeed_shm_comm"] = False  # gloo does as well, and needs no compiler
    # Made first, this joins CPU processes over gloo, and still lets accelerate choose DeepSpeed.
    processes = PartialState(cpu=not torch.cuda.is_available()).num_processes
    share = config.effective_batch_size // processes
    # Processes must agree on the number of backward passes. One that is alone need not count them.
    alone = processes == 1 and "ACCELERATE_USE_DEEPSPEED" not in os.environ
    accelerator = Accelerator(
        gradient_accumulation_steps=1 if alone else -(-share // config.batch_size),
        log_with="wandb" if config.wandb else None,
    )
    if deepspeed := accelerator.state.deepspeed_plugin:
        deepspeed.deepspeed_config.update(
            train_micro_batch_size_per_gpu=config.batch_size,
            gradient_accumulation_steps=accelerator.gradient_accumulation_steps,
            gradient_clipping=config.max_grad_norm,
        )
    return accelerator


class Learner:
    def __init__(self, config: DistillConfig, policy: Policy, accelerator: Accelerator) -> None:
        self.config, self.policy, self.accelerator = config, policy, accelerator
        self.moments: Moments | None = None
        head, chunk = policy.network.get_output_embeddings(), CHUNK_TOKENS[accelerator.device.type]
        self.loss = ChunkedLoss(head, config, chunk, policy.compiled)
        adapter = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.adamw = torch.optim.AdamW(adapter, config.learning_rate, weight_decay=0, fused=True)
        self.student, self.optimizer = accelerator.prepare(policy, self.adamw)

    def learn(self, step: int, views: Sequence[Views], requests: Sequence[Request]) -> Update:
        """An update, between two measures of how far the sampler is from the policy."""
        probes = [request for request in requests if request.states_every]
        sampler_gap = self.gap(probes)
        update = self.update(step, views, [request.ids for request in requests])
        stale_gap = self.gap(probes)  # what a sampler that missed this update would show
        update.figures.update(sampler_gap=sampler_gap, stale_gap=stale_gap)
        return update

    def update(self, step: int, views: Sequence[Views], completions: Sequence[list[int]]) -> Update:
        """`step` counts from 0. Completions should be sorted by length."""
        student, with_solution, without_solution = (
            [(getattr(view, name), ids) for view, ids in zip(views, completions, strict=True)]
            for name in ("student", "with_solution", "without_solution")
        )
        frozen = self.config.teacher == "frozen"
        reference = self.states(student, frozen=True)
        teacher = self.states(with_solution, frozen)
        if self.config.gate:
            g = self.gate(step, teacher, self.states(without_solution, frozen))
        else:
            g = torch.ones(len(teacher), device=teacher.device)
        figures = self.descend(step, student, teacher, reference, g)
        gates = [part.tolist() for part in g.cpu().split([len(ids) for ids in completions])]
        return Update(figures | {"gate": float(_everywhere(g).mean())}, gates)

    def states(self, pairs: Sequence[Pair], frozen: bool = False) -> Tensor:
        most = PASS_TOKENS[self.accelerator.device.type]
        with self.policy.network.disable_adapter() if frozen else nullcontext(), torch.no_grad():
            return torch.cat([self.policy(batch) for batch in self.batches(pairs, most)])

    def batches(self, pairs: Sequence[Pair], most_tokens: int) -> list[tuple[Pair, ...]]:
        """Batches of `batch_size`, each joined to the last if they pad to at most `most_tokens`."""
        batches: list[tuple[Pair, ...]] = []
        for batch in batched(pairs, self.config.batch_size):
            if batches and _padded_tokens(batches[-1] + batch) <= most_tokens:
                batches[-1] += batch
            else:
                batches.append(batch)
        return batches

    def gate(self, step: int, with_solution: Tensor, without_solution: Tensor) -> Tensor:
        config, a = self.config, self.loss.divergence(with_solution, without_solution)
        self.moments = Moments.after(self.moments, _everywhere(a), config.gate_decay)
        return gate(a, self.moments, phase_in(step, config.steps, config.gate_warmup), config)

    def descend(
        self, step: int, pairs: Sequence[Pair], teacher: Tensor, reference: Tensor, g: Tensor
    ) -> dict[str, float]:
        config, accelerator = self.config, self.accelerator
        rate = config.learning_rate * (1 - step / config.steps)
        self.adamw.param_groups[0]["lr"] = rate
        # The mean over completions of each one's mean over its tokens.
        lengths = torch.tensor([len(ids) for _, ids in pairs])
        weights = (1 / (len(pairs) * lengths)).repeat_interleave(lengths).to(g.device)

        # Short rows share a pass, in less memory than a batch of long ones would take.
        counted = accelerator.gradient_accumulation_steps > 1
        most = 0 if counted else config.batch_size * min(config.max_new_tokens, LONG_ROW)
        sums, start = torch.zeros(3, device=g.device), 0
        for batch in self.batches(pairs, most):
            with accelerator.accumulate(self.student):
                student = self.student(batch)
                own = slice(start, start := start + len(student))
                loss, terms = self.loss(student, teacher[own], reference[own], g[own], weights[own])
                # `backward` divides by the accumulation steps, but the weights already average.
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)
                sums += terms
        norm = accelerator.clip_grad_norm_(self.policy.parameters(), config.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        means = _everywhere(sums[None]).mean(0).tolist()
        figures = dict(zip(("loss", "teacher_kl", "reference_kl"), means, strict=True))
        return figures | {"gradient_norm": float(norm), "learning_rate": rate}

    def gap(self, requests: Sequence[Request]) -> float:
        """KL(sampler ‖ policy as it is now), at the tokens where the sampler kept its states."""
        states = self.states([(request.prompt, request.ids) for request in requests])
        own = states.split([len(request.ids) for request in requests])
        now = torch.cat([s[:: r.states_every] for s, r in zip(own, requests, strict=True)])
        sampled = torch.from_numpy(np.concatenate([request.states for request in requests]))
        return self.loss.divergence(sampled.to(now), now).mean().item()


def _everywhere(rows: Tensor) -> Tensor:
    return torch.cat(gather_object([rows.cpu()]))


def _padded_tokens(pairs: Sequence[Pair]) -> int:
    return len(pairs) * max(len(prompt) + len(ids) for prompt, ids in pairs)
