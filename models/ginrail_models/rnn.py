"""Recurrent models. Each takes any recurrent layer: a GRU, an LSTM or an NTM."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.ranges import Count, Depth, Rate
from ginrail.core import child
from ginrail.layers import GRU, LSTM, NTM, Dense, Dropout, Embedding, LayerNorm, Normal
from ginrail.layers.recurrent import Recurrent

_GRU, _LSTM, _NTM = GRU(256), LSTM(128), NTM()


@dataclass(frozen=True)
class RecurrentLM:
    """Tokens [batch, length] -> logits [batch, length, vocab_size] for each next token.

    Args:
        layer: a recurrent layer, such as `GRU` or `LSTM`.
        vocab_size, d_embedding: the rows and width of the embedding table.
        n_layers: how many are stacked. Each is normalised, and all but the first are residual.
        dropout: the rate after each.
    """

    layer: Recurrent = _GRU
    vocab_size: Count = 256
    d_embedding: Count = 64
    n_layers: Depth = 1
    dropout: Rate | None = None

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = child("embedding", Embedding(self.vocab_size, self.d_embedding))(tokens)
        for index in range(self.n_layers):
            y = child(f"layers/{index}", self.layer)(x)
            y = child(f"norms/{index}", LayerNorm())(y)
            y = child(f"drops/{index}", Dropout(self.dropout))(y)
            x = x + y if index else y
        return child("head", Dense(self.vocab_size, axes=("model", "vocab"), role="output"))(x)


@dataclass(frozen=True)
class RecurrentClassifier:
    """Tokens [batch, length], padded with 0 -> logits [batch, n_classes].

    It reads both ways, and keeps each feature's highest value.

    Args:
        layer: a recurrent layer, which each direction has its own weights for.
        vocab_size, d_embedding: the rows and width of the embedding table.
        n_classes: the number of outputs.
        dropout: the rate on the embeddings and before the head.
        token_dropout: the share of tokens whose whole embedding is dropped.
    """

    layer: Recurrent = _LSTM
    vocab_size: Count = 8000
    n_classes: Count = 2
    d_embedding: Count = 128
    dropout: Rate | None = None
    token_dropout: Rate | None = None

    def __call__(self, tokens: jax.Array) -> jax.Array:
        layer: Any = self.layer
        is_real = tokens != 0
        # Up to the last real token, since a count of them would fall short if a 0 came before it.
        lengths = (is_real * jnp.arange(1, tokens.shape[1] + 1)).max(1)
        x = child("embedding", Embedding(self.vocab_size, self.d_embedding, Normal(0.1)))(tokens)
        x = Dropout(self.token_dropout, [2], "token_dropout_rate")(x)
        x = child("drop", Dropout(self.dropout))(x)
        ways = {"forward": layer, "backward": replace(layer, reverse=True)}
        x = jnp.concatenate([child(k, way)(x, lengths) for k, way in ways.items()], -1)
        x = x.max(1, where=is_real[..., None], initial=-1)
        return child("head", Dense(self.n_classes, role="output"))(Dropout(self.dropout)(x))


@dataclass(frozen=True)
class Transducer:
    """Vectors [batch, length, inputs] -> vectors [batch, length, outputs].

    Args:
        layer: a recurrent layer, such as `NTM` or `LSTM`.
        outputs: the width of the dense layer after it.
    """

    layer: Recurrent = _NTM
    outputs: Count = 8

    def __call__(self, x: jax.Array) -> jax.Array:
        return child("head", Dense(self.outputs, role="output"))(child("layer", self.layer)(x))
