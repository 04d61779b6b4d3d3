"""Drives one solution's job, and reads it as reasoning and an answer while it grows."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any, cast

from tokenizers.decoders import DecodeStream

from thinktrim.engines import Job, Request
from thinktrim.generation.thinking import Solution, Watcher
from thinktrim.grading.boxes import last_box
from thinktrim.models.prompts import FINAL_ANSWER, Prompter


class Reply:
    def __init__(self, job: Job[Solution], prompter: Prompter, limit: int | None) -> None:
        self.job, self.prompter, self.limit = job, prompter, limit or sys.maxsize
        # The last tokens may be the start of a forced closing, so they wait to be shown.
        self.unsettled = len(prompter.markers.closing)
        self.reasoning, self.answer = Text(prompter), Text(prompter)
        self.trunk: Request | None = None
        self.solution: Solution | None = None

    async def generate(
        self, run: Callable[[Request], Awaitable[None]], hung_up: Callable[[], bool]
    ) -> None:
        """Ends early, with no solution, when the client has gone or the limit is passed."""
        try:
            while not hung_up() and not (self.trunk and len(self.trunk.ids) > self.limit):
                for request in next(self.job):
                    if request.budget is not None:
                        self._follow(request, hung_up)
                    await run(request)
        except StopIteration as returned:
            self.solution = returned.value

    def _follow(self, trunk: Request, hung_up: Callable[[], bool]) -> None:
        self.trunk, self.watcher = trunk, (watcher := cast(Watcher, trunk.until))
        trunk.until = lambda ids: watcher(ids) or hung_up()
        trunk.max_tokens = min(trunk.max_tokens, self.limit + self.unsettled)

    def progress(self) -> tuple[str, str]:
        """The reasoning and the answer that have settled since the last call."""
        if self.trunk is None:
            return "", ""
        reasoning, answer = self._split(self.trunk.ids[: -self.unsettled])
        return self.reasoning.more(reasoning), self.answer.more(answer)

    def rest(self) -> tuple[str, str]:
        """Once `generate` has ended, all that `progress` has not given."""
        reasoning, answer = self._split(self._ids)
        texts = self.reasoning.rest(reasoning), self.answer.rest(answer)
        if self.ended != "length" and not self.answer.shown:
            # With no thinking tags, a model that ends by itself has answered inside its reasoning.
            return texts[0], f"{FINAL_ANSWER.lstrip()}{last_box(self.reasoning.shown)}}}"
        return texts

    @property
    def ended(self) -> str:
        if self.solution is None or self.solution.total_tokens > self.limit:
            return "length"
        return self.solution.ended

    @property
    def usage(self) -> dict[str, Any]:
        assert self.trunk is not None
        prompt = len(self.trunk.prompt)
        total = min(self.solution.total_tokens, self.limit) if self.solution else len(self._ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": total,
            "total_tokens": prompt + total,
            "completion_tokens_details": {"reasoning_tokens": len(self._split(self._ids)[0])},
        }

    @property
    def _ids(self) -> list[int]:
        source = self.solution or self.trunk
        return source.ids[: self.limit] if source else []

    def _split(self, ids: list[int]) -> tuple[list[int], list[int]]:
        thought = self.solution.thinking_tokens if self.solution else self.watcher.thought
        if thought is None:
            return ids, []
        close = self.prompter.markers.close
        return ids[:thought], [token for token in ids[thought:] if token != close]


class Text:
    """Decodes a growing list of tokens, holding back a character until all its bytes have come."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.stream = prompter, DecodeStream(skip_special_tokens=False)
        self.tokens, self.shown = 0, ""

    def more(self, ids: list[int]) -> str:
        fresh, self.tokens = ids[self.tokens :], len(ids)
        piece = fresh and self.stream.step(self.prompter.tokenizer.backend_tokenizer, fresh)
        return self._show(self.shown + (piece or ""))

    def rest(self, ids: list[int]) -> str:
        return self._show(self.prompter.decode(ids))

    def _show(self, text: str) -> str:
        before, self.shown = len(self.shown), text.lstrip()
        return self.shown[before:]
