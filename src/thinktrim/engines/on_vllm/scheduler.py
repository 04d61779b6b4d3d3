"""The server's scheduler: vLLM's own, but it prefills new prompts in groups, and speculates."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from thinktrim.engines.on_vllm.settings import extra_arg
from thinktrim.engines.on_vllm.speculation import TOKENS_A_PRIVATE_STEP, DraftSchedule

ADMIT_EVERY = 8  # steps


class GroupingScheduler(AsyncScheduler):
    """A step that only decodes is one CUDA graph; one that also prefills is a graph per layer,
    and takes the host far longer. Under load nearly every step would have a prompt to prefill.
    """

    def schedule(self, throttle_prefills: bool = False) -> Any:
        return super().schedule(throttle_prefills or self.current_step % ADMIT_EVERY != 0)


class SpeculativeScheduler(GroupingScheduler):
    """Asks for drafts in the steps that only decode, and only the policy's requests."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.speculation = DraftSchedule.of(self.vllm_config)

    def schedule(self, throttle_prefills: bool = False) -> Any:
        placeholders = [0] * self._drafts()  # the drafts themselves are on the GPU
        for request in self.running:
            request.spec_token_ids = placeholders
        # A prompt with one token left to compute would otherwise join in any step.
        most = len(self.running) if placeholders else self.scheduler_config.max_num_seqs
        self.max_num_running_reqs = most
        return super().schedule(throttle_prefills)

    def _drafts(self) -> int:
        admitting = self.prefill_capacity_bound or self.current_step % ADMIT_EVERY == 0
        if not self.running or (admitting and (self.waiting or self.skipped_waiting)):
            return 0
        if any(each.is_prefill_chunk or not extra_arg(each, "terms") for each in self.running):
            return 0
        lengths = [each.num_computed_tokens + 1 for each in self.running]
        drafts = self.speculation.drafts(len(lengths), sum(lengths), TOKENS_A_PRIVATE_STEP)
        return drafts if max(lengths) + drafts < self.max_model_len else 0

    def make_spec_decoding_stats(self, *_: Any, **__: Any) -> None:
        """vLLM's counters have no place for drafts that it was not configured for."""
