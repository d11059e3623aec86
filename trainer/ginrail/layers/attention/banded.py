"""Attention of each slot in a line to the slots just before it: the kernel of local and LSH.

Heads take turns, which bounds the memory. A head's rounds and examples are lined up in one sequence
of slots, which is cut into chunks of the band's width and visited a tile at a time. The gradient is
written by hand from the saved log-sum-exps, so it keeps no scores and needs no scatter.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.core import random_bits
from ginrail.core.frame import for_device
from ginrail.core.keys import stir
from ginrail.layers.attention.gathered import MASK_VALUE, unit_length
from ginrail.layers.dropout import drop

# On a CPU a tile should fit in the cache. A GPU wants few, large steps, and has room for them.
TILE_SLOTS = {"cpu": 2048, "tpu": 16384, "gpu": 131072}


class Band(NamedTuple):
    """A slot sees `width` slots, from `nearest` slots back: 0 includes itself, 1 doesn't."""

    width: int
    nearest: int
    tile_slots: int

    @classmethod
    def of(cls, width: int, nearest: int) -> "Band":
        return cls(width, nearest, for_device(TILE_SLOTS))

    def gaps(self) -> jax.Array:
        """[width, width]: how far back the key in column j stands from the query in row i.

        The band covers a lower triangle of the query's own chunk and the complementary upper
        triangle of the chunk before, so the two fold into one dense square.
        """
        index = jnp.arange(self.width)
        return (index[:, None] - index - self.nearest) % self.width + self.nearest

    def own(self) -> jax.Array:
        """[width, width]: where the square stands for the query's own chunk."""
        return jnp.tri(self.width, k=-self.nearest, dtype=bool)


class Line(NamedTuple):
    """The order of each head's slots. A row is a token of the batch."""

    rows: jax.Array  # [heads, slots]: the row in each slot
    reach: jax.Array  # [heads, slots]: how many slots before it belong to its group
    slots: jax.Array  # [heads, rounds, rows]: the slot of each row

    def is_first(self, shape: Sequence[int]) -> jax.Array:
        """[batch, length, heads]: whether a token opens its group in every round."""
        return (jax.vmap(_take)(self.reach, self.slots) == 0).all(1).T.reshape(shape[:3])


# A head's number and its line.
_Turn = tuple[jax.Array, Line]


