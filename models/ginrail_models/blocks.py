"""What the language models' blocks share."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from ginrail import UsageError
from ginrail.core import Layer, child, splittable
from ginrail.layers import Dropout, Pattern


@splittable
@dataclass(frozen=True)
class PreNorm:
    """A norm, a layer and dropout: what a residual block adds to its input."""

    layer: Layer
    norm: Layer
    dropout: float | None

    def __call__(self, x: jax.Array, *context: jax.Array | None) -> jax.Array:
        return Dropout(self.dropout)(self.layer(child("norm", self.norm)(x), *context))


def patterns_by_layer(
    model: str, attention: Pattern | Sequence[Pattern], n_layers: int
) -> list[Pattern]:
    """The layers take the patterns in turn."""
    patterns = attention if isinstance(attention, Sequence) else [attention]
    if not patterns:
        raise UsageError(f"{model}.attention is empty. List a pattern: [@LSHAttention()].")
    return [patterns[index % len(patterns)] for index in range(n_layers)]
