"""Attention to a sliding window."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ginrail.base.ranges import Count, Rate
from ginrail.core import examplewise, splittable
from ginrail.layers.attention import banded
from ginrail.layers.attention.gathered import runs_of
from ginrail.layers.attention.kernels.choice import fused_attention, wants_a_kernel
from ginrail.layers.attention.kernels.mask import AttentionMask
from ginrail.layers.attention.windowed import Windowed


@splittable
@dataclass(frozen=True)
class LocalAttention(Windowed):
    """Causal attention in a sliding window, as a pattern for `SelfAttention`.

    Args:
        window: how many tokens a query sees, itself included.
        dropout: the rate of dropout on the attention weights.
        next_values: as in `LSHAttention`, and so the keys are the queries.
    """

    window: Count = 64
    dropout: Rate | None = None
    next_values: bool = False

    @examplewise
    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        if wants_a_kernel():
            runs = runs_of(mask)  # As in a band, a document is a run of equal numbers.
            visible = AttentionMask(True, self.window, None if runs is None else (runs, runs))
            if (out := fused_attention(q, k, v, visible, rate is not None)) is not None:
                return out
        batch, length, heads, _ = q.shape
        order = jnp.broadcast_to(jnp.arange(length), (1, batch, heads, length))
        groups = jnp.broadcast_to(0 if mask is None else mask[:, None], order.shape)
        band = banded.Band.of(self.window, nearest=0)
        noise = None if rate is None else banded.Noise.shared_across_chunks(q, band, rate)
        return banded.attend(band, q, k, v, banded.line_up(order, order, [groups]), noise)
