"""Exact attention, in which every query can see every key."""

from dataclasses import dataclass

import jax

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, MayChange, Positive, Rate
from ginrail.core import splittable
from ginrail.layers.attention.kernels.choice import exact_attention
from ginrail.layers.attention.kernels.mask import AttentionMask
from ginrail.layers.attention.self_attention import SharesKeyHeads
from ginrail.layers.attention.windowed import Windowed


@splittable
@dataclass(frozen=True)
class DotProductAttention(SharesKeyHeads, Windowed):
    """Exact attention, as a pattern for `SelfAttention`. Its memory is linear in the length.

    Args:
        causal: whether a query sees only itself and earlier tokens, rather than all.
        dropout: the rate of dropout on the attention weights.
        chunk_size: how many positions' scores are held at once, where no fused kernel applies.
        window: makes it a sliding window of so many tokens, the query's own included. It needs
            `causal`.
        next_values: as in `LSHAttention`, and so the keys are the queries. It needs `causal`.
        soft_cap: makes the scores `cap * tanh(scores / cap)`, as in Gemma 2. cuDNN has no such cap.
    """

    causal: bool = True
    dropout: Rate | None = None
    chunk_size: MayChange[Count] = 512
    window: Count | None = None
    next_values: bool = False
    soft_cap: Positive | None = None

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        if (self.window or self.next_values) and not self.causal:
            option = "window" if self.window else "next_values"
            raise UsageError(f"DotProductAttention.{option} needs causal attention. Unset one.")
        ids = None if mask is None else (mask, mask)
        visible = AttentionMask(self.causal, self.window, ids, self.soft_cap)
        return exact_attention(q, k, v, visible, rate, self.chunk_size)

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        if not self.causal:
            raise UsageError("Only causal attention can decode. Set DotProductAttention.causal.")
        return super().decode(q, k, v, position)
