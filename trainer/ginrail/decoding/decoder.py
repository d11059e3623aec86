"""A model that reads a prompt, and then one token at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ginrail.base.errors import UsageError
from ginrail.core import Transformed, Variables
from ginrail.decoding.cached import Cache, Cached
from ginrail.decoding.drawing import Rows, Rule, draw
from ginrail.decoding.full_passes import FullPasses, Padding
from ginrail.decoding.placement import on_host
from ginrail.decoding.probing import Probe, is_shipped


class Decoder:
    """Feeds a language model a token at a time. Its cache is the state that decoding adds.

    If that doesn't give the logits of a full pass, each token takes a full pass instead. A model
    that reads a source has `encode(*source) -> context` and `decode(tokens, context)`.

    Args:
        model: as `transform` returns it.
        variables: its trained variables.
        capacity: the most tokens in a sequence, with its prompt.
    """

    def __init__(self, model: Transformed, variables: Variables, capacity: int) -> None:
        self.capacity = capacity
        self._variables, self._methods = variables, _Methods(model, capacity)
        # Known at the first use, which brings an example of the source.
        self._chosen: Cached | FullPasses | None = None

    @property
    def room(self) -> int:
        # How many tokens a row can have: from the first use, no more than the model's max_len.
        return self._methods.room

    def with_variables(self, variables: Variables) -> "Decoder":
        # A decoder of other weights, which shares what this one compiles.
        if variables is self._variables:
            return self
        other = copy.copy(self)
        other._variables, other._chosen = variables, None
        return other

    def start(self, batch_size: int, *source: Any) -> Cache:
        """The cache before any token."""
        return self._method(source).start(self._variables, batch_size, *source)._replace(length=0)

    def prefill(self, prompts: Sequence[Sequence[int]], *source: Any) -> tuple[jax.Array, Cache]:
        """The logits [batch, vocabulary] after prompts of any lengths, and their cache."""
        lengths = [len(prompt) for prompt in prompts]
        if not 0 < min(lengths) <= max(lengths) <= self.capacity:
            raise UsageError(
                f"A prompt needs from 1 to {self.capacity:,} tokens. Cut it, or raise the capacity."
            )
        method = self._method(source)
        self._require_positions(max(lengths))
        logits, cache = method.prefill(self._variables, prompts, *source)
        return logits, cache._replace(length=max(lengths))

    def step(self, cache: Cache, tokens: ArrayLike) -> tuple[jax.Array, Cache]:
        """Tokens [batch] -> next-token logits [batch, vocabulary]. Uses up the old cache."""
        method, length = self._method(()), (0 if cache.length is None else cache.length) + 1
        if not isinstance(length, jax.core.Tracer):
            self._require_positions(length := int(length))
        logits, cache = method.step(self._variables, cache._replace(length=None), tokens)
        return logits, cache._replace(length=length)

    def draw(
        self, cache: Cache, rule: Rule, rows: Rows, most: int
    ) -> tuple[np.ndarray, Rows, Cache]:
        # Feeds each row its last token, and draws [batch, from 1 to `most`] more.
        if isinstance(method := self._method(()), FullPasses):
            logits, cache = self.step(cache, rows.token)
            rows = draw(rule, rows, logits)
            return on_host(rows.token)[:, None], rows, cache
        length = cache.length or 0
        count, cache = min(most, self.room - length), cache._replace(length=None)
        tokens, rows, cache = method.draw(self._variables, cache, rule, rows, np.int32(count))
        return on_host(tokens)[:, :count], rows, cache._replace(length=length + count)

    def _method(self, source: Sequence[Any]) -> Cached | FullPasses:
        self._chosen = self._chosen or self._methods.suiting(self._variables, source)
        return self._chosen

    def _require_positions(self, length: int) -> None:
        if (max_len := self._methods.max_len) is not None and length > max_len:
            raise UsageError(
                f"Decoding needs {length:,} positions, but the model has learnt only max_len = "
                f"{max_len:,}. Decode fewer tokens, or lower the decoder's capacity to that."
            )


class _Methods:
    """The compiled ways to decode a model. They hold no weights."""

    def __init__(self, model: Transformed, capacity: int) -> None:
        self._model, self._probe, self.room = model, Probe(model), capacity
        self.max_len: int | None = None
        self._made: dict[Padding | None, Cached | FullPasses] = {}

    def suiting(self, variables: Variables, source: Sequence[Any]) -> Cached | FullPasses:
        model, probe = self._model, self._probe
        if not self._made:
            self.max_len = probe.max_len(variables, self.room, source)
            self.room = min(self.room, self.max_len or self.room)
        # Whether a user's cache is exact may depend on the weights, so theirs is probed each time.
        is_exact = is_shipped(model.layer) or probe.cache_is_exact(variables, self.room, source)
        padding = None if is_exact else probe.padding(variables, self.room, source)
        if padding not in self._made:
            method = FullPasses(model, self.room, padding) if padding else Cached(model, self.room)
            self._made[padding] = method
        return self._made[padding]
