"""Trained networks as plain arrays, which run on numpy or, inside an engine, on torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type Array = Any  # numpy's or torch's: only operations that both have are used
type Layer = tuple[Array, Array]  # a kernel and a bias, each with a leading axis of members


def with_position(vectors: Array, positions: Array, xp: Any) -> Array:
    positions = positions[:, None]
    return xp.hstack([vectors, positions / 1000, xp.log(positions)])


@dataclass(frozen=True)
class Linear:
    kernel: Array
    bias: Array

    def __call__(self, inputs: Array) -> Array:
        return inputs @ self.kernel + self.bias

    def map(self, convert: Callable[[Array], Array]) -> "Linear":
        return Linear(convert(self.kernel), convert(self.bias))


@dataclass(frozen=True)
class Network:
    mean: Array
    scale: Array
    layers: list[Layer]
    skip: Layer | None

    def __call__(self, inputs: Array, xp: Any) -> Array:
        """The members' mean chances. `xp` is the module that the arrays belong to."""
        inputs = hidden = (inputs - self.mean) / self.scale
        for layer in self.layers[:-1]:
            hidden = _apply(layer, hidden).clip(0, None)
        logits = _apply(self.layers[-1], hidden)
        if self.skip is not None:
            logits += _apply(self.skip, inputs)
        return 0.5 + 0.5 * xp.tanh(logits / 2).mean(0)

    def map(self, convert: Callable[[Array], Array]) -> "Network":
        def both(layer: Layer) -> Layer:
            return convert(layer[0]), convert(layer[1])

        layers, skip = list(map(both, self.layers)), self.skip and both(self.skip)
        return Network(convert(self.mean), convert(self.scale), layers, skip)


def _apply(layer: Layer, inputs: Array) -> Array:
    kernel, bias = layer
    return inputs @ kernel + bias[:, None]
