"""A pre-norm Transformer in Flax NNX, under a plain jit."""

import functools
from typing import Any

import jax
import numpy as np
import optax
import workloads as w
from flax import nnx


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def each(make: Any) -> nnx.List:
            return nnx.List([make() for _ in range(w.LAYERS)])

        norm = functools.partial(nnx.LayerNorm, w.WIDTH, rngs=rngs)
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.tokens = nnx.Embed(w.VOCAB, w.WIDTH, rngs=rngs)
        self.positions = nnx.Embed(w.LENGTH, w.WIDTH, rngs=rngs)
        self.norms = each(norm)
        self.attentions = each(
            lambda: nnx.MultiHeadAttention(w.HEADS, w.WIDTH, decode=False, rngs=rngs)
        )
        self.feed_forwards = each(
            lambda: nnx.Sequential(
                norm(), linear(w.WIDTH, w.HIDDEN), nnx.relu, linear(w.HIDDEN, w.WIDTH)
            )
        )
        self.head = nnx.Sequential(norm(), linear(w.WIDTH, w.VOCAB))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = self.tokens(tokens) + self.positions.embedding[...], np.tri(w.LENGTH, dtype=bool)
        for norm, attention, feed_forward in zip(
            self.norms, self.attentions, self.feed_forwards, strict=True
        ):
            x += attention(norm(x), mask=mask[None, None])
            x += feed_forward(x)
        return self.head(x)


graph, params = nnx.split(Transformer(nnx.Rngs(0)))
adam = optax.adam(w.RATE)
state = [params, adam.init(params)]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(params: Any, moments: Any, tokens: jax.Array) -> Any:
    def loss(params: Any) -> jax.Array:
        logits = nnx.merge(graph, params)(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    updates, moments = adam.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


def step(tokens: np.ndarray) -> None:
    state[:] = jax.block_until_ready(update(*state, tokens))


w.report(step)
