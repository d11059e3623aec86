"""Attention of each query to its own short list of keys, as in decoding and `hard_k`."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core import decode_capacity, set_state, state
from ginrail.core.prefill import fill_cache

# Finite, so that a row with nothing visible gives no NaN.
MASK_VALUE = -1e30


def unit_length(x: jax.Array) -> jax.Array:
    squares = jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-12)).astype(x.dtype)


def with_heads(x: jax.Array, heads: int) -> jax.Array:
    """Repeats each head of [batch, length, heads, d] for its run of query heads."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], 2)


def runs_of(mask: jax.Array | None) -> jax.Array | None:
    """Gives each run of equal numbers in [batch, length] a number of its own."""
    return None if mask is None else (mask != jnp.roll(mask, 1, 1)).cumsum(1)


def scores_of(q: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    """[..., d] and [..., n, d] -> float32 [..., n]."""
    scores = jnp.einsum("...d,...nd->...n", q, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible, scores, MASK_VALUE)


def mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    """[..., n] and [..., n, d] -> [..., d]."""
    return jnp.einsum("...n,...nd->...d", weights.astype(values.dtype), values)


def cached(name: str, new: jax.Array, position: jax.Array, size: int | None) -> jax.Array:
    """Writes [batch, heads, d] into a ring of `size` tokens: [batch, heads, size, d].

    A size of None holds every token of the decoding.
    """
    batch, heads, d = new.shape
    ring = state(name, lambda: jnp.zeros((batch, heads, size or decode_capacity(), d), new.dtype))
    ring = jax.lax.dynamic_update_index_in_dim(ring, new, position % ring.shape[2], 2)
    set_state(name, ring)
    return ring


def fill_ring(name: str, x: jax.Array, length: Any) -> None:
    """Leaves what `cached` would, after the first `length` tokens of [batch, length, heads, d]."""

    def filled(ring: jax.Array) -> jax.Array:
        size, tokens = ring.shape[2], x.swapaxes(1, 2)
        if x.shape[1] <= size:  # The padding's slots are written again before they are seen.
            return jax.lax.dynamic_update_slice_in_dim(ring, tokens.astype(ring.dtype), 0, 2)
        latest = length - 1 - (length - 1 - jnp.arange(size)) % size
        return tokens.take(jnp.maximum(latest, 0), 2)

    fill_cache(name, filled)


class FillsCache(abc.ABC):
    """A pattern that reads a prompt in one pass. Others read it a token at a time.

    `prefill` leaves the state that `decode` would, after the first `length` tokens.
    """

    @abc.abstractmethod
    def prefill(self, q: jax.Array, k: jax.Array, v: jax.Array, length: Any) -> None: ...
