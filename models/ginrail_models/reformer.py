"""Reformer (Kitaev, Kaiser and Levskaya, 2020), with strictly causal LSH attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ginrail import UsageError
from ginrail.core import Layer, child
from ginrail.layers import (
    Chunked,
    Dense,
    Dropout,
    Embedding,
    FeedForward,
    LayerNorm,
    LSHAttention,
    ReversibleBlock,
    ReversibleStack,
    SelfAttention,
    Serial,
)
from ginrail.layers.attention.self_attention import Pattern
from ginrail.layers.dense import Activation
from ginrail.ranges import Count, Rate


@dataclass(frozen=True)
class ReformerLM:
    """Tokens [batch, length] -> logits [batch, length, vocab_size] for each next token.

    The layers take the patterns of `attention` in turn. `positions` is a layer such as
    AxialPositions, `rotary` turns queries and keys, and either or both may be used.
    """

    vocab_size: Count = 256
    d_model: Count = 256
    d_ff: Count = 1024
    n_layers: Count = 4
    n_heads: Count = 4
    d_head: Count | None = None
    attention: Pattern | Sequence[Pattern] = (LSHAttention(),)
    positions: Layer | None = None
    rotary: bool = True
    activation: Activation = "relu"
    dropout: Rate | None = None
    ff_chunk_size: Count = 1024
    recompute: bool = True

    def __call__(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        features, head = self.features_and_head(tokens, mask)
        return head(features)

    def features_and_head(
        self, tokens: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Layer]:
        """The model in two parts, so that the Trainer can take the loss a chunk at a time."""
        patterns = self.attention if isinstance(self.attention, Sequence) else [self.attention]
        if not patterns:
            raise UsageError("ReformerLM.attention is empty. List a pattern: [@LSHAttention()].")
        blocks = [self._block(patterns[i % len(patterns)]) for i in range(self.n_layers)]

        x = child("embedding", Embedding(self.vocab_size, self.d_model))(tokens)
        x = Dropout(self.dropout)(x)
        if self.positions is not None:
            x = child("positions", self.positions)(x)
        streams = child("blocks", ReversibleStack(blocks, self.recompute))(x, mask)
        head: dict[str, Layer] = {
            "norm": LayerNorm(),
            "drop": Dropout(self.dropout),
            "logits": Dense(self.vocab_size),
        }
        return jnp.concatenate(streams, -1), child("head", Serial(head))

    def _block(self, pattern: Pattern) -> ReversibleBlock:
        attention = SelfAttention(pattern, self.n_heads, self.d_head, self.rotary)
        feed_forward = FeedForward(self.d_ff, self.activation)
        return ReversibleBlock(
            _PreNorm(attention, self.dropout),
            Chunked(_PreNorm(feed_forward, self.dropout), self.ff_chunk_size),
        )


@dataclass(frozen=True)
class _PreNorm:
    layer: Layer
    dropout: float | None

    def __call__(self, x: jax.Array, *context: jax.Array | None) -> jax.Array:
        return Dropout(self.dropout)(self.layer(child("norm", LayerNorm())(x), *context))
