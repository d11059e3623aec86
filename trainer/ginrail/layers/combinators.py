"""Layers made of layers. A tuple stands for several values: it is spread over the next call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ginrail.core import Layer, child, scan_chunks
from ginrail.errors import UsageError
from ginrail.ranges import Count

Layers = Sequence[Layer] | dict[str, Layer]


@dataclass(frozen=True)
class Serial:
    """Feeds each layer the output of the one before.

    The layers of a list are named by their index, and those of a dict by their key.
    """

    layers: Layers

    def __call__(self, *inputs: Any) -> Any:
        output = inputs[0] if len(inputs) == 1 else inputs
        for layer in _children(self.layers):
            output = layer(*inputs)
            inputs = output if isinstance(output, tuple) else (output,)
        return output


@dataclass(frozen=True)
class Parallel:
    """Gives each layer one of the inputs."""

    layers: Layers

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(self.layers):
            raise UsageError(
                f"Parallel has {len(self.layers)} layers for {len(inputs)} inputs. "
                "Give it one for each, or use Branch to give every layer all the inputs."
            )
        return tuple(layer(x) for layer, x in zip(_children(self.layers), inputs, strict=True))


@dataclass(frozen=True)
class Branch:
    """Gives every layer all the inputs."""

    layers: Layers

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(layer(*inputs) for layer in _children(self.layers))


@dataclass(frozen=True)
class Residual:
    """Adds the layer's output to its first input, or to a shortcut's output."""

    layer: Layer
    shortcut: Layer | None = None

    def __call__(self, x: jax.Array, *context: Any) -> jax.Array:
        kept = x if self.shortcut is None else child("shortcut", self.shortcut)(x)
        return kept + child("body", self.layer)(x, *context)


@dataclass(frozen=True)
class Select:
    """Picks, reorders or repeats inputs by index."""

    indices: Sequence[int]

    def __call__(self, *inputs: Any) -> Any:
        if any(not -len(inputs) <= i < len(inputs) for i in self.indices):
            raise UsageError(f"Select can't take {list(self.indices)} from {len(inputs)} inputs.")
        picked = tuple(inputs[i] for i in self.indices)
        return picked[0] if len(picked) == 1 else picked


@dataclass(frozen=True)
class Chunked:
    """Runs a position-wise layer on `chunk_size` tokens at a time, to the same result."""

    layer: Layer
    chunk_size: Count = 1024

    def __call__(self, x: jax.Array) -> jax.Array:
        return scan_chunks(lambda _, chunk: (None, self.layer(chunk)), None, x, self.chunk_size)[1]


def _children(layers: Layers) -> list[Layer]:
    named = layers.items() if isinstance(layers, dict) else enumerate(layers)
    return [child(str(name), layer) for name, layer in named]
