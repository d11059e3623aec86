"""Decoding with no cache: each token takes a pass over all the tokens so far."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.errors import UsageError
from ginrail.core import Transformed, Variables
from ginrail.decoding.cached import Cache
from ginrail.decoding.halves import Halves
from ginrail.decoding.placement import by_rows, on_host

# From a capacity and a number of tokens, the length to pad those to.
Padding = Callable[[int, int], int]


class FullPasses:
    """Its cache has just the tokens."""

    def __init__(self, model: Transformed, capacity: int, padding: Padding) -> None:
        self._halves, self._capacity, self._padding = Halves(model), capacity, padding
        self._context, self._logits = jax.jit(self._halves.context), jax.jit(self._logits_at)

    def start(self, variables: Variables, batch_size: int, *source: Any) -> Cache:
        tokens = np.zeros((batch_size, self._capacity), np.int32)
        state = {"tokens": tokens, "lengths": np.zeros(batch_size, np.int32)}
        return Cache(state, self._context(variables, *source))

    def prefill(
        self, variables: Variables, prompts: Sequence[Sequence[int]], *source: Any
    ) -> tuple[jax.Array, Cache]:
        cache = self.start(variables, len(prompts), *source)
        for row, prompt in enumerate(prompts):
            cache.state["tokens"][row, : len(prompt)] = prompt
            cache.state["lengths"][row] = len(prompt)
        return self._last_logits(variables, cache), cache

    def step(self, variables: Variables, cache: Cache, tokens: Any) -> tuple[jax.Array, Cache]:
        seen, lengths = on_host(cache.state["tokens"]).copy(), on_host(cache.state["lengths"])
        if lengths.max() == self._capacity:
            raise UsageError(f"The decoder holds {self._capacity:,} tokens. Raise its capacity.")
        seen[np.arange(len(seen)), lengths] = on_host(tokens)
        cache = cache._replace(state={"tokens": seen, "lengths": lengths + 1})
        return self._last_logits(variables, cache), cache

    def _last_logits(self, variables: Variables, cache: Cache) -> jax.Array:
        """A row is padded as it would be alone."""
        tokens, lengths = cache.state["tokens"], cache.state["lengths"]
        widths = [self._padding(self._capacity, length) for length in lengths.tolist()]
        passes = {
            width: on_host(self._logits(variables, tokens[:, :width], lengths - 1, cache.context))
            for width in sorted(set(widths))
        }
        return jnp.asarray(np.stack([passes[width][row] for row, width in enumerate(widths)]))

    def _logits_at(
        self, variables: Variables, tokens: jax.Array, places: jax.Array, context: Any
    ) -> jax.Array:
        logits = self._halves.full_pass(variables, by_rows(tokens, variables), context)
        return logits[jnp.arange(len(tokens)), places].astype(jnp.float32)
