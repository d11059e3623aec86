"""Layers that rearrange or pick from each example."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count


@dataclass(frozen=True)
class Flatten:
    """[batch, ...] -> [batch, features]."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(x.shape[0], -1)


@dataclass(frozen=True)
class Reshape:
    """[batch, ...] -> [batch, *shape].

    Args:
        shape: of one example. One size may be -1.
    """

    shape: Sequence[int]

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(x.shape[0], *self.shape)


@dataclass(frozen=True)
class Slice:
    """Slices an array along one axis.

    Args:
        start, stop, step: as in Python's `start:stop:step`.
        axis: the axis, where 0 is the batch.
    """

    start: int | None = None
    stop: int | None = None
    step: Count = 1
    axis: int = 1

    def __call__(self, x: jax.Array) -> jax.Array:
        if not -x.ndim <= self.axis < x.ndim:
            raise UsageError(
                f"Slice.axis is {self.axis}, but the input has {x.ndim} axes. Count them from 0."
            )
        return x[(slice(None),) * (self.axis % x.ndim) + (slice(self.start, self.stop, self.step),)]


@dataclass(frozen=True)
class Pick:
    """[batch, length, ...] and a position for each example -> [batch, ...]."""

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return jnp.asarray(x)[jnp.arange(len(x)), positions]
