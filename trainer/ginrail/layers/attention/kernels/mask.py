"""Which keys a query sees, and how strongly, as data, so that a kernel can skip the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class AttentionMask(NamedTuple):
    causal: bool = False
    # With `causal`: how many tokens a query sees, itself included.
    window: int | None = None
    # [batch, queries] and [batch, keys]. A query sees only keys with its own id.
    segment_ids: tuple[jax.Array, jax.Array] | None = None
    # Makes the scores `cap * tanh(scores / cap)`.
    soft_cap: float | None = None


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x.astype(jnp.float32) / cap)
