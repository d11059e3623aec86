"""Attention in which each earlier key brings the value of the token after it.

With the queries as keys, a token finds earlier contexts like its own, and learns how they went on.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ginrail.layers.attention.gathered import runs_of, with_heads

# Given values and a mask, it attends to the keys before each query, and not to the query's own.
# It also says which queries found none: [batch, length, heads or 1].
ToEarlierKeys = Callable[[jax.Array, jax.Array | None], tuple[jax.Array, jax.Array]]


def with_next_values(attend: ToEarlierKeys, v: jax.Array, mask: jax.Array | None) -> jax.Array:
    """A query that finds no key gets its own value."""
    # Within a run of the mask, the token after an earlier key is the query itself at the latest.
    y, is_alone = attend(jnp.roll(v, -1, 1), runs_of(mask))
    return jnp.where(is_alone[..., None], with_heads(v, y.shape[2]), y)
