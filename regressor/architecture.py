"""The network: a hidden state in, one logit for each thing to forecast out."""

from itertools import pairwise

import jax
from flax import nnx

from thinktrim.configs.fit import DROPOUT, WIDTHS


class BudgetMLP(nnx.Module):
    """With `skip`, a linear path runs beside the layers, and they start by adding nothing to it."""

    def __init__(self, inputs: int, outputs: int, *, skip: bool, rngs: nnx.Rngs) -> None:
        sizes = pairwise((inputs, *WIDTHS))
        self.layers = nnx.List([nnx.Linear(before, after, rngs=rngs) for before, after in sizes])
        self.dropout = nnx.Dropout(DROPOUT)
        start = nnx.initializers.zeros if skip else nnx.initializers.lecun_normal()
        self.head = nnx.Linear(WIDTHS[-1], outputs, kernel_init=start, rngs=rngs)
        self.skip = nnx.Linear(inputs, outputs, kernel_init=start, rngs=rngs) if skip else None

    def __call__(self, states: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
        rngs = None if dropout_key is None else nnx.Rngs(dropout_key)
        hidden = states
        for layer in self.layers:
            hidden = self.dropout(nnx.relu(layer(hidden)), deterministic=rngs is None, rngs=rngs)
        return self.head(hidden) + (0 if self.skip is None else self.skip(states))
