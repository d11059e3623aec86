"""Decoding from caches: a prompt takes one pass, and then each token a step of its own."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ginrail.core import Layer, Transformed, Variables, transform
from ginrail.core.capabilities import features_and_head
from ginrail.core.frame import ByPath, Mode, Prefill, current_frame
from ginrail.decoding.drawing import Rows, Rule, draw_many
from ginrail.decoding.halves import Halves
from ginrail.decoding.placement import by_rows, in_turn

# The mapped axis, when each row is a batch of one.
_ROWS = "decoded_rows"
# From an array of the rows at hand to that of the whole batch.
Joined = Callable[[Any], Any]


class Cache(NamedTuple):
    """Every array in it but a scalar has the batch as its first axis."""

    state: ByPath
    context: tuple[Any, ...]
    # After prompts of unequal length, the scalars are here, with a value for each row.
    scalars: ByPath | None = None
    # The tokens of the longest row. The Decoder counts them, outside compiled code.
    length: int | None = None


class Cached:
    """Its cache is the state that decoding adds."""

    def __init__(self, model: Transformed, capacity: int) -> None:
        self.capacity, self._halves = capacity, Halves(model)
        self._model = self._halves.decoder
        # Though it reads no weight, they say which devices it is for.
        self.start = jax.jit(self._first_cache, static_argnums=1, keep_unused=True)
        self.step = jax.jit(self._advance, donate_argnums=1)
        self.draw = jax.jit(self._draw, donate_argnums=1)
        self._prefill = jax.jit(self._read)

    def prefill(
        self, variables: Variables, prompts: Sequence[Sequence[int]], *source: Any
    ) -> tuple[jax.Array, Cache]:
        repeats = math.gcd(*(len(list(run)) for _, run in itertools.groupby(map(tuple, prompts))))
        if repeats > 1 and not source:  # As in a group of rollouts. Each is read once.
            read = self.prefill(variables, prompts[::repeats])
            return rows_of(read, np.arange(len(prompts)) // repeats)
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        width = min(padded_length(int(lengths.max())), self.capacity)
        tokens = np.zeros((len(prompts), width), np.int32)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        if lengths.max() == 1:
            return self.step(variables, self.start(variables, len(prompts), *source), tokens[:, 0])
        length = lengths if np.ptp(lengths) else lengths[0]
        return self._prefill(variables, tokens, length, *source)

    def _draw(
        self, variables: Variables, cache: Cache, rule: Rule, rows: Rows, count: jax.Array
    ) -> tuple[jax.Array, Rows, Cache]:
        return draw_many(functools.partial(self._advance, variables), cache, rule, rows, count)

    def _first_cache(self, variables: Variables, batch_size: int, *source: Any) -> Cache:
        context = self._halves.context(variables, *source)
        tokens = jnp.zeros((batch_size, 1), jnp.int32)
        key, inputs = jax.random.key(0), self._halves.inputs(tokens, context)
        fresh = self._model.init(key, *inputs, mode="decode", capacity=self.capacity)
        state = {k: x for k, x in fresh.state.items() if k not in variables.state}
        return Cache(by_rows(state, variables), context)

    def _advance(
        self, variables: Variables, cache: Cache, tokens: jax.Array
    ) -> tuple[jax.Array, Cache]:
        step = functools.partial(self._step, variables)
        if cache.scalars is None:
            return _placed(*step(_alone, cache, tokens), variables)
        return _placed(*_row_by_row(step, cache, tokens), variables)

    def _read(
        self, variables: Variables, tokens: jax.Array, length: jax.Array, *source: Any
    ) -> tuple[jax.Array, Cache]:
        cache = self._first_cache(variables, len(tokens), *source)
        fill, tokens = functools.partial(self._fill, variables), by_rows(tokens, variables)
        if not length.ndim:
            return _placed(*fill(_alone, cache, tokens, length), variables)
        scalars = {k: jnp.full(len(tokens), x) for k, x in cache.state.items() if not x.ndim}
        cache = Cache({k: x for k, x in cache.state.items() if x.ndim}, cache.context, scalars)
        return _placed(*_row_by_row(fill, cache, tokens, length), variables)

    def _step(
        self, variables: Variables, joined: Joined, cache: Cache, tokens: jax.Array
    ) -> tuple[jax.Array, Cache]:
        def logits(*inputs: Any) -> jax.Array:
            x, head = features_and_head(self._model.layer, *inputs)
            return head(joined(x))

        inputs = self._halves.inputs(tokens[:, None], cache.context)
        return self._apply(logits, variables, cache, *inputs, mode="decode")

    def _fill(
        self, variables: Variables, joined: Joined, cache: Cache, tokens: jax.Array, length: Any
    ) -> tuple[jax.Array, Cache]:
        prefill = Prefill(length := length.squeeze(), set())

        def last_logits() -> jax.Array:
            current_frame().prefill = prefill
            inputs = self._halves.inputs(tokens, cache.context)
            x, head = features_and_head(self._model.layer, *inputs)
            return head(joined(jax.lax.dynamic_slice_in_dim(x, length - 1, 1, 1)))

        logits, filled = self._apply(last_logits, variables, cache)
        if prefill.filled == set(cache.state):
            return logits, filled
        # Some layer can only fill its cache by decoding. Rows end apart, so each has its own head.
        start = jnp.zeros_like(logits[: len(tokens)]), cache
        logits, cache = jax.lax.fori_loop(
            0, length, lambda i, last: self._step(variables, _alone, last[1], tokens[:, i]), start
        )
        return joined(logits), cache

    def _apply(
        self, layer: Layer, variables: Variables, cache: Cache, *inputs: Any, mode: Mode = "eval"
    ) -> tuple[jax.Array, Cache]:
        both = replace(in_turn(variables), state=variables.state | cache.state)
        logits, new = transform(layer, self._model.dtype).apply(both, None, *inputs, mode=mode)
        state = {path: new.state[path] for path in cache.state}
        return logits[:, 0].astype(jnp.float32), cache._replace(state=state)


def padded_length(length: int, per_doubling: int = 4) -> int:
    """Rounds up to one of so many lengths for each doubling, since each length is compiled."""
    step = max(32, 2 ** (length - 1).bit_length() // (2 * per_doubling))
    return -(-length // step) * step


def capacity_for(length: int) -> int:
    """A token's cost grows with the size of the cache, and not with how much of it is filled."""
    return padded_length(length, per_doubling=2)


