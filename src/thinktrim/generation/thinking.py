"""One solution: think within a budget, then answer. Every stage generates through these jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import ANSWER_TOKENS, OVERRUN_SHARE, OVERRUN_TOKENS, REPLY_TOKENS
from thinktrim.data.problems import Problem
from thinktrim.engines import Job, Request
from thinktrim.grading.boxes import last_box
from thinktrim.models.model import Model
from thinktrim.models.prompts import Markers

if TYPE_CHECKING:
    import numpy as np

type Ending = Literal["finished", "asked", "budget", "policy", "cut off"]


@dataclass(frozen=True)
class Solution:
    ids: list[int]
    thinking_tokens: int
    total_tokens: int
    ended: Ending
    trunk: Request = field(repr=False)

    @property
    def states(self) -> list["np.ndarray"]:
        return self.trunk.states


class Watcher:
    """Follows a request token by token: where its thinking ended, and when it has answered."""

    def __init__(
        self, markers: Markers, budget: int, checks: int | None, reply: int, limit: int
    ) -> None:
        self.markers, self.budget, self.checks = markers, budget, checks
        self.reply, self.limit = reply, limit
        self.closed_at: int | None = None
        self.cut_at: int | None = None
        self.box: Box | None = None
        self.thinking, self.cues = True, {markers.close, markers.closing[-1]}

    def __call__(self, ids: list[int]) -> bool:
        if self.thinking and ids[-1] not in self.cues:
            return False  # nearly every token, so this line is kept quick
        if self.box is not None:
            return self.box(ids)
        closing, count = self.markers.closing, len(ids)
        start = count - len(closing)
        if ids[-1] == closing[-1] and self._may_cut(start) and ids[start:] == closing:
            self.cut_at, self.box, self.thinking = start, Box(self.markers), False
        elif self.closed_at is None:
            if ids[-1] == self.markers.close:
                self.closed_at, self.thinking = count - 1, False
        elif count - self.closed_at > len(closing):  # so this close was the model's own
            return count - self.closed_at >= self.reply or count >= self.limit
        return False

    @property
    def thought(self) -> int | None:
        """Where the thinking ended. It is certain once a closing's worth of tokens has followed."""
        return self.closed_at if self.cut_at is None else self.cut_at

    def _may_cut(self, position: int) -> bool:
        checked = self.checks is not None and position > 0 and position % self.checks == 0
        still_open = self.closed_at is None or self.closed_at >= position
        return still_open and (position == self.budget or checked)


class Box:
    """Follows a forced answer from its opening brace, and says when it is complete."""

    def __init__(self, markers: Markers) -> None:
        self.nesting, self.depth, self.length = markers.nesting, 0, 0

    def __call__(self, ids: list[int]) -> bool:
        self.depth += self.nesting.get(ids[-1], 0)
        self.length += 1
        return self.depth <= 0 or self.length >= ANSWER_TOKENS


@dataclass(frozen=True)
class Thinker:
    """`prompted` says whether budgets are asked for in the prompt, or only enforced."""

    model: Model
    sampling: Sampling
    prompted: bool = False

    @classmethod
    def recorded(cls, model: Model, settings: Mapping[str, Any]) -> Self:
        """The thinker of a run that recorded these settings."""
        sampling = Sampling(**{f.name: settings.get(f.name, f.default) for f in fields(Sampling)})
        return cls(model, sampling, prompted=settings.get("control") == "prompted")

    def prompt(self, problem: Problem, budget: int) -> list[int]:
        return self.model.prompter.problem(
            problem.text, budget if self.prompted else None, problem.system
        )

    def cap(self, budget: int) -> int:
        """The most thinking that a budget allows."""
        overrun = max(min(OVERRUN_TOKENS, budget), int(budget * OVERRUN_SHARE))
        return budget + overrun * self.prompted

    @property
    def answer_room(self) -> int:
        return 2 * len(self.model.prompter.markers.closing) + ANSWER_TOKENS + 2

    def reserve(self, problems: Sequence[Problem], budget: int) -> None:
        prompts = ((problem.name, self.prompt(problem, budget)) for problem in problems)
        self.model.reserve(prompts, self.cap(budget) + self.answer_room, spare=REPLY_TOKENS)

    def first_state(self, problem: Problem) -> Request:
        """A request for the state that ends a prompt which names no budget."""
        prompt = self.model.prompter.problem(problem.text, system=problem.system)
        return Request(prompt, 1, self.sampling, seed=0, states_every=1, forkable=True)

    def solve(
        self,
        problem: Problem,
        budget: int,
        seed: int,
        *,
        states_every: int | None = None,
        checks: int | None = None,
        effort: float = 0,
        parent: Request | None = None,
    ) -> Job[Solution]:
        """`checks` is how often the engine's stop rule, if it has one, is asked at `effort`."""
        markers, prompt = self.model.prompter.markers, self.prompt(problem, budget)
        cap = self.cap(budget)
        room = self.model.context - len(prompt) - self.answer_room
        # A prompted budget covers the reply as well as the thinking.
        reply, limit = (
            (cap, cap) if self.prompted else (REPLY_TOKENS, min(cap + REPLY_TOKENS, room))
        )
        watcher = Watcher(markers, cap, checks, reply, limit)
        trunk = Request(
            prompt,
            max_tokens=max(limit, cap + len(markers.closing) + ANSWER_TOKENS),
            sampling=self.sampling,
            seed=seed,
            budget=cap,
            effort=effort,
            states_every=states_every,
            until=watcher,
            forkable=True,
            parent=parent,
        )
        yield [trunk]

        if watcher.cut_at is not None:
            ended: Ending = "budget" if watcher.cut_at == cap else "policy"
            return Solution(trunk.ids, watcher.cut_at, len(trunk.ids), ended, trunk)
        stopped = trunk.ids[-1] in markers.ends
        kept = trunk.ids[:-1] if stopped else trunk.ids
        thinking = len(kept) if watcher.closed_at is None else watcher.closed_at
        unclosed = markers.close is not None and watcher.closed_at is None
        answer = kept if markers.close is None else kept[thinking:]
        if last_box(self.model.prompter.decode(answer)) is not None:
            ended = "finished" if stopped else "budget"
            return Solution(trunk.ids, thinking, len(trunk.ids), ended, trunk)

        lead = markers.closing if unclosed else markers.asking
        asked = self._answer(trunk, kept + lead)
        yield [asked]
        total = len(trunk.ids) + len(lead) + len(asked.ids)
        ended = "asked" if stopped else "budget"
        return Solution(kept + lead + asked.ids, thinking, total, ended, trunk)

    def fork(self, solution: Solution, cuts: Sequence[int]) -> Job[dict[int, Solution]]:
        """What `solve` would have given with each of these budgets, at the cost of the answers."""
        closing, trunk = self.model.prompter.markers.closing, solution.trunk
        last = solution.thinking_tokens - (trunk.budget == solution.thinking_tokens)
        leads = {cut: trunk.ids[:cut] + closing for cut in cuts if cut <= last}
        answers = {cut: self._answer(trunk, lead) for cut, lead in leads.items()}
        yield list(answers.values())

        forks = dict.fromkeys(cuts, solution)
        for cut, answer in answers.items():
            ids = leads[cut] + answer.ids
            forks[cut] = Solution(ids, cut, len(ids), "budget", trunk)
        return forks

    def _answer(self, trunk: Request, lead: list[int]) -> Request:
        return Request(
            trunk.prompt + lead,
            ANSWER_TOKENS,
            self.sampling,
            trunk.seed,
            answering=True,
            until=Box(self.model.prompter.markers),
            parent=trunk,
        )
