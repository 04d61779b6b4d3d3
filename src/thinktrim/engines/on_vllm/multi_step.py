"""Multi-step decoding: many forward passes for one call to vLLM's scheduler."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from thinktrim.engines.interface import Request
from thinktrim.engines.on_vllm.speculation import DraftSchedule


class MultiStepDecode:
    def __init__(
        self,
        scheduler: Any,
        executor: Any,
        speculation: DraftSchedule,
        running: dict[str, Request],
        ends: frozenset[int],
    ) -> None:
        self.scheduler, self.executor, self.speculation = scheduler, executor, speculation
        self.running, self.ends = running, ends
        self.plans: list[Any] = []
        self.rows: dict[str, Request] = {}  # past their prompts, and not finished
        self.reserved: dict[str, int] = {}  # the lengths that their KV blocks let them reach
        self.unread: dict[str, int] = {}  # the most tokens that the last plan will give them
        self.finished: list[str] = []

    def run(self, steps: int) -> list[str]:
        """Takes each row at most `steps` further, and returns the names of those that finished."""
        width = 1 + self.speculation.most(len(self.running))
        self.scheduler.num_lookahead_tokens = (steps - 1) * width
        launches = map(self._launch, chain(self._schedule(steps), self._decode(steps - 1)))
        # Each step is launched before the last is read, so the GPU does not wait for the host.
        for pending, _ in pairwise(chain(launches, [None])):
            if pending is not None:
                self._read(pending.result())
        return self.finished

    def _schedule(self, most: int) -> Iterator[Any]:
        """While the GPU prefills one batch, schedules the prompts that did not fit in it.

        It leaves out the rows that await a token, and can preempt only a partly prefilled prompt.
        """
        scheduler = self.scheduler
        while len(self.plans) < most:
            self.plans.append(plan := scheduler.schedule())
            self.unread = dict.fromkeys(plan.num_scheduled_tokens, 1)
            for name in plan.num_scheduled_tokens:
                if not (inner := scheduler.requests[name]).is_prefill_chunk:
                    self.rows[name] = self.running[name]
                    reach = inner.num_tokens + 1 + scheduler.num_lookahead_tokens
                    self.reserved[name] = min(reach, scheduler.max_model_len)
            yield plan
            if plan.total_num_scheduled_tokens < scheduler.max_num_scheduled_tokens:
                return

    def _decode(self, most: int) -> Iterator[Any]:
        """Plans of one more step for each row that has room for it, while enough rows are left."""
        from vllm.v1.core.sched.output import SchedulerOutput

        for _ in range(most):
            lengths = self._going()
            if not lengths or len(self.finished) > len(self.rows) // 2:
                return
            drafts = self.speculation.drafts(len(lengths), sum(lengths.values()))
            if drafts and any(at + drafts >= self.reserved[name] for name, at in lengths.items()):
                drafts = 0  # fewer would have no CUDA graph
            plan = SchedulerOutput.make_empty()
            plan.num_scheduled_tokens = self.unread = dict.fromkeys(lengths, 1 + drafts)
            plan.total_num_scheduled_tokens = len(lengths) * (1 + drafts)
            if drafts:  # only their number is read: the drafts themselves are on the GPU
                plan.scheduled_spec_decode_tokens = dict.fromkeys(lengths, [0] * drafts)
            cached = plan.scheduled_cached_reqs
            cached.req_ids, cached.new_block_ids = list(lengths), [None] * len(lengths)
            cached.num_computed_tokens = [length - 1 for length in lengths.values()]
            yield plan

    def _going(self) -> dict[str, int]:
        """The rows that surely have room for a token, and the most that their lengths can be."""
        lengths = {}
        for name, row in self.rows.items():
            tokens = len(row.ids) + self.unread.get(name, 0)
            if tokens < row.max_tokens and len(row.prompt) + tokens < self.reserved[name]:
                lengths[name] = len(row.prompt) + tokens
        return lengths

    def _launch(self, plan: Any) -> Any:
        self.executor.execute_model(plan, non_block=True)
        if plan.total_num_scheduled_tokens:
            return self.executor.sample_tokens(None, non_block=True)
        return None

    def _read(self, output: Any) -> None:
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            for token in tokens:
                if name in self.rows and self.rows[name].add(token, self.ends):
                    del self.rows[name]
                    self.finished.append(name)

    def report(self) -> None:
        """Brings the scheduler up to date, as if each row's last token had been its only one."""
        from vllm.v1.outputs import ModelRunnerOutput

        for name, row in self.rows.items():
            inner = self.scheduler.requests[name]
            skipped = row.ids[row.given + inner.num_output_tokens : -1]
            inner.append_output_token_ids(skipped)
            inner.num_computed_tokens += len(skipped)
        last = {name: row.ids[-1:] for name, row in self.rows.items()}
        for plan in self.plans:
            names = list(plan.num_scheduled_tokens)
            order = {name: index for index, name in enumerate(names)}
            tokens = [last.pop(name, []) for name in names]
            self.scheduler.update_from_output(plan, ModelRunnerOutput(names, order, tokens))
