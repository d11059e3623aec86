"""Exact attention, in which every query can see every key."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from ginrail.core import random_bits
from ginrail.errors import UsageError
from ginrail.layers.attention.gathered import HIDDEN, attend_to_recent
from ginrail.layers.dropout import drop
from ginrail.ranges import Rate


@dataclass(frozen=True)
class DotProductAttention:
    """A query sees itself and all earlier tokens, or all tokens if not `causal`."""

    causal: bool = True
    dropout: Rate | None = None
    shares_keys: ClassVar[bool] = False

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        if self.causal:
            scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, HIDDEN)
        if mask is not None:
            scores = jnp.where(mask[:, None, :, None] == mask[:, None, None, :], scores, HIDDEN)
        weights = jax.nn.softmax(scores)
        if rate is not None:
            weights = drop(weights, random_bits(weights.shape), rate)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        if not self.causal:
            raise UsageError("Only causal attention can decode. Set DotProductAttention.causal.")
        return attend_to_recent(q, k, v, position, window=None)
