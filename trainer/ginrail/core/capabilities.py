"""What a model can offer besides being called. It does so by having the methods."""

from typing import Any, Protocol, runtime_checkable

import jax

from ginrail.core.naming import Layer


@runtime_checkable
class HasHead(Protocol):
    """The Trainer takes its loss a chunk of positions at a time."""

    def features_and_head(self, *inputs: Any) -> tuple[jax.Array, Layer]:
        """[batch, length, features], and the position-wise layer that gives the output."""


def features_and_head(model: Layer, *inputs: Any) -> tuple[Any, Layer]:
    """Splits any model. One with no head gives its output, and a head that changes nothing."""
    if isinstance(model, HasHead):
        return model.features_and_head(*inputs)
    return model(*inputs), lambda x: x


@runtime_checkable
class EncoderDecoder(Protocol):
    """Decoding reads its source once."""

    def encode(self, *source: Any) -> Any: ...

    def decode(self, tokens: jax.Array, context: Any) -> jax.Array: ...


@runtime_checkable
class ImageGenerator(Protocol):
    def sample(self, count: int, temperature: float) -> jax.Array:
        """[count, height, width, channels] in 0..1."""
