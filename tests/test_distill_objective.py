"""The gate and the loss against the method's check values, and against dense arithmetic."""

import numpy as np
import pytest
import torch

from thinktrim.configs.distill import Objective
from thinktrim.rp_opsd.gate import Moments, gate, phase_in
from thinktrim.rp_opsd.loss import ChunkedLoss, kl, token_terms
from thinktrim.rp_opsd.sampler import round_at_random

DEFAULT = Objective()


def draws(*shape, count):
    noise = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=noise, dtype=torch.float64) for _ in range(count)]


def test_the_first_argument_of_a_kl_is_the_teacher():
    sure, even = torch.tensor([[0.9, 0.1]]).log(), torch.tensor([[0.5, 0.5]]).log()
    assert kl(sure, even).item() == pytest.approx(0.368064, abs=1e-6)
    taught = token_terms(even * 1.1, sure * 1.1, even * 1.1, torch.ones(1), DEFAULT)
    anchored = token_terms(even * 1.1, even * 1.1, sure * 1.1, torch.zeros(1), DEFAULT)
    assert taught[0].tolist() == pytest.approx([0.368064, 0.368064, 0], abs=1e-6)
    assert anchored[0].tolist() == pytest.approx([0.2 * 0.368064, 0, 0.368064], abs=1e-6)


def test_the_gate_has_the_check_values_and_is_clipped():
    z = torch.tensor([-50, -5, -1, 0, 1, 5, 50], dtype=torch.float64)
    h = [0.050043, 0.050043, 0.163243, 0.525, 0.886757, 0.999957, 0.999957]
    a, moments = 3 + 2 * z, Moments(mean=3, std=2)
    assert gate(a, moments, 1, DEFAULT).tolist() == pytest.approx(h, abs=1e-6)
    assert gate(a, moments, 0.25, DEFAULT).tolist() == pytest.approx(0.75 + np.array(h) / 4, 1e-6)
    assert gate(a, moments, 0, DEFAULT).tolist() == [1] * 7


@pytest.mark.parametrize(
    ("steps", "alphas"),
    [(100, [0, 0, 0, 0, 0, 0.2, 0.4, 0.6, 0.8, 1, 1]), (40, [0, 0, 0.5, 1, 1]), (3, [0, 1, 1])],
)
def test_the_gate_waits_and_then_ramps(steps, alphas):
    assert [phase_in(step, steps, 0.05) for step in range(len(alphas))] == pytest.approx(alphas)


def test_the_moments_start_at_the_first_batch_and_then_move_slowly():
    first = Moments.after(None, torch.tensor([1, 3], dtype=torch.bfloat16), 0.99)
    assert first == Moments(mean=2, std=1)  # the population's deviation, not the sample's
    second = Moments.after(first, torch.tensor([0, 6], dtype=torch.bfloat16), 0.99)
    assert (second.mean, second.std) == pytest.approx((2.01, 1.02), abs=1e-6)
    assert Moments.after(None, torch.tensor([4.0]), 0.99).std == 1e-6


def test_a_tokens_gradient_has_the_closed_form():
    logits, g = draws(5, 11, count=3), torch.linspace(0, 1, 5, dtype=torch.float64)
    token_terms(logits[0].requires_grad_(), *logits[1:], g, DEFAULT)[:, 0].sum().backward()
    p, q, r = (torch.softmax(each.detach() / 1.1, 1) for each in logits)
    u, w = g[:, None], 0.2 * (1 - g[:, None])
    torch.testing.assert_close(logits[0].grad, ((u + w) * p - u * q - w * r) / 1.1)


@pytest.mark.parametrize("chunk", [1, 7, 23, 1000])
def test_chunks_give_the_dense_value_and_gradient(chunk):
    head = torch.nn.Linear(8, 50, dtype=torch.float64).requires_grad_(False)
    student, teacher, reference = draws(23, 8, count=3)
    g, weights = (each.sigmoid() for each in draws(23, count=2))

    def dense_kl(target, states, temperature):
        target, states = (torch.log_softmax(head(s) / temperature, 1) for s in (target, states))
        return torch.nn.functional.kl_div(states, target, log_target=True, reduction="none").sum(1)

    student.requires_grad_()
    taught, anchored = dense_kl(teacher, student, 1.1), dense_kl(reference, student, 1.1)
    dense = (weights * (g * taught + 0.2 * (1 - g) * anchored)).sum()
    rows = []
    head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    chunked = ChunkedLoss(head, DEFAULT, chunk)
    loss, _ = chunked(student, teacher, reference, g, weights)
    influence = chunked.divergence(teacher, reference)
    assert max(rows) <= chunk

    exactly = {"rtol": 1e-12, "atol": 1e-14}
    torch.testing.assert_close(loss, dense, **exactly)
    gradients = (torch.autograd.grad(3 * each, student) for each in (loss, dense))
    torch.testing.assert_close(*gradients, **exactly)
    torch.testing.assert_close(influence, dense_kl(teacher, reference, 1), **exactly)


@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_random_rounding_keeps_an_update_that_plain_rounding_erases(weight):
    noise, updated = torch.Generator().manual_seed(0), torch.full((400_000,), weight + 2e-4)
    assert (updated.bfloat16() == weight).all()
    assert round_at_random(updated, noise).double().mean() - weight == pytest.approx(2e-4, 0.05)
    untouched = torch.randn(1000).bfloat16()
    assert torch.equal(round_at_random(untouched.float(), noise), untouched)
