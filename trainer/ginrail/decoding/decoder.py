"""A model, run one token at a time."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ginrail.core import Transformed, Variables, transform
from ginrail.core.frame import Arrays


class Cache(NamedTuple):
    """Every array in it but a scalar has the batch as its first axis."""

    state: Arrays
    context: tuple[Any, ...]


class Decoder:
    """Feeds a model up to `capacity` tokens. Its cache is the state that decoding adds.

    A model that reads a source has `encode(*source) -> context` and `decode(tokens, context)`.
    """

    def __init__(self, model: Transformed, variables: Variables, capacity: int) -> None:
        self.capacity = capacity
        layer: Any = model.layer
        self._encoder = transform(layer.encode, model.dtype) if hasattr(layer, "encode") else None
        self._model = transform(layer.decode, model.dtype) if self._encoder else model
        self._variables = variables
        self._start = jax.jit(self._first_cache, static_argnums=1)
        self._step = jax.jit(self._advance, donate_argnums=1)

    def start(self, batch_size: int, *source: Any) -> Cache:
        """The cache before any token."""
        return self._start(self._variables, batch_size, *source)

    def step(self, cache: Cache, tokens: ArrayLike) -> tuple[jax.Array, Cache]:
        """Tokens [batch] -> next-token logits [batch, vocabulary]. Uses up the old cache."""
        return self._step(self._variables, cache, tokens)

    def _first_cache(self, variables: Variables, batch_size: int, *source: Any) -> Cache:
        context = (self._encoder.apply(variables, None, *source)[0],) if self._encoder else ()
        tokens = jnp.zeros((batch_size, 1), jnp.int32)
        key = jax.random.key(0)
        fresh = self._model.init(key, tokens, *context, mode="decode", capacity=self.capacity)
        return Cache({k: x for k, x in fresh.state.items() if k not in variables.state}, context)

    def _advance(
        self, variables: Variables, cache: Cache, tokens: jax.Array
    ) -> tuple[jax.Array, Cache]:
        variables = replace(variables, state=variables.state | cache.state)
        logits, new = self._model.apply(
            variables, None, tokens[:, None], *cache.context, mode="decode"
        )
        state = {path: new.state[path] for path in cache.state}
        return logits[:, 0].astype(jnp.float32), cache._replace(state=state)


@jax.jit
def rows_of(tree: Any, rows: ArrayLike) -> Any:
    """A cache, or a part of one, with these rows of its batch."""
    return jax.tree.map(lambda x: x[rows] if x.ndim else x, tree)
