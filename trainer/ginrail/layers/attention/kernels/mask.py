"""Which keys a query sees, as data, so that a kernel can skip the others."""

from typing import NamedTuple

import jax


class AttentionMask(NamedTuple):
    causal: bool = False
    # With `causal`: how many tokens a query sees, itself included.
    window: int | None = None
    # [batch, queries] and [batch, keys]. A query sees only keys with its own id.
    segment_ids: tuple[jax.Array, jax.Array] | None = None
