"""A prompt with several replies in one row, which has the prompt once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core import Layer, splittable
from ginrail.core.frame import current_frame
from ginrail.layers import DotProductAttention, Experts, FeedForward, LocalAttention, Rotary
from ginrail.layers.attention.gathered import with_heads
from ginrail.layers.attention.self_attention import SharesKeyHeads
from ginrail_models import DecoderLM
from ginrail_models.blocks import by_layer


@dataclass(frozen=True, eq=False)
class Groups:
    # [batch, length, replies]: where in the row each token of a prompt and one reply lies.
    paths: jax.Array

    def unfolded(self, x: jax.Array) -> jax.Array:
        """Whole rows [batch, any length, ...] -> [batch * replies, length, ...]"""
        return jax.lax.collapse(_taken(x, self.paths.swapaxes(1, 2)), 0, 2)

    def folded(self, x: jax.Array, width: int) -> jax.Array:
        """The reverse. A prompt's tokens come from the first reply's copy."""
        batch, length, replies = self.paths.shape
        paths, count = self.paths.swapaxes(1, 2).reshape(batch, -1), length * replies
        places = jax.vmap(lambda x: jnp.full(width, count - 1).at[x].min(jnp.arange(count)))(paths)
        return _taken(x.reshape(batch, count, *x.shape[2:]), places)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Within it each reply is an example, with noise that no division of the batch changes."""
        frame = current_frame()
        seed = frame.seed
        frame.seed = seed._replace(first_example=seed.first_example * self.paths.shape[2])
        try:
            yield
        finally:
            frame.seed = seed

    def sharing_prompts(self, model: Layer) -> Layer | None:
        """The model for folded rows, if it is known to read other tokens only by attention."""
        if type(model) is not DecoderLM or model.positions is not None:
            return None
        patterns, rotaries = by_layer(model, "attention"), by_layer(model, "rotary")
        kinds = {type(x) for x in [*patterns, *by_layer(model, "feed_forward")] if x is not None}
        if not kinds <= {DotProductAttention, LocalAttention, FeedForward, Experts}:
            return None
        attention = [_Unfolded(self, *pair) for pair in zip(patterns, rotaries, strict=True)]
        return replace(model, attention=attention, rotary=False)


@splittable
@dataclass(frozen=True)
class _Unfolded(SharesKeyHeads):
    """A pattern that sees each reply right after its prompt. Only there do positions hold."""

    groups: Groups
    pattern: Any
    rotary: bool | Rotary

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pattern, name)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, rate: jax.Array | None
    ) -> jax.Array:
        width = q.shape[1]
        q, k, v = map(self.groups.unfolded, (q, k, v))
        if rotary := Rotary() if self.rotary is True else self.rotary:
            q, k = (rotary(x, jnp.arange(x.shape[1])) for x in (q, k))
        if not isinstance(self.pattern, SharesKeyHeads):
            k, v = (with_heads(x, q.shape[2]) for x in (k, v))
        with self.groups.apart():
            return self.groups.folded(self.pattern.attend(q, k, v, None, rate), width)


@jax.vmap
def _taken(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, 0, mode="clip")
