"""What the language models and their blocks share."""

import abc
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax

from ginrail import UsageError
from ginrail.core import Layer, child, splittable
from ginrail.layers import Dropout, FeedForward, Normal, SelfAttention

if TYPE_CHECKING:
    from ginrail_models import DecoderLM, ReformerLM

# A model's options for its default feed-forward, and FeedForward's names for them.
FEED_FORWARD = {"d_ff": "hidden", "activation": "activation", "gated": "gated", "bias": "bias"}

BlockNorms = Literal["before", "after", "both"]


class LanguageModel(abc.ABC):
    def __call__(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        features, head = self.features_and_head(tokens, mask)
        return head(features)

    @abc.abstractmethod
    def features_and_head(
        self, tokens: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Layer]:
        """The model in two parts, so that the Trainer can take the loss a chunk at a time."""


@splittable
@dataclass(frozen=True)
class Sublayer:
    """A layer with its norms and dropout: what a residual block adds to its input."""

    layer: Layer
    norm: Layer
    dropout: float | None
    norms: BlockNorms

    def __call__(self, x: jax.Array, *context: jax.Array | None) -> jax.Array:
        # Any other layer gets a scope of its own, since it may have a norm or dropout too.
        is_known = type(self.layer) in (SelfAttention, FeedForward)
        layer = self.layer if is_known else child("layer", self.layer)
        y = layer(x if self.norms == "after" else child("norm", self.norm)(x), *context)
        if getattr(y, "shape", None) != x.shape:
            raise UsageError(f"A feed_forward must return its input's shape, {list(x.shape)}.")
        y = y if self.norms == "before" else child("output_norm", self.norm)(y)
        return Dropout(self.dropout)(y)


def sublayers(
    model: "DecoderLM | ReformerLM",
    norms: BlockNorms = "before",
    attention_scale: float | None = None,
    **inits: Any,
) -> Iterator[tuple[Sublayer, Sublayer]]:
    """Each block's attention and feed-forward."""
    options = ("attention", "rotary", "feed_forward")
    patterns, rotaries, given = (by_layer(model, option) for option in options)
    default = FeedForward(model.d_ff, model.activation, model.bias, gated=model.gated, **inits)
    for option in [] if None in given else FEED_FORWARD:
        if (value := getattr(model, option)) != getattr(type(model), option):
            _warn_of_idle(f"{type(model).__name__}.{option} = {value!r}")
    sublayer = functools.partial(Sublayer, norm=model.norm, dropout=model.dropout, norms=norms)
    for pattern, rotary, feed_forward in zip(patterns, rotaries, given, strict=True):
        attention = SelfAttention(
            pattern,
            n_heads=model.n_heads,
            d_head=model.d_head,
            rotary=rotary,
            n_kv_heads=model.n_kv_heads,
            qk_norm=model.norm if model.qk_norm else None,
            qk_norm_over="all_heads" if model.qk_norm == "all_heads" else "head",
            bias=model.attention_bias,
            scale=attention_scale,
            **inits,
        )
        yield sublayer(attention), sublayer(default if feed_forward is None else feed_forward)


def by_layer(model: "DecoderLM | ReformerLM", option: str) -> list[Any]:
    """The option's value for each layer. The layers take a list's items in turn."""
    value = getattr(model, option)
    values = value if isinstance(value, Sequence) else [value]
    if not values:
        raise UsageError(f"{type(model).__name__}.{option} is empty. List a value, or unbind it.")
    return [values[index % len(values)] for index in range(model.n_layers)]


def depth_scaled(stddev: float, n_layers: int) -> dict[str, Any]:
    """GPT-2's initializers, which are smaller for what writes to the residual stream."""
    return {"init": Normal(stddev), "output_init": Normal(stddev / (2 * n_layers) ** 0.5)}


@functools.cache  # Once, however often the model is traced.
def _warn_of_idle(binding: str) -> None:
    print(f"Warning: {binding} has no effect, since feed_forward is given.", file=sys.stderr)
