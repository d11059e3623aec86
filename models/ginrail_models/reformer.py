"""Reformer (Kitaev, Kaiser and Levskaya, 2020), with strictly causal LSH attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.base.ranges import Count, Depth, MayChange, Rate
from ginrail.core import Layer, child, splittable
from ginrail.core.frame import for_device
from ginrail.core.transforms.recomputation import Recompute
from ginrail.layers import (
    Chunked,
    Dense,
    Dropout,
    Embedding,
    Experts,
    FeedForward,
    LayerNorm,
    LSHAttention,
    ReversibleBlock,
    ReversibleStack,
    Rotary,
    Serial,
)
from ginrail.layers.attention.self_attention import AttentionBias, Pattern
from ginrail.layers.dense import Activation
from ginrail.layers.positions import add_positions
from ginrail_models.blocks import LanguageModel, Sublayer, sublayers
from ginrail_models.mup import by_base_width

_LAYER_NORM = LayerNorm()
_FF_CHUNK_SIZES = {"cpu": 1024, "gpu": 16384}


@splittable
@dataclass(frozen=True)
class ReformerLM(LanguageModel):
    """A reversible transformer with LSH attention: tokens [batch, length] -> logits [batch, length,
    vocab_size] for each next token.

    A second input numbers packed documents, which then don't see each other.

    Args:
        vocab_size, d_model, d_ff, n_layers, n_heads, d_head: as in `DecoderLM`.
        attention: a pattern, or several that the layers take in turn.
        positions: a layer that adds positions to the embeddings, such as `AxialPositions`.
        rotary: as in `DecoderLM`. It can be used with `positions` or without.
        dropout: the rate on the embeddings, after each attention and feed-forward, and before the
            logits.
        ff_chunk_size: how many tokens a `FeedForward`, or each of `Experts`, takes at once: by
            default 1,024, and on a GPU 16,384. To chunk any other layer, wrap it in `Chunked`.
        recompute: as in `ReversibleStack`.
        activation, n_kv_heads, norm, qk_norm, gated, bias, attention_bias, feed_forward: as in
            `DecoderLM`.
        base_width: turns on muP, as in `DecoderLM`.
    """

    vocab_size: Count = 256
    d_model: Count = 256
    d_ff: Count = 1024
    n_layers: Depth = 4
    n_heads: Count = 4
    d_head: Count | None = None
    attention: Pattern | Sequence[Pattern] = (LSHAttention(),)
    positions: Layer | None = None
    rotary: bool | Rotary | Sequence[bool | Rotary] = True
    activation: Activation = "relu"
    dropout: Rate | None = None
    ff_chunk_size: MayChange[Count | None] = None
    recompute: MayChange[bool | Recompute] = True
    n_kv_heads: Count | None = None
    norm: Layer = _LAYER_NORM
    qk_norm: bool | Literal["all_heads"] = False
    gated: bool = False
    bias: bool = True
    attention_bias: AttentionBias = "none"
    feed_forward: Layer | Sequence[Layer | None] | None = None
    base_width: Count | None = None

    @by_base_width
    def features_and_head(
        self, tokens: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Layer]:
        blocks = [self._block(*pair) for pair in sublayers(self)]
        x = child("embedding", Embedding(self.vocab_size, self.d_model))(tokens)
        x = Dropout(self.dropout)(x)
        if self.positions is not None:
            x = add_positions(self.positions, x, mask)
        streams = child("blocks", ReversibleStack(blocks, self.recompute))(x, mask)
        logits = Dense(self.vocab_size, axes=("model", "vocab"), role="output")
        head = Serial({"norm": self.norm, "drop": Dropout(self.dropout), "logits": logits})
        return jnp.concatenate(streams, -1), child("head", head)

    def _block(self, attention: Sublayer, feed_forward: Sublayer) -> ReversibleBlock:
        # Any other layer may mix positions, and so would be wrong in chunks.
        if type(layer := feed_forward.layer) in (FeedForward, Experts):
            size = self.ff_chunk_size or for_device(_FF_CHUNK_SIZES)
            size *= layer.n_experts // layer.top_k if isinstance(layer, Experts) else 1
            return ReversibleBlock(attention, Chunked(feed_forward, size))
        return ReversibleBlock(attention, feed_forward)
