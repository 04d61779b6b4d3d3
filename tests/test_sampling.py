import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from thinktrim.configs.model import Sampling
from thinktrim.engines.sampling import sample

DRAWS = 20_000


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(0.6, 0.95, -1), (1.1, 0.95, 20), (1, 0.3, -1), (2, 1, -1)]
)
def test_draws_follow_the_stock_samplers_distribution(temperature, top_p, top_k):
    logits = torch.randn(1, 60, generator=torch.Generator().manual_seed(0))
    stock = TemperatureLogitsWarper(float(temperature))(None, logits)
    stock = TopKLogitsWarper(top_k if top_k > 0 else 60)(None, stock)
    expected = TopPLogitsWarper(top_p)(None, stock).double().softmax(1)[0].numpy()

    sampling = Sampling(temperature=temperature, top_p=top_p, top_k=top_k)
    noise = [torch.Generator().manual_seed(seed) for seed in range(DRAWS)]
    counts = np.bincount(sample(logits.expand(DRAWS, -1), sampling, noise), minlength=60)
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[counts > 0], expected[counts > 0] * DRAWS).pvalue > 0.001
