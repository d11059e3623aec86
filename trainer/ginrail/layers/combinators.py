"""Layers made of layers. A tuple stands for several values: it is spread over the next call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, MayChange
from ginrail.core import Layer, child, scan_chunks, splittable
from ginrail.core.frame import ByPath, current_frame

Layers = Sequence[Layer] | dict[str, Layer]
# Where in the state a chunked layer keeps what its chunks remembered.
REMEMBERED = "remembered_in_chunks"


@splittable
@dataclass(frozen=True)
class Serial:
    """Feeds each layer the output of the one before. A tuple is passed as several arguments.

    Args:
        layers: a list, whose layers are named by their index, or a dict, by their key.
    """

    layers: Layers

    def __call__(self, *inputs: Any) -> Any:
        output = inputs[0] if len(inputs) == 1 else inputs
        for layer in _children(self.layers):
            output = layer(*inputs)
            inputs = output if isinstance(output, tuple) else (output,)
        return output


@splittable
@dataclass(frozen=True)
class Parallel:
    """Gives each layer one of the inputs, and returns a tuple of their outputs.

    Args:
        layers: a list, or a dict by name, with one for each input.
    """

    layers: Layers

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(self.layers):
            raise UsageError(
                f"Parallel has {len(self.layers)} layers for {len(inputs)} inputs. "
                "Give it one for each, or use Branch to give every layer all the inputs."
            )
        return tuple(layer(x) for layer, x in zip(_children(self.layers), inputs, strict=True))


@splittable
@dataclass(frozen=True)
class Branch:
    """Gives every layer all the inputs, and returns a tuple of their outputs.

    Args:
        layers: a list, or a dict by name.
    """

    layers: Layers

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(layer(*inputs) for layer in _children(self.layers))


@splittable
@dataclass(frozen=True)
class Residual:
    """Adds a layer's output to its first input.

    Args:
        layer: takes all the inputs.
        shortcut: applied to the first input before the sum, as to change its width.
    """

    layer: Layer
    shortcut: Layer | None = None

    def __call__(self, x: jax.Array, *context: Any) -> jax.Array:
        shortcut = x if self.shortcut is None else child("shortcut", self.shortcut)(x)
        return shortcut + child("body", self.layer)(x, *context)


@splittable
@dataclass(frozen=True)
class Select:
    """Picks, reorders or repeats inputs. It returns a tuple, unless it picks only one.

    Args:
        indices: their positions, from 0.
    """

    indices: Sequence[int]

    def __call__(self, *inputs: Any) -> Any:
        if any(not -len(inputs) <= i < len(inputs) for i in self.indices):
            raise UsageError(f"Select can't take {list(self.indices)} from {len(inputs)} inputs.")
        picked = tuple(inputs[i] for i in self.indices)
        return picked[0] if len(picked) == 1 else picked


@splittable
@dataclass(frozen=True)
class Chunked:
    """Runs a layer on part of [batch, length, ...] at a time: the same result in less memory.

    Args:
        layer: treats each position alone.
        chunk_size: about how many tokens it is given at once.
    """

    layer: Layer
    chunk_size: MayChange[Count] = 1024

    def __call__(self, x: jax.Array) -> jax.Array:
        frame = current_frame()
        path, is_recording = frame.next_use(REMEMBERED), frame.recording

        def on_chunk(_: None, chunk: tuple[jax.Array, ByPath]) -> tuple[None, Any]:
            inner, (part, replayed) = current_frame(), chunk
            before, inner.recording = set(inner.state), is_recording
            inner.state.update(replayed)
            y, remembered = self.layer(part), {}
            # What the layer remembers is joined and cut as its input is.
            if inner is not frame and (is_recording or replayed):
                remembered = {k: inner.state.pop(k) for k in inner.state.keys() - before}
            return None, (y, {k: own for k, own in remembered.items() if _is_along(own, part)})

        chunks = x, frame.state.get(path, {})
        _, (y, remembered) = scan_chunks(on_chunk, None, chunks, self.chunk_size)
        if is_recording and remembered:
            frame.state[path] = remembered
        return y


def _is_along(values: Any, x: Any) -> bool:
    leading = jax.tree.leaves(x)[0].shape[:2]
    return all(value.shape[:2] == leading for value in jax.tree.leaves(values))


def _children(layers: Layers) -> list[Layer]:
    named = layers.items() if isinstance(layers, dict) else enumerate(layers)
    return [child(str(name), layer) for name, layer in named]
