"""Speculative decoding's parts, and its server. With no GPU, Triton interprets the kernel."""

import asyncio
from functools import cache

import numpy as np
import pytest
import torch

from tests.servers import PROBLEMS, ask, fit_folder, serving
from tests.test_engines import assert_as_plain_decoding, needs_vllm
from thinktrim.configs.model import Sampling
from thinktrim.engines import Request
from thinktrim.engines.monitor import NEVER, Monitor, Terms
from thinktrim.engines.on_vllm.speculation import DraftSchedule
from thinktrim.models.markers import Markers
from thinktrim.models.weights import best_device

VOCABULARY, LENGTH = 12, 60
# A budget, an effort, tokens given, and tokens between states. One row is left alone.
TERMS = [
    Terms(cut, effort, given, every, 0)
    for cut in (-3, 0, 17, 40, NEVER)
    for effort in (0, np.inf)
    for given in (0, 14)
    for every in (0, 7)
]


@cache
def toy_model(row, ids):
    """Logits, with their noise already added, and two layers' states."""
    noise = np.random.default_rng([row, len(ids), *ids])
    return torch.tensor(noise.normal(size=(3, VOCABULARY)), dtype=torch.float32)


class StopWhenFirstIsLarge:
    every = 7

    def to(self, device):
        return self

    def at(self, effort):
        return self

    def __call__(self, states, windows, positions):
        return states[:, 0] + windows[:, 0] - 1


def decode(markers, guess=None):
    """Each row's tokens and signals, and the steps taken. `guess(row, length)` gives drafts."""
    monitor, rows, steps = Monitor(markers, torch.device("cpu")), [() for _ in TERMS], 0
    monitor.use_rule(StopWhenFirstIsLarge())
    tickets = np.array([monitor.admit(terms) for terms in TERMS])
    while going := [row for row, ids in enumerate(rows) if len(ids) < LENGTH]:
        steps += 1
        drafts = [guess(row, len(rows[row])) if guess and steps % 5 else () for row in going]
        outputs = [
            torch.stack([toy_model(row, rows[row] + own[:n]) for n in range(len(own) + 1)])
            for row, own in zip(going, drafts, strict=True)
        ]
        outputs = torch.stack(outputs).squeeze(1).unbind(-2)
        progress = tickets[going], np.array([len(rows[row]) for row in going])
        tokens = torch.empty(outputs[0].shape[:-1], dtype=torch.long)

        def draw(logits=outputs[0], tokens=tokens):
            return tokens.copy_(logits.argmax(-1))

        if drafts[0]:
            accepted = monitor.verify(torch.tensor(drafts), draw, *outputs, *progress)
        else:
            monitor.sample(draw, *outputs, *progress)
            accepted = [0] * len(going)
        for row, drawn, count in zip(going, tokens.view(len(going), -1), accepted, strict=True):
            rows[row] += tuple(drawn[: 1 + count].tolist())
    signals = [monitor.release(t, e.given + LENGTH) for t, e in zip(tickets, TERMS, strict=True)]
    return [ids[:LENGTH] for ids in rows], signals, steps


@pytest.mark.parametrize("close", [[[1]], [[1, 2, 3], [4, 5], [6, 7, 8]], []])
@pytest.mark.parametrize("right", [1, 0.7])
def test_drafts_change_no_token_state_cut_or_score(close, right):
    markers = Markers(0, close, frozenset(), [9, 1, 10], [10], [2, 11], answer_tokens=4)
    plain, expected, _ = decode(markers)
    noise = np.random.default_rng(0)

    def guess(row, length):
        coming = (*plain[row][length:], 0, 0, 0)[:3]
        return tuple(t if noise.random() < right else (t + 1) % VOCABULARY for t in coming)

    tokens, signals, steps = decode(markers, guess)
    assert tokens == plain
    assert steps < 0.85 * LENGTH
    assert any(each.margin for each in expected)
    for found, wanted in zip(signals, expected, strict=True):
        assert found.token_scores == wanted.token_scores
        assert found.margin == pytest.approx(wanted.margin, abs=1e-5)
        np.testing.assert_array_equal(found.states, wanted.states)
        np.testing.assert_allclose(found.windows, wanted.windows, atol=2e-3)


