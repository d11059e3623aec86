"""The decoder-only Transformer, with the options of the published families."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from ginrail.base.ranges import Count, Depth, MayChange, Positive, Rate
from ginrail.core import Layer, child, scan_layers, splittable
from ginrail.core.frame import current_frame
from ginrail.core.naming import Child
from ginrail.core.transforms.recomputation import Recompute
from ginrail.layers import Dense, DotProductAttention, Dropout, Embedding, Normal, RMSNorm, Rotary
from ginrail.layers.attention.kernels.mask import soft_capped
from ginrail.layers.attention.self_attention import AttentionBias, Pattern
from ginrail.layers.dense import Activation
from ginrail.layers.positions import add_positions
from ginrail_models.blocks import BlockNorms, LanguageModel, depth_scaled, sublayers
from ginrail_models.mup import by_base_width

_EXACT, _RMS_NORM = DotProductAttention(), RMSNorm()


@splittable
@dataclass(frozen=True)
class DecoderLM(LanguageModel):
    """A decoder-only transformer, by default Llama's: tokens [batch, length] -> logits [batch,
    length, vocab_size] for each next token.

    A second input numbers packed documents, which then don't see each other.

    Args:
        vocab_size: the number of tokens.
        d_model, d_ff: the widths of the residual stream and of the feed-forward's hidden layer.
        n_layers: the number of blocks.
        n_heads, n_kv_heads, d_head: as in `SelfAttention`.
        attention: a pattern, or several that the layers take in turn.
        positions: a layer that adds positions to the embeddings, such as `LearntPositions`.
        rotary: whether queries and keys have rotary positions, a `Rotary` with their settings, or a
            list of these that the layers take in turn.
        norm: `RMSNorm` or `LayerNorm`, for each attention, each feed-forward and the head.
        qk_norm: whether that norm is also applied to each head's queries and keys, or
            `'all_heads'` to take them as one vector, as OLMo 2 does.
        activation, gated, bias: the feed-forward's, as in `FeedForward`.
        attention_bias: which of attention's projections have one: `'none'`, `'qkv'` or `'all'`.
        tied: whether the logits come from the embedding table, and not from a head of their own.
        dropout: the rate on the embeddings, and after each attention and feed-forward.
        init_stddev: of the initial weights; less for those that write to the residual stream.
        recompute: what the backward pass computes again: `'none'`, `'except_products'` or
            `'layers'`. `'when_long'` is `'layers'` for batches of over 512 positions.
        residual_precision: of the residual stream, which is all that `'layers'` keeps.
        feed_forward: any layer that keeps its input's shape, or a list that the layers take in
            turn. None is a `FeedForward` with `d_ff`, `activation`, `gated` and `bias`.
        base_width: turns on muP, so that the rates and `init_stddev` that suit this `d_model` suit
            any other. `d_ff` must grow in proportion; so must the number of heads if `d_head` is
            given, and otherwise that must stay. At this width it changes nothing.
        block_norms: whether `norm` comes `'before'` each attention and feed-forward, `'after'` it
            and before the residual sum, as in OLMo 2, or `'both'`, as in Gemma.
        embedding_scale: multiplies the embeddings, but not a tied head. Gemma's is sqrt(d_model).
        attention_scale: multiplies the products of queries and keys. By default 1 / sqrt(d_head).
        logit_soft_cap: makes the logits `cap * tanh(logits / cap)`.
    """

    vocab_size: Count = 256
    d_model: Count = 256
    d_ff: Count = 768
    n_layers: Depth = 4
    n_heads: Count = 4
    n_kv_heads: Count | None = None
    d_head: Count | None = None
    attention: Pattern | Sequence[Pattern] = _EXACT
    positions: Layer | None = None
    rotary: bool | Rotary | Sequence[bool | Rotary] = True
    norm: Layer = _RMS_NORM
    qk_norm: bool | Literal["all_heads"] = False
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    attention_bias: AttentionBias = "none"
    tied: bool = False
    dropout: Rate | None = None
    init_stddev: Positive = 0.02
    recompute: MayChange[Recompute | Literal["when_long"]] = "none"
    residual_precision: Literal["float32", "bfloat16"] = "float32"
    feed_forward: Layer | Sequence[Layer | None] | None = None
    base_width: Count | None = None
    block_norms: BlockNorms = "before"
    embedding_scale: Positive = 1.0
    attention_scale: Positive | None = None
    logit_soft_cap: Positive | None = None

    @by_base_width
    def features_and_head(
        self, tokens: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Layer]:
        init = Normal(self.init_stddev)
        embedding = child("embedding", Embedding(self.vocab_size, self.d_model, init))
        x = embedding(tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if self.positions is not None:
            x = add_positions(self.positions, x, mask)
        x = Dropout(self.dropout)(x).astype(self.residual_precision)
        x = child("blocks", self._blocks)(x, mask)
        norm = child("norm", self.norm)
        head = Dense(self.vocab_size, bias=False, init=init, axes=("model", "vocab"), role="output")
        logits = embedding.logits if self.tied else child("head", head)
        return x, lambda x: soft_capped(logits(norm(x)), self.logit_soft_cap)

    def hidden_states(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """[batch, length, d_model]: what the head would be given, after the last norm."""
        features, _ = self.features_and_head(tokens, mask)
        return Child(current_frame().scope.path_of("norm"), self.norm)(features)

    def _blocks(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        inits = depth_scaled(self.init_stddev, self.n_layers)
        pairs = sublayers(self, self.block_norms, self.attention_scale, **inits)
        blocks = [Block(*pair) for pair in pairs]
        by_length: Recompute = "layers" if x.shape[1] > 512 else "none"
        recompute = by_length if self.recompute == "when_long" else self.recompute
        return scan_layers(blocks, x, mask, recompute=recompute)


@splittable
@dataclass(frozen=True)
class Block:
    attention: Layer
    feed_forward: Layer

    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        x = x + child("attention", self.attention)(x, mask).astype(x.dtype)
        return x + child("feed_forward", self.feed_forward)(x).astype(x.dtype)