def _alone(x: Any) -> Any:
    """As a `Joined`, for rows that need no others."""
    return x


def _placed(logits: jax.Array, cache: Cache, variables: Variables) -> tuple[jax.Array, Cache]:
    logits, state, scalars = by_rows((logits, cache.state, cache.scalars), variables)
    return logits, cache._replace(state=state, scalars=scalars)


def _row_by_row(
    function: Callable[..., tuple[jax.Array, Cache]], cache: Cache, *arrays: jax.Array
) -> tuple[jax.Array, Cache]:
    """Gives `function` each row as a batch of one, with its own scalars. The head gets all rows at
    once, since it may take another way for a lone one."""
    joined = functools.partial(jax.lax.all_gather, axis_name=_ROWS, tiled=True)
    leaves, tree = jax.tree.flatten(cache.context)
    shared = {i: x for i, x in enumerate(leaves) if not jnp.ndim(x)}

    def of_row(
        state: ByPath, scalars: ByPath, context: Any, arrays: Any
    ) -> tuple[jax.Array, ByPath, ByPath]:
        state, context, arrays = jax.tree.map(lambda x: x[None], (state, context, arrays))
        context = jax.tree.unflatten(tree, [x for _, x in sorted((shared | context).items())])
        logits, new = function(joined, Cache(state | scalars, context), *arrays)
        return logits, {k: new.state[k][0] for k in state}, {k: new.state[k] for k in scalars}

    context = {i: x for i, x in enumerate(leaves) if i not in shared}
    mapped = jax.vmap(of_row, out_axes=(None, 0, 0), axis_name=_ROWS)
    logits, state, scalars = mapped(cache.state, cache.scalars or {}, context, arrays)
    return logits, Cache(state, cache.context, scalars)


@jax.jit
def rows_of(tree: Any, rows: ArrayLike) -> Any:
    """A cache, or a part of one, with these rows of its batch."""
    return by_rows(jax.tree.map(lambda x: x[rows] if x.ndim else x, tree), tree)
