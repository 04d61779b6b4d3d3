"""Cross-fitted logistic regression in Flax, for the dynamic policy's probe and decision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from thinktrim.configs.fit import FOLDS, RIDGES
from thinktrim.regressor.ensemble import UNSEEN, standardiser
from thinktrim.regressor.network import Linear

MOST_ROWS = 32768  # a linear model gains little from more
BLOCK = 8192
STEPS = 80
BIAS_RIDGE = 1e-5  # keeps a bias finite where every label is alike


def fit_logistic(
    inputs: Callable[[np.ndarray], np.ndarray], targets: np.ndarray, folds: np.ndarray, seed: int
) -> tuple[Linear, np.ndarray]:
    """The mean of the folds' models, and each row's logits from a model that never saw its fold.

    `inputs` gives the rows that it is asked for, so that a large sweep's stay in half precision.
    """
    trained = np.random.default_rng(seed).permutation(np.flatnonzero(folds != UNSEEN))
    rows = np.sort(trained[:MOST_ROWS])
    padded = 1 << max(10, (len(rows) - 1).bit_length())  # so that few sizes are compiled
    x = np.zeros((padded, inputs(rows[:1]).shape[1]), np.float32)
    x[: len(rows)] = inputs(rows)
    mean, scale = standardiser(x[: len(rows)])
    x -= mean
    x /= scale
    y, real = targets[np.resize(rows, len(x))].astype(np.float32), np.arange(len(x)) < len(rows)
    held_out = folds[np.resize(rows, len(x)), None] == np.arange(FOLDS)

    # One layer holds a model for each ridge, fold and target.
    outputs = len(RIDGES) * FOLDS * y.shape[1]
    layer = nnx.Linear(x.shape[1], outputs, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    graph, start = nnx.split(layer)
    weights, losses = _minimise(
        graph, start, x, y, ~held_out & real[:, None], held_out & real[:, None]
    )

    fitted: Any = nnx.merge(graph, weights)
    # Each target takes its best ridge, and the standardising is folded into the weights.
    stacked = np.vstack([fitted.kernel[...], fitted.bias[...]])
    stacked = stacked.reshape(-1, len(RIDGES), FOLDS, y.shape[1]).transpose(2, 0, 1, 3)
    chosen = stacked[..., np.asarray(losses).argmin(0), np.arange(y.shape[1])]
    kernels = chosen[:, :-1] / scale[:, None]
    biases = chosen[:, -1] - mean @ kernels
    kernel, bias = (np.ascontiguousarray(each.mean(0), np.float32) for each in (kernels, biases))
    model = Linear(kernel, bias)

    logits = np.empty(targets.shape)
    for fold in (UNSEEN, *range(FOLDS)):
        blind = model if fold == UNSEEN else Linear(kernels[fold], biases[fold])
        among = np.flatnonzero(folds == fold)
        for block in np.array_split(among, 1 + len(among) // BLOCK):
            logits[block] = blind(inputs(block))
    return model, logits


@partial(jax.jit, static_argnums=0)
def _minimise(
    graph: Any, start: Any, x: jax.Array, y: jax.Array, seen: jax.Array, held_out: jax.Array
) -> tuple[Any, jax.Array]:
    """The weights, and each ridge's held-out loss for each target."""
    shape = len(RIDGES), FOLDS, y.shape[1]

    def losses(weights: Any, counted: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, weights)(x).reshape(-1, *shape)
        each = optax.sigmoid_binary_cross_entropy(logits, y[:, None, None])
        return jnp.einsum("nrft,nf->rt", each, counted / jnp.maximum(counted.sum(0), 1))

    def objective(weights: Any) -> jax.Array:
        layer = nnx.merge(graph, weights)
        sizes = (layer.kernel[...] ** 2).sum(0).reshape(len(RIDGES), -1).sum(1)
        penalty = sizes @ jnp.array(RIDGES) + BIAS_RIDGE * (layer.bias[...] ** 2).sum()
        return losses(weights, seen).sum() + penalty / 2

    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(objective)

    def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        weights, state = carry
        value, grad = value_and_grad(weights, state=state)
        updates, state = optimizer.update(
            grad, state, weights, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(weights, updates), state

    def unfinished(carry: tuple[Any, Any]) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < STEPS) & (optax.tree.norm(grad) > 3e-3))

    weights, _ = jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))
    return weights, losses(weights, held_out)
