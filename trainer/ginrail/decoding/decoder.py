"""A language model, run one token at a time."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ginrail.core import Transformed, Variables
from ginrail.core.frame import Arrays


class Decoder:
    """Feeds a model up to `capacity` tokens. Its cache is the state that decoding adds."""

    def __init__(self, model: Transformed, variables: Variables, capacity: int) -> None:
        self.capacity = capacity
        self._model, self._variables = model, variables
        self._start = jax.jit(self._empty_cache, static_argnums=0)
        self._step = jax.jit(self._advance, donate_argnums=1)

    def start(self, batch_size: int) -> Arrays:
        """An empty cache."""
        return self._start(batch_size)

    def step(self, cache: Arrays, tokens: ArrayLike) -> tuple[jax.Array, Arrays]:
        """Tokens [batch] -> next-token logits [batch, vocabulary]. Uses up the old cache."""
        return self._step(self._variables, cache, tokens)

    def _empty_cache(self, batch_size: int) -> Arrays:
        tokens = jnp.zeros((batch_size, 1), jnp.int32)
        fresh = self._model.init(jax.random.key(0), tokens, mode="decode", capacity=self.capacity)
        return {path: x for path, x in fresh.state.items() if path not in self._variables.state}

    def _advance(
        self, variables: Variables, cache: Arrays, tokens: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        variables = replace(variables, state=variables.state | cache)
        logits, variables = self._model.apply(variables, None, tokens[:, None], mode="decode")
        return logits[:, 0].astype(jnp.float32), {path: variables.state[path] for path in cache}
