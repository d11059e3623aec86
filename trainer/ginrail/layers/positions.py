"""What tells a model where a token stands."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Rate
from ginrail.core import Layer, child, mode, param, set_state, splittable, state
from ginrail.core.frame import current_frame, keeps_fault
from ginrail.core.keys import bits_at, coordinates
from ginrail.core.prefill import fill_cache, has_caches, prompt_length
from ginrail.core.sequences import first_position, sequence_parts
from ginrail.core.structure import structure
from ginrail.core.variables import Initializer
from ginrail.layers.dropout import Dropout, active_rate, drop
from ginrail.layers.initializers import Normal

_SMALL_NORMAL = Normal(0.1)
_RUN_ON = "positions don't restart with each packed document"


def positions(length: int) -> jax.Array:
    """[length] positions of the tokens at hand. In decoding, a counter carries on between calls."""
    if mode() != "decode":
        fill_cache("position", lambda _: prompt_length())
        start = first_position()
        return jnp.arange(length) if start is None else jnp.arange(length) + start
    if length != 1:
        raise UsageError(f"Decoding takes one token at a time, not {length}.")
    position = state("position", lambda: jnp.int32(0))
    set_state("position", position + 1)
    return position[None]


def positions_in_documents(mask: jax.Array | None) -> jax.Array | None:
    """[batch, length], counted from each document's start, if the mask numbers documents."""
    if mask is None or mask.dtype == bool or keeps_fault(_RUN_ON):
        return None
    length, start = mask.shape[1], first_position()
    if split := current_frame().sequence:
        mask = jax.lax.all_gather(mask, split.axis_name, axis=1, tiled=True)
    index = jnp.arange(mask.shape[1])
    found = index - jax.lax.cummax(jnp.where(mask != jnp.roll(mask, 1, 1), index, 0), axis=1)
    return found if start is None else jax.lax.dynamic_slice_in_dim(found, start, length, 1)


def require_documents(layer: Any, mask: jax.Array | None) -> None:
    """Refuses a layer that is given packed documents, but no mask to tell them apart."""
    name = getattr(layer, "__name__", type(layer).__name__)
    fault = f"{name} isn't told where packed documents start"
    if mask is None and current_frame().training.is_packed and not keeps_fault(fault):
        raise UsageError(
            f"{fault}. Have it take the model's second input, as in layer(x, mask), or set the "
            "data's pack = False."
        )


def add_positions(layer: Layer, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Runs a model's layer of positions, which may be one that takes no mask."""
    if mask is not None and len(inspect.signature(layer).parameters) > 1:
        return child("positions", layer)(x, mask)
    if mask is not None:
        require_documents(layer, None)
    return child("positions", layer)(x)


@splittable
@dataclass(frozen=True)
class LearntPositions:
    """Adds a learnt vector for each position to [batch, length, features].

    Positions restart with each document that the optional `mask` [batch, length] numbers.

    Args:
        max_len: the most positions that an input may have.
        init: the table's initializer.
    """

    max_len: Count
    init: Initializer = _SMALL_NORMAL

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        require_documents(self, mask)
        return AxialPositions(self.max_len, [self.max_len], init=self.init)(x, mask)


@splittable
@dataclass(frozen=True)
class AxialPositions:
    """Adds learnt positions to [batch, length, features], from one small table per grid axis.

    Positions restart with each document that the optional `mask` [batch, length] numbers.

    Args:
        max_len: the most positions that an input may have.
        shape: the grid that the positions fill. By default the smallest near-square that holds
            `max_len`.
        widths: how many of the features each axis supplies. By default equal shares.
        dropout: the rate of dropout on the position vectors.
        dropout_shared_axes: the axes of [batch, *shape, features] that share one mask.
        init: the tables' initializer.
    """

    max_len: Count
    shape: Sequence[Count] | None = None
    widths: Sequence[Count] | None = None
    dropout: Rate | None = None
    dropout_shared_axes: Sequence[int] = ()
    init: Initializer = _SMALL_NORMAL

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        require_documents(self, mask)
        batch, length, features = x.shape
        structure().max_lens.add(self.max_len)
        shape, widths = self._grid(length * sequence_parts(), features)
        # With no role, since under most names Muon takes them in runs that must resume.
        tables = [
            param(f"axis_{axis}", size, self.init, axes=(None, "model"))
            for axis, size in enumerate(zip(shape, widths, strict=True))
        ]
        dropout = Dropout(self.dropout, self.dropout_shared_axes, "position_dropout_rate")
        restarted = positions_in_documents(mask)
        if restarted is not None or has_caches() or sequence_parts() > 1:
            cell = jnp.unravel_index(positions(length), shape)
            own = cell if restarted is None else jnp.unravel_index(restarted, shape)
            found = jnp.concatenate([t[i] for t, i in zip(tables, own, strict=True)], -1)
            if (rate := active_rate(dropout.name, dropout.rate)) is None:
                return x + found
            example, _, feature = coordinates(x.shape)
            indices = [example, *(index[:, None] for index in cell), feature]
            return x + drop(found, bits_at(indices, dropout.shared_axes), rate)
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
