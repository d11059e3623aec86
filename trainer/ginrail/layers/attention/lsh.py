"""Strictly causal LSH attention."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Depth, Rate
from ginrail.core import examplewise, remember, set_state, splittable, state
from ginrail.core.keys import stir
from ginrail.core.prefill import fill_cache
from ginrail.layers.attention import banded, hashing
from ginrail.layers.attention.gathered import (
    MASK_VALUE,
    FillsCache,
    cached,
    fill_ring,
    mix,
    scores_of,
)
from ginrail.layers.attention.next_values import with_next_values
from ginrail.layers.attention.published import attend_in_sorted_chunks
from ginrail.layers.dropout import drop


@splittable
@dataclass(frozen=True)
class LSHAttention(FillsCache):
    """Reformer's attention by locality-sensitive hashing, as a pattern for `SelfAttention`.

    In each round of hashing, a query sees the previous `chunk_len` tokens of its bucket. That set
    depends on the prefix alone, so nothing leaks from later tokens or padding, and decoding is
    exact. One softmax spans the rounds. A token attends to itself only when it sees nothing else.

    Args:
        n_buckets: the number of buckets, or a list of its factors. About length / `chunk_len` is a
            good start.
        n_hashes: the number of rounds. No weight depends on it, so evaluation can use more.
        chunk_len: how many tokens a query sees in each round.
        hard_k: keeps only so many of the query's best distinct keys.
        dropout: the rate of dropout on the attention weights.
        published: gives the paper's form, which does leak, and has no `hard_k`, `next_values` or
            decoding.
        next_values: whether a key brings the value of the token after it. Keys are queries here, so
            a query finds earlier contexts like its own, and this tells it how they went on.
    """

    n_buckets: Count | Sequence[Count] = 32
    n_hashes: Depth = 2
    chunk_len: Count = 64
    hard_k: Count | None = None
    dropout: Rate | None = None
    published: bool = False
    next_values: bool = False
    shares_keys: ClassVar[bool] = True

    @examplewise
    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        if self.published:
            if self.hard_k is not None or self.next_values:
                option = "next_values" if self.next_values else "hard_k"
                raise UsageError(
                    f"The published form of LSH has no {option}. Unset one of the two."
                )
            return attend_in_sorted_chunks(q, k, v, self._sort(q)[0], mask, self.chunk_len, rate)
        to_earlier_keys = functools.partial(self._attend_to_earlier_keys, q, k, rate)
        if self.next_values:
            return with_next_values(to_earlier_keys, v, mask)
        return to_earlier_keys(v, mask)[0]

    def _attend_to_earlier_keys(
        self,
        q: jax.Array,
        k: jax.Array,
        rate: jax.Array | None,
        v: jax.Array,
        mask: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs, and which queries found no key, and so have their own value."""
        band, line = banded.Band.of(self.chunk_len, nearest=1), self._line_up(q, mask)
        noise = None if rate is None else banded.Noise.shared_across_chunks(q, band, rate)
        if self.hard_k is None:
            return banded.attend(band, q, None, v, line, noise), line.is_first(q.shape)
        best = remember(lambda: self._best(*banded.scored(band, jax.lax.stop_gradient(q), line)))
        queries, keys, values = (x.reshape(-1, x.shape[-1]) for x in (q, k, v))
        weights = jax.nn.softmax(scores_of(queries, keys[best], best >= 0))
        if noise is not None:
            bits = stir(noise.bits.reshape(-1, 1), jnp.arange(self.hard_k))
            weights = drop(weights, bits, noise.rate)
        y = jnp.where(best[:, :1] >= 0, mix(weights, values[best]), values)
        return y.reshape(v.shape), (best[:, 0] < 0).reshape(q.shape[:3])

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        if self.published:
            raise UsageError(
                "The published form of LSH can't decode. Unset LSHAttention.published."
            )
        # Side by side, since a long decoding spends its time fetching them from memory.
        cache = cached("keys_and_values", jnp.concatenate([k, v], -1), position, None)
        seen = self._visit_buckets(q, position)

        def at(seen: jax.Array) -> list[jax.Array]:
            found = jnp.take_along_axis(cache, jnp.maximum(seen, 0)[..., None], 2, mode="clip")
            return jnp.split(found, 2, -1)

        if self.hard_k is not None:
            seen = self._best(scores_of(q, at(seen)[0], seen >= 0), seen)
        keys, values = at(seen)
        if self.next_values:
            values = at(seen + 1)[1]
        weights = jax.nn.softmax(scores_of(q, keys, seen >= 0))
        return jnp.where((seen >= 0).any(-1, keepdims=True), mix(weights, values), v)

    def prefill(self, q: jax.Array, k: jax.Array, v: jax.Array, length: Any) -> None:
        fill_ring("keys_and_values", jnp.concatenate([k, v], -1), length)
        count = math.prod(self._factors)
        buckets = self._buckets_of(q).transpose(1, 3, 0, 2)
        # The padding has a bucket of its own, after the others.
        buckets = jnp.where(jnp.arange(q.shape[1]) < length, buckets, count)
        order, buckets = hashing.sort_by_bucket(buckets, count + 1)

        def latest_members(order: jax.Array, buckets: jax.Array) -> jax.Array:
            edges = jnp.searchsorted(buckets, jnp.arange(count + 1))[:, None]
            ranks = edges[1:] + jnp.arange(-self.chunk_len, 0)
            return jnp.where(ranks >= edges[:-1], order[jnp.maximum(ranks, 0)], -1)

        members = jnp.vectorize(latest_members, signature="(t),(t)->(b,c)")
        fill_cache("members", lambda _: members(order, buckets))

    @property
    def _factors(self) -> tuple[int, ...]:
        return hashing.bucket_factors(self.n_buckets)

    def _buckets_of(self, q: jax.Array) -> jax.Array:
        rotation = hashing.rotations(self.n_hashes, q.shape[-1], self._factors)
        return hashing.buckets_of(q, rotation, self._factors)

    def _sort(self, q: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Drawn outside `remember`, so that a replay uses up the same keys.
        rotation = hashing.rotations(self.n_hashes, q.shape[-1], self._factors)

        def sort() -> tuple[jax.Array, jax.Array]:
            buckets = hashing.buckets_of(q, rotation, self._factors).swapaxes(2, 3)
            return hashing.sort_by_bucket(buckets, math.prod(self._factors))

        return remember(sort)

    def _line_up(self, q: jax.Array, mask: jax.Array | None) -> banded.Line:
        order, buckets = self._sort(q)
        ranks = jnp.broadcast_to(jnp.arange(order.shape[-1]), order.shape)
        rank = jnp.put_along_axis(order, order, ranks, -1, inplace=False, mode="promise_in_bounds")
        groups = [buckets]
        if mask is not None:
            groups.append(jnp.take_along_axis(mask[None, :, None], order, -1))
        return banded.line_up(order, rank, groups)

    def _visit_buckets(self, q: jax.Array, position: jax.Array) -> jax.Array:
        """Joins the query's buckets: the positions that were there, or -1, [batch, heads, n]."""
        batch, heads, _ = q.shape
        buckets = jnp.moveaxis(self._buckets_of(q), 0, -1)
        shape = batch, heads, self.n_hashes, math.prod(self._factors), self.chunk_len
        members = state("members", lambda: jnp.full(shape, -1, jnp.int32))
        own = (*jnp.indices(buckets.shape, sparse=True), buckets)
        seen = members[own]
        newest = jnp.broadcast_to(position, (*buckets.shape, 1))
        set_state("members", members.at[own].set(jnp.concatenate([seen[..., 1:], newest], -1)))
        return seen.reshape(batch, heads, -1)

    def _best(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        """[..., n] -> the ids [..., hard_k] of the best distinct keys, then -1."""

        def take_best(scores: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            best = jnp.take_along_axis(ids, scores.argmax(-1, keepdims=True), -1)
            found = jnp.where(scores.max(-1) > MASK_VALUE, best[..., 0], -1)
            return jnp.where(ids == best, MASK_VALUE, scores), found

        return jnp.moveaxis(jax.lax.scan(take_best, scores, length=self.hard_k)[1], 0, -1)
