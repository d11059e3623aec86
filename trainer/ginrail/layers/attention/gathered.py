"""Attention of each query to its own short list of keys, as in decoding and `hard_k`."""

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


def attend_to_recent(
    q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array, window: int | None
) -> jax.Array:
    """One decoding step over the last `window` tokens, or over all of them."""
    keys, values = cached("keys", k, position, window), cached("values", v, position, window)
    groups = q.reshape(*k.shape[:2], -1, q.shape[-1])
    scores = jnp.einsum("bhgd,bhnd->bhgn", groups, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[2]) <= position, scores, MASK_VALUE))
    return jnp.einsum("bhgn,bhnd->bhgd", weights.astype(values.dtype), values).reshape(q.shape)
