"""Trains an ensemble of networks so that each training row has a member that never saw it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from thinktrim.configs.fit import Recipe
from thinktrim.regressor.architecture import BudgetMLP
from thinktrim.regressor.network import Network

UNSEEN = -1  # the fold of rows that no member trains on
RIDGES = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100)  # times the number of inputs
SAMPLE_ROWS = 16384  # enough for the probe, and to tell whether training still helps
CHECK_STEPS = (8, 100)  # an epoch between checks, held within these
PATIENCE, MOST_STEPS, SMOOTHING = 3, 6000, 0.9
BLOCK = 512  # rows forecast at once; one size means one compilation

type Weights = Any

jax.config.update("jax_platforms", "cpu")  # on a GPU it would take the memory that vLLM needs


def standardiser(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and scale. A column that never varies is scaled to nothing."""
    spread = values.std(0)
    return values.mean(0), np.where(spread > 1e-6, spread, np.inf).astype(np.float32)


class Ensemble:
    """Member k leaves out fold k. Every target lies between 0 and 1."""

    def __init__(
        self, inputs: np.ndarray, folds: np.ndarray, outputs: int, recipe: Recipe, seed: int
    ) -> None:
        self.inputs, self.folds, self.recipe = inputs, folds, recipe
        self.rng = np.random.default_rng(seed)
        self.rows = np.flatnonzero(folds != UNSEEN)
        self.sample = np.sort(self.rng.permutation(self.rows)[:SAMPLE_ROWS])
        size = inputs.shape[1]
        self.mean, self.scale = np.zeros(size, np.float32), np.ones(size, np.float32)
        if recipe.careful:
            self.mean, self.scale = standardiser(inputs[self.sample].astype(np.float32))

        def member(key: jax.Array) -> BudgetMLP:
            return BudgetMLP(size, outputs, skip=recipe.careful, rngs=nnx.Rngs(key))

        self.key = jax.random.key(seed)
        members = nnx.jit(nnx.vmap(member))(jax.random.split(self.key, recipe.folds))
        self.graph, self.weights = nnx.split(members)

    def fit(self, targets: np.ndarray) -> np.ndarray:
        """Returns each row's forecast by members that never saw it."""
        if self.recipe.careful:
            self._start_from_probe(targets)

        batch = min(self.recipe.batch_size, len(self.rows))
        epoch = -(-len(self.rows) // batch)
        if not self.recipe.careful:
            *_, self.weights = self._descend(targets, batch, self.recipe.epochs * epoch, epoch, 0)
            return self.forecast(self.weights, np.arange(len(targets)))

        def held_out_loss(weights: Weights) -> float:
            return _cross_entropy(self.forecast(weights, self.sample), targets[self.sample])

        best, waited = held_out_loss(self.weights), 0
        steps = min(self.recipe.epochs * epoch, MOST_STEPS)
        for weights in self._descend(
            targets, batch, steps, np.clip(epoch, *CHECK_STEPS), SMOOTHING
        ):
            loss = held_out_loss(weights)
            waited = 0 if loss < 0.995 * best else waited + 1
            if loss < best:
                best, self.weights = loss, weights
            if waited == PATIENCE:
                break
        return self.forecast(self.weights, np.arange(len(targets)))

    def _descend(
        self, targets: np.ndarray, batch: int, steps: int, every: int, smoothing: float
    ) -> Iterator[Weights]:
        """Yields a moving average of the weights every so many steps."""
        weights = average = self.weights
        state = _optimizer(self.recipe).init(weights)
        order = np.empty(0, int)
        for step in range(1, steps + 1):
            if len(order) < batch:
                order = np.concatenate([order, self.rng.permutation(self.rows)])
            rows, order = order[:batch], order[batch:]
            seen = ~self._left_out(rows)
            weights, state, average, self.key = _step(
                self.graph, self.recipe, smoothing, weights, state, average, self.key,
                self._standard(rows), targets[rows], seen,
            )  # fmt: skip
            if step % every == 0:
                yield average

    def forecast(self, weights: Weights, rows: np.ndarray) -> np.ndarray:
        blocks = []
        for start in range(0, len(rows), BLOCK):
            block = rows[start : start + BLOCK]
            padded = np.resize(block, BLOCK)
            chances = np.asarray(_chances(self.graph, weights, self._standard(padded)))
            voters = self._left_out(padded)
            voters |= ~voters.any(0)
            blocks.append(np.einsum("kr,kro->ro", voters / voters.sum(0), chances)[: len(block)])
        return np.concatenate(blocks).astype(np.float32)

    def export(self) -> Network:
        def arrays(layer: Any) -> tuple[np.ndarray, np.ndarray]:
            return np.array(layer.kernel[...]), np.array(layer.bias[...])

        members: Any = nnx.merge(self.graph, self.weights)
        layers = [arrays(layer) for layer in (*members.layers, members.head)]
        return Network(self.mean, self.scale, layers, members.skip and arrays(members.skip))

    def _standard(self, rows: np.ndarray) -> np.ndarray:
        return (self.inputs[rows] - self.mean) / self.scale

    def _left_out(self, rows: np.ndarray) -> np.ndarray:
        members = np.arange(self.recipe.folds)[:, None]
        return (self.folds[rows] == members) & (self.recipe.folds > 1)

    def _start_from_probe(self, targets: np.ndarray) -> None:
        """Ridge regression is hard to beat on few problems, so the network starts out as one."""
        x, y = self._standard(self.sample), targets[self.sample]
        left_out, size = self._left_out(self.sample), x.shape[1]
        gram = x.T @ x
        kernels, biases = np.empty((len(RIDGES), len(left_out), size, y.shape[1]), np.float32), []
        for member, out in enumerate(left_out):
            base = (y[~out].sum(0) + 0.5) / ((~out).sum() + 1)
            # One Newton step of logistic regression, taken from the base rates.
            pull = x[~out].T @ ((y[~out] - base) / (base * (1 - base)))
            values, vectors = np.linalg.eigh(gram - x[out].T @ x[out])
            for index, ridge in enumerate(RIDGES):
                kernels[index, member] = vectors @ (
                    vectors.T @ pull / (values[:, None] + ridge * size)
                )
            biases.append(np.log(base / (1 - base)))

        def held_out_loss(kernel: np.ndarray) -> float:
            logits = np.empty_like(y)
            for member, out in enumerate(left_out):
                logits[out] = x[out] @ kernel[member] + biases[member]
            return _cross_entropy(0.5 + 0.5 * np.tanh(logits / 2), y)

        members: Any = nnx.merge(self.graph, self.weights)
        members.skip.kernel[...] = jnp.asarray(min(kernels, key=held_out_loss))
        members.skip.bias[...] = jnp.asarray(np.stack(biases), jnp.float32)
        _, self.weights = nnx.split(members)


def _cross_entropy(chances: np.ndarray, targets: np.ndarray) -> float:
    chances = chances.clip(1e-6, 1 - 1e-6)
    return float(-(targets * np.log(chances) + (1 - targets) * np.log1p(-chances)).mean())


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    return optax.adamw(recipe.learning_rate, weight_decay=recipe.weight_decay)


@partial(jax.jit, static_argnums=0)
def _chances(graph: Any, weights: Weights, inputs: jax.Array) -> jax.Array:
    return jax.vmap(lambda member: jax.nn.sigmoid(nnx.merge(graph, member)(inputs)))(weights)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    graph: Any,
    recipe: Recipe,
    smoothing: float,
    weights: Weights,
    state: Any,
    average: Weights,
    key: jax.Array,
    inputs: jax.Array,
    targets: jax.Array,
    seen: jax.Array,
) -> tuple[Weights, Any, Weights, jax.Array]:
    def loss(member: Weights, key: jax.Array, seen: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, member)(inputs, key)
        return (optax.sigmoid_binary_cross_entropy(logits, targets) * seen[:, None]).mean()

    keys = jax.random.split(key, recipe.folds + 1)
    gradients = jax.vmap(jax.grad(loss))(weights, keys[1:], seen)
    updates, state = _optimizer(recipe).update(gradients, state, weights)
    weights = optax.apply_updates(weights, updates)
    return weights, state, optax.incremental_update(weights, average, 1 - smoothing), keys[0]
