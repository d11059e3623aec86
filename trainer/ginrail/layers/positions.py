"""What tells a model where a token stands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ginrail.core import mode, param, set_state, state
from ginrail.core.variables import Initializer
from ginrail.errors import UsageError
from ginrail.layers.dropout import Dropout
from ginrail.layers.initializers import Normal
from ginrail.ranges import Count, Rate

_SMALL_NORMAL = Normal(0.1)


def positions(length: int) -> jax.Array:
    """[length] positions of the tokens at hand. In decoding, a counter carries on between calls."""
    if mode() != "decode":
        return jnp.arange(length)
    if length != 1:
        raise UsageError(f"Decoding takes one token at a time, not {length}.")
    position = state("position", lambda: jnp.int32(0))
    set_state("position", position + 1)
    return position[None]


def rotate(x: jax.Array, where: jax.Array) -> jax.Array:
    """Rotary positions: turns pairs of features of [batch, length, heads, d] by `where`."""
    half, odd = divmod(x.shape[-1], 2)
    if odd:
        raise UsageError(f"Rotary positions need an even d_head, not {x.shape[-1]}.")
    angles = where[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    # Without the barrier, XLA would compute the sines again for each example and head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


@dataclass(frozen=True)
class LearntPositions:
    """Adds a learnt vector for each position to [batch, length, features]."""

    max_len: Count
    init: Initializer = _SMALL_NORMAL

    def __call__(self, x: jax.Array) -> jax.Array:
        return AxialPositions(self.max_len, [self.max_len], init=self.init)(x)


@dataclass(frozen=True)
class AxialPositions:
    """Adds learnt positions to [batch, length, features], from one small table per grid axis.

    Positions fill a grid of `shape`, by default the smallest near-square that holds `max_len`.
    Each axis supplies `widths` of the features, by default equal shares. Dropout's
    `dropout_shared_axes` count the axes of [batch, *shape, features].
    """

    max_len: Count
    shape: Sequence[Count] | None = None
    widths: Sequence[Count] | None = None
    dropout: Rate | None = None
    dropout_shared_axes: Sequence[int] = ()
    init: Initializer = _SMALL_NORMAL

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, features = x.shape
        shape, widths = self._grid(length, features)
        tables = [
            param(f"axis_{axis}", size, self.init)
            for axis, size in enumerate(zip(shape, widths, strict=True))
        ]
        dropout = Dropout(self.dropout, self.dropout_shared_axes, "position_dropout_rate")
        if mode() == "decode":
            cell = jnp.unravel_index(positions(length), shape)
            return x + dropout(jnp.hstack([t[i] for t, i in zip(tables, cell, strict=True)]))
        # Broadcasting, unlike a look-up, has no scatter for its gradient.
        parts = [
            jax.lax.broadcast_in_dim(table, (batch, *shape, table.shape[1]), (axis, len(shape) + 1))
            for axis, table in enumerate(tables, 1)
        ]
        return x + dropout(jnp.concatenate(parts, -1)).reshape(batch, -1, features)[:, :length]

    def _grid(self, length: int, features: int) -> tuple[Sequence[int], Sequence[int]]:
        columns = math.isqrt(self.max_len - 1) + 1
        shape = self.shape or (-(-self.max_len // columns), columns)
        widths = self.widths or [(features + i) // len(shape) for i in range(len(shape))]
        if length > self.max_len:
            raise UsageError(
                f"The input has {length} positions, but max_len is "
                f"{self.max_len}. Raise it, or shorten the input."
            )
        if math.prod(shape) < self.max_len:
            raise UsageError(
                f"AxialPositions.shape {list(shape)} holds fewer than max_len = {self.max_len} "
                "positions. Enlarge it, or leave it unset."
            )
        if len(widths) != len(shape) or sum(widths) != features:
            raise UsageError(
                f"AxialPositions.widths {list(widths)} must be {len(shape)} numbers that add up "
                f"to the model's width, {features}."
            )
        return shape, widths
