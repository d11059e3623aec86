"""Exact attention, in which every query can see every key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ginrail.core import random_bits, scan_chunks
from ginrail.errors import UsageError
from ginrail.layers.attention.gathered import HIDDEN, attend_to_recent
from ginrail.layers.dropout import drop
from ginrail.ranges import Count, Rate


@dataclass(frozen=True)
class DotProductAttention:
    """A query sees itself and all earlier tokens, or all tokens if not `causal`.

    It holds the scores of `chunk_size` positions at a time, so memory is linear in the length.
    """

    causal: bool = True
    dropout: Rate | None = None
    chunk_size: Count = 512
    shares_keys: ClassVar[bool] = False

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        def visible(where: jax.Array) -> jax.Array:
            seen = (jnp.arange(k.shape[1]) <= where[..., None]) | (not self.causal)
            if mask is None:
                return seen
            return seen & (jnp.take_along_axis(mask, where, 1)[..., None] == mask[:, None])

        return exact_attention(q, k, v, visible, rate, self.chunk_size)

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        if not self.causal:
            raise UsageError("Only causal attention can decode. Set DotProductAttention.causal.")
        return attend_to_recent(q, k, v, position, window=None)


def exact_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visible: Callable[[jax.Array], jax.Array],
    rate: jax.Array | None,
    chunk_size: int,
) -> jax.Array:
    """`visible` maps query positions [batch, queries] to a mask [batch, queries, keys]."""
    batch, length, heads, _ = q.shape

    def attend(_: None, chunk: Any) -> tuple[None, jax.Array]:
        q, where = chunk
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(visible(where)[:, None], scores, HIDDEN))
        if rate is not None:
            bits = random_bits((batch, q.shape[1], heads, k.shape[1]))
            weights = drop(weights, bits.swapaxes(1, 2), rate)
        return None, jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    where = jnp.broadcast_to(jnp.arange(length), (batch, length))
    return scan_chunks(attend, None, (q, where), batch * chunk_size)[1]
