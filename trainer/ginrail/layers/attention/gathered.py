"""Attention of each query to its own short list of keys, as in decoding and `hard_k`."""

import jax
import jax.numpy as jnp

from ginrail.core import decode_capacity, set_state, state

# Finite, so that a row with nothing visible gives no NaN.
HIDDEN = -1e30


def unit_length(x: jax.Array) -> jax.Array:
    squares = jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-12)).astype(x.dtype)


def scores_of(q: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    """[..., d] and [..., n, d] -> float32 [..., n]."""
    scores = jnp.einsum("...d,...nd->...n", q, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible, scores, HIDDEN)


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


def attend_to_recent(
    q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array, window: int | None
) -> jax.Array:
    """One decoding step over the last `window` tokens, or over all of them."""
    keys, values = cached("keys", k, position, window), cached("values", v, position, window)
    return mix(jax.nn.softmax(scores_of(q, keys, jnp.arange(keys.shape[2]) <= position)), values)