class Noise(NamedTuple):
    """Dropout on the attention weights."""

    bits: jax.Array  # [batch, length, heads]
    rate: jax.Array

    @staticmethod
    def shared_across_chunks(q: jax.Array, band: Band, rate: jax.Array) -> "Noise":
        """One mask for every `width` positions. It follows a query's position and not its slot,
        which later tokens can move."""
        batch, length, heads, _ = q.shape
        bits = random_bits((batch, band.width, heads))
        return Noise(jnp.tile(bits, (1, -(-length // band.width), 1))[:, :length], rate)


def line_up(order: jax.Array, rank: jax.Array, groups: Sequence[jax.Array]) -> Line:
    """All arguments are [rounds, batch, heads, length].

    `order` holds the position at each rank, and `rank` is its inverse. A group is a run of ranks
    over which none of `groups` changes.
    """
    rounds, batch, heads, length = order.shape
    rows = order + length * jnp.arange(batch)[:, None, None]
    slots = rank + length * jnp.arange(rounds * batch).reshape(rounds, batch, 1, 1)
    changes = functools.reduce(jnp.logical_or, [g != jnp.roll(g, 1, -1) for g in groups])
    reach = jnp.arange(length) - jax.lax.cummax(jnp.where(changes, jnp.arange(length), 0), 3)
    rows, reach, slots = (jnp.moveaxis(x, 2, 0).reshape(heads, -1) for x in (rows, reach, slots))
    return Line(rows, reach, slots.reshape(heads, rounds, -1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(
    band: Band, q: jax.Array, k: jax.Array | None, v: jax.Array, line: Line, noise: Noise | None
) -> jax.Array:
    """One softmax over the keys of all rounds. A query that sees none returns its own value.

    With no `k`, the keys are the queries at unit length, which saves a third of the gathers.
    """
    return _forward(band, q, k, v, line, noise)[0]


def scored(band: Band, q: jax.Array, line: Line) -> tuple[jax.Array, jax.Array]:
    """The scores of all that each query sees, and those keys' indices among the queries:
    [batch x length x heads, rounds x width]."""

    def of_head(turn: _Turn) -> list[jax.Array]:
        head = _Head(band, *turn, None, q, None, q)

        def visit(tile: _Tile) -> tuple[jax.Array, jax.Array]:
            rows = jnp.where(band.own(), tile.rows[1:, None], tile.rows[:-1, None])
            return head.scores(tile, *head.queries_and_keys(tile)), rows * q.shape[2] + head.number

        found = jax.lax.map(visit, head.tiles())
        return [jnp.concatenate(head.by_row(x), -1) for x in found]

    scores, ids = (x.swapaxes(0, 1) for x in jax.lax.map(of_head, _turns(line)))
    return scores.reshape(-1, scores.shape[-1]), ids.reshape(-1, ids.shape[-1])


class _Tile(NamedTuple):
    rows: jax.Array  # [1 + chunks, width], from the chunk before the first
    reach: jax.Array  # [chunks, width]


class _Head(NamedTuple):
    """One head of arrays of [batch, length, heads, ...], which stay where they are."""

    band: Band
    number: jax.Array
    line: Line  # this head's alone
    noise: Noise | None
    q: jax.Array
    k: jax.Array | None
    v: jax.Array

    def part(self, x: jax.Array) -> jax.Array:
        """This head's part of `x`, as [rows, ...]."""
        return jax.lax.dynamic_index_in_dim(x, self.number, 2, False).reshape(-1, *x.shape[3:])

    def with_part(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        part = rows.astype(x.dtype).reshape(*x.shape[:2], -1)
        return jax.lax.dynamic_update_index_in_dim(x, part, self.number, 2)

    def at(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        # Without the barrier, XLA would gather again for each reader.
        found = _take(x.reshape(-1, *x.shape[3:]), rows * x.shape[2] + self.number)
        return jax.lax.optimization_barrier(found)

    def tiles(self) -> _Tile:
        width, length = self.band.width, len(self.line.rows)
        chunks = -(-length // width)
        count = -(-chunks // -(-self.band.tile_slots // width))
        shape = count, -(-chunks // count), width
        padding = 0, shape[0] * shape[1] * width - length
        rows = jnp.pad(self.line.rows, padding).reshape(shape)
        reach = jnp.pad(self.line.reach, padding, constant_values=-1).reshape(shape)
        return _Tile(jnp.concatenate([jnp.roll(rows[:, -1:], 1, 0), rows], 1), reach)

    def by_row(self, tiled: jax.Array) -> list[jax.Array]:
        """[tiles, chunks, width, ...] -> [rows, ...] for each round."""
        return [_take(tiled.reshape(-1, *tiled.shape[3:]), slots) for slots in self.line.slots]

    def queries_and_keys(self, tile: _Tile) -> tuple[jax.Array, Sequence[jax.Array]]:
        if self.k is None:
            queries = self.at(self.q, tile.rows)
            return queries[1:], _pair(unit_length(queries))
        return self.at(self.q, tile.rows[1:]), _pair(self.at(self.k, tile.rows))

    def scores(self, tile: _Tile, queries: jax.Array, keys: Sequence[jax.Array]) -> jax.Array:
        is_seen = self.band.gaps() <= tile.reach[..., None]
        return jnp.where(is_seen, _fold(self.band, queries, keys), MASK_VALUE)

    def dropped(self, tile: _Tile, square: jax.Array) -> jax.Array:
        if self.noise is None:
            return square
        bits = stir(self.at(self.noise.bits, tile.rows[1:])[..., None], self.band.gaps())
        return drop(square, bits, self.noise.rate)

    def attend(self) -> tuple[jax.Array, jax.Array]:
        """The outputs and their log-sum-exps."""

        def visit(tile: _Tile) -> tuple[jax.Array, jax.Array, jax.Array]:
            scores = self.scores(tile, *self.queries_and_keys(tile))
            peak = scores.max(-1)
            weights = jnp.exp(scores - peak[..., None])
            used = _unfold(self.band, self.dropped(tile, weights))
            return _weigh(used, _pair(self.at(self.v, tile.rows))), peak, weights.sum(-1)

        mixed, peaks, totals = map(self.by_row, jax.lax.map(visit, self.tiles()))
        peak = functools.reduce(jnp.maximum, peaks)
        shares = [jnp.exp(p - peak) for p in peaks]
        total = sum(share * t for share, t in zip(shares, totals, strict=True))
        out = sum((share / total)[:, None] * m for share, m in zip(shares, mixed, strict=True))
        alone = peak == MASK_VALUE
        # A lone query's huge log-sum-exp makes all its weights 0 in the backward pass.
        log_total = jnp.where(alone, -MASK_VALUE, peak + jnp.log(total))
        return jnp.where(alone[:, None], self.part(self.v), out), log_total

    def pull_back(
        self, d_out: jax.Array, baseline: jax.Array, log_total: jax.Array
    ) -> tuple[Any, ...]:
        """The gradients of q, k and v."""

        def visit(from_next: Any, tile: _Tile) -> tuple[Any, Any]:
            (queries, keys), rows = self.queries_and_keys(tile), tile.rows[1:]
            d_mixed, values = self.at(d_out, rows), _pair(self.at(self.v, tile.rows))
            weights = jnp.exp(self.scores(tile, queries, keys) - _take(log_total, rows)[..., None])
            d_weights = self.dropped(tile, _fold(self.band, d_mixed, values))
            d_weights -= self.at(baseline, rows)[..., None]
            d_scores = _unfold(self.band, weights * d_weights)
            used = _unfold(self.band, self.dropped(tile, weights))
            d_q = _weigh(d_scores, keys)
            d_k, k_over = _to_keys(d_scores, queries, from_next[0])
            d_v, v_over = _to_keys(used, d_mixed, from_next[1])
            if self.k is not None:
                return (k_over, v_over), (d_q, d_k, d_v)
            (d_more,) = jax.vjp(unit_length, queries.astype(jnp.float32))[1](d_k)
            return (k_over, v_over), (d_q + d_more, None, d_v)

        nothing = jnp.zeros((1, self.band.width, self.q.shape[-1]), jnp.float32)
        _, tiled = jax.lax.scan(visit, (nothing, nothing), self.tiles(), reverse=True)
        d_q, d_k, d_v = jax.tree.map(lambda g: functools.reduce(jnp.add, self.by_row(g)), tiled)
        return d_q, d_k, d_v + jnp.where(log_total[:, None] == -MASK_VALUE, self.part(d_out), 0)


def _forward(
    band: Band, q: jax.Array, k: jax.Array | None, v: jax.Array, line: Line, noise: Noise | None
) -> tuple[jax.Array, Any]:
    def of_head(out: jax.Array, turn: _Turn) -> tuple[jax.Array, jax.Array]:
        head = _Head(band, *turn, noise, q, k, v)
        own, log_total = head.attend()
        return head.with_part(out, own), log_total

    out, log_totals = jax.lax.scan(of_head, jnp.zeros_like(v), _turns(line))
    return out, (q, k, v, line, noise, out, log_totals)


def _backward(band: Band, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    *qkv, line, noise, out, log_totals = saved
    baselines = (d_out.astype(jnp.float32) * out).sum(-1)

    # A head's gradients take the place of its inputs, which nothing reads again.
    def of_head(qkv: Any, turn: _Turn) -> tuple[Any, None]:
        head = _Head(band, *turn, noise, *qkv)
        grads = head.pull_back(d_out, baselines, log_totals[head.number])
        return jax.tree.map(head.with_part, qkv, grads), None

    return *jax.lax.scan(of_head, tuple(qkv), _turns(line))[0], None, None


attend.defvjp(_forward, _backward)


def _turns(line: Line) -> _Turn:
    return jnp.arange(len(line.rows)), line


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _pair(chunks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each chunk of a tile, and the chunk before it."""
    return chunks[1:], chunks[:-1]


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _fold(band: Band, x: jax.Array, pair: Sequence[jax.Array]) -> jax.Array:
    return jnp.where(band.own(), _dot("nid,njd->nij", x, pair[0]), _dot("nid,njd->nij", x, pair[1]))


def _unfold(band: Band, square: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(band.own(), square, 0), jnp.where(band.own(), 0, square)


def _weigh(squares: Sequence[jax.Array], pair: Sequence[jax.Array]) -> jax.Array:
    return _dot("nij,njd->nid", squares[0], pair[0]) + _dot("nij,njd->nid", squares[1], pair[1])


def _to_keys(
    squares: Sequence[jax.Array], x: jax.Array, from_next: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """What each chunk's keys get from its queries and the next chunk's; and what this tile's
    first chunk owes to the tile before."""
    own, before = (_dot("nji,nid->njd", square.swapaxes(1, 2), x) for square in squares)
    return own + jnp.concatenate([before[1:], from_next]), before[:1]
