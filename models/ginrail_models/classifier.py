"""A classifier or a reward model on a decoder, as transformers has them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ginrail import UsageError
from ginrail.base.ranges import Count
from ginrail.core import Layer, child, padding_token
from ginrail.layers import Dense, Normal

# The name of its one new layer.
SCORE = "score"


@dataclass(frozen=True)
class DecoderClassifier:
    """Tokens [batch, length], padded on the right -> logits [batch, n_classes], from the last token
    that isn't padding.

    With a second input, which numbers packed documents, it gives [batch, length, n_classes]: the
    logits of each document as if it ended there.

    Args:
        body: a `PretrainedLM` or a `DecoderLM`. Its weights keep their paths, and `score` takes the
            place of its head. That layer is trained under LoRA too.
        n_classes: the number of outputs, which is 1 for a reward model.
    """

    body: Layer
    n_classes: Count = 2
    new_layers: ClassVar[tuple[str, ...]] = (SCORE,)

    def __call__(self, tokens: jax.Array, documents: jax.Array | None = None) -> jax.Array:
        body: Any = self.body
        if not hasattr(body, "hidden_states"):
            raise UsageError("DecoderClassifier.body must be @PretrainedLM() or @DecoderLM().")
        x = body.hidden_states(tokens, documents)
        score = Dense(self.n_classes, False, Normal(0.02), ("model", None), "output")
        logits = child(SCORE, score)(x).astype(jnp.float32)
        real = jnp.where(tokens != padding_token(), jnp.arange(tokens.shape[1]), 0)
        logits = jnp.take_along_axis(logits, jax.lax.cummax(real, 1)[..., None], 1)
        return logits[:, -1] if documents is None else logits
