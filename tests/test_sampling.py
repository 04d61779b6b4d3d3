"""Both samplers against transformers' own. With no GPU, Triton interprets the kernel."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from thinktrim.configs.model import Sampling
from thinktrim.engines.sampling import sample
from thinktrim.models.weights import best_device

ON_GPU = torch.cuda.is_available()


def in_torch(logits, sampling, draws):
    noise = [torch.Generator().manual_seed(seed) for seed in range(draws)]
    return sample(logits.expand(draws, -1), sampling, noise)


def in_triton(logits, sampling, draws):
    pytest.importorskip("triton")
    from thinktrim.engines.on_vllm.nucleus import LANES, draw

    with best_device():
        rows, settings = torch.arange(draws), torch.ones(50)
        return draw(
            logits.to(rows.device).expand(draws, -1),
            rows % 50,
            rows // 50,
            settings * sampling.temperature,
            settings * sampling.top_p,
            torch.arange(50) + 2**55,
            sampling.top_k,
            lanes=LANES if logits.shape[1] > LANES else 16,
        ).cpu()


def assert_stock(tokens, logits, sampling):
    size = logits.shape[1]
    stock = TemperatureLogitsWarper(float(sampling.temperature))(None, logits.double())
    stock = TopKLogitsWarper(sampling.top_k if sampling.top_k > 0 else size)(None, stock)
    expected = TopPLogitsWarper(sampling.top_p)(None, stock).softmax(1)[0].numpy() * len(tokens)
    counts = np.bincount(tokens, minlength=size)
    assert counts[expected == 0].sum() == 0
    # Rare tokens are pooled in order of their chances, so that the test's counts are large enough.
    order = np.argsort(expected)[-(expected > 0).sum() :]
    pools = np.unique(expected[order].cumsum() // (len(tokens) / 30), return_inverse=True)[1]
    found, wanted = (np.bincount(pools, values[order]) for values in (counts, expected))
    assert chisquare(found, wanted).pvalue > 0.001


def random_logits(size, spread=1):
    return spread * torch.randn(1, size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(0.6, 0.95, -1), (1.1, 0.95, 20), (1, 0.3, -1), (2, 1, -1)]
)
def test_torch_draws_from_the_stock_distribution(temperature, top_p, top_k):
    sampling, logits = (
        Sampling(temperature=temperature, top_p=top_p, top_k=top_k),
        random_logits(60),
    )
    assert_stock(in_torch(logits, sampling, 20_000), logits, sampling)


@pytest.mark.parametrize("top_k", [-1, 20])
def test_the_kernel_draws_from_the_stock_distribution(top_k):
    sampling, logits = Sampling(temperature=0.6, top_p=0.8, top_k=top_k), random_logits(60)
    assert_stock(in_triton(logits, sampling, 20_000 if ON_GPU else 200), logits, sampling)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_kernel_does_so_over_a_real_vocabulary():
    sampling, logits = Sampling(), random_logits(151_936, spread=2)
    assert_stock(in_triton(logits, sampling, 200_000), logits, sampling)


@pytest.mark.parametrize("sampler", [in_torch, in_triton])
def test_ties_do_not_widen_the_nucleus(sampler):
    logits = torch.tensor([[0, 0, -torch.inf, 0, 0]])
    assert set(sampler(logits, Sampling(top_p=0.45), 20).tolist()) == {0, 1}