def test_drafts_are_verified_only_where_they_pay():
    schedule = DraftSchedule({32: 5, 512: 1}, weights=80_000)
    assert schedule.drafts(rows=20, cached=20 * 100) == 5
    assert schedule.drafts(rows=400, cached=400 * 100) == 0
    assert schedule.drafts(rows=400, cached=400 * 2000) == 1
    assert schedule.drafts(rows=600, cached=600 * 2000) == 0


def on_device(*lists):
    return (torch.tensor(each, device=best_device()) for each in lists)


@pytest.fixture
def drafter(request):
    pytest.importorskip("triton")
    from thinktrim.engines.on_vllm.drafter import NgramDrafter, PrivateDrafter

    kind = PrivateDrafter if getattr(request, "param", None) == "private" else NgramDrafter
    return kind(slots=8, drafts=3, device=best_device())


@pytest.fixture
def propose(drafter):
    """`propose(slot, inputs, drawn)` is one step of a request, and returns its three drafts."""
    from thinktrim.engines.on_vllm.drafter import Step

    def step(slot, inputs, drawn, rejected=0, seeds=range(8)):
        forward = Step(*on_device(inputs, [0, len(inputs)], [drawn], [rejected]))
        drafter.propose(*on_device([slot], seeds), forward)
        return drafter.drafts[slot].tolist()

    return step


def test_the_kernel_drafts_what_followed_the_longest_match(propose):
    assert propose(0, [1, 2, 3, 150_000, 5, 6, 9, 3, 7, 8, 1, 2], [3]) == [150_000, 5, 6]


def test_the_kernel_drafts_from_other_requests_but_prefers_a_requests_own(propose):
    for seed in (0, 1):
        propose(seed, [1, 2, 3, 4, 5], [6])
    assert propose(2, [9, 1], [2]) == [3, 4, 5]
    assert propose(3, [1, 2, 7, 8, 9, 1], [2]) == [7, 8, 9]


def test_the_kernel_goes_on_from_the_last_step_without_its_rejected_drafts(propose):
    propose(0, [1, 2, 3], [4])
    propose(0, [4, 5, 8, 8], [5, 6, 9, 9], rejected=2)
    assert propose(0, [6, 7, 7, 7], [3, 9, 9, 9], rejected=3) == [4, 5, 6]


@pytest.mark.parametrize("drafter", ["private"], indirect=True)
def test_a_server_drafts_from_a_replys_own_requests_alone(drafter, propose):
    def first_step(slot, secret, inputs, drawn):
        drafter.admit(*on_device([slot], [secret]))
        return propose(slot, inputs, drawn, seeds=[42] * 8)

    ours, theirs = 2**62 + 1, 2**62 + 2
    first_step(0, ours, [1, 2, 3, 4, 5], [6])
    assert first_step(1, ours, [9, 1], [2]) == [3, 4, 5]
    # It has the same seed, and a slot whose last token was 5.
    assert first_step(0, theirs, [7, 1], [2]) == [0, 0, 0]
    assert propose(0, [2], [5]) == [0, 0, 0]


@needs_vllm
def test_drafts_change_neither_draws_nor_states_in_vllms_server(tiny, tmp_path, monkeypatch):
    from thinktrim.engines.on_vllm.server import Follower

    accepted, update = [], Follower.update

    def counting(follower, tokens, stopped):
        accepted.append(len(tokens) - 1)
        return update(follower, tokens, stopped)

    monkeypatch.setattr(Follower, "update", counting)
    memory = {"gpu_memory_utilization": 0.05, "cache_gib": 0.1}
    with serving(fit_folder(tmp_path, tiny()), engine="vllm", **memory) as server:
        ask(server, max_tokens=1)
        model = server.service.thinker.model
        prompts = [model.prompter.problem(problem.text) for problem in PROBLEMS]

        def generate(parents):
            accepted.clear()
            requests = [
                Request(prompt, 70, Sampling(), seed, states_every=13, parent=parent)
                for seed, (prompt, parent) in enumerate(zip(prompts, parents, strict=True))
            ]
            runs = map(server.backend.run, requests)
            for run in [asyncio.run_coroutine_threadsafe(run, server.loop) for run in runs]:
                run.result(60)
            return requests, sum(accepted) / sum(len(request.ids) for request in requests)

        # A random model's trace can be drafted only from an earlier copy of it.
        firsts, _ = generate([None] * len(prompts))
        _, by_strangers = generate([None] * len(prompts))
        requests, by_children = generate(firsts)
    assert by_children > max(0.2, 2 * by_strangers)
    assert_as_plain_decoding(requests, model)
