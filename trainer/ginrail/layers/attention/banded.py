"""Attention of each slot in a line to the slots just before it: the kernel of local and LSH.

Queries, keys and values stay where the projections left them, as rows of [batch x length x
heads, d]. All rounds, examples and heads are lined up in one sequence of slots, which is cut
into chunks of the band's width and visited a cache-sized tile at a time. The gradient is written
by hand from the saved log-sum-exps, so it keeps no scores and needs no scatter.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.core import random_bits
from ginrail.core.keys import stir
from ginrail.layers.attention.gathered import HIDDEN
from ginrail.layers.dropout import drop

TILE_SLOTS = 2048


class Band(NamedTuple):
    """A slot sees `width` slots, from `nearest` slots back: 0 includes itself, 1 doesn't."""

    width: int
    nearest: int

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
    rows: jax.Array  # [slots]: the row in each slot
    reach: jax.Array  # [slots]: how many slots before it belong to its group
    slots: jax.Array  # [rounds, rows]: the slot of each row


class Noise(NamedTuple):
    """Dropout on the attention weights."""

    bits: jax.Array  # [rows]
    rate: jax.Array

    @staticmethod
    def shared_across_chunks(q: jax.Array, band: Band, rate: jax.Array) -> "Noise":
        """One mask for every `width` positions. It follows a query's position and not its slot,
        which later tokens can move."""
        batch, length, heads, _ = q.shape
        bits = random_bits((batch, band.width, heads))
        return Noise(jnp.tile(bits, (1, -(-length // band.width), 1))[:, :length].ravel(), rate)


def line_up(order: jax.Array, rank: jax.Array, groups: Sequence[jax.Array]) -> Line:
    """All arguments are [rounds, batch, heads, length].

    `order` holds the position at each rank, and `rank` is its inverse. A group is a run of ranks
    over which none of `groups` changes.
    """
    rounds, batch, heads, length = order.shape
    example, head = jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None]
    rows = (example * length + order) * heads + head
    slots = rank + length * jnp.arange(rounds * batch * heads).reshape(rounds, batch, heads, 1)
    changes = functools.reduce(jnp.logical_or, [g != jnp.roll(g, 1, -1) for g in groups])
    reach = jnp.arange(length) - jax.lax.cummax(jnp.where(changes, jnp.arange(length), 0), 3)
    return Line(rows.ravel(), reach.ravel(), slots.swapaxes(2, 3).reshape(rounds, -1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def banded_attention(
    band: Band, q: jax.Array, k: jax.Array, v: jax.Array, line: Line, noise: Noise | None
) -> jax.Array:
    """One softmax over the keys of all rounds. A query that sees none returns its own value."""
    return _forward(band, q, k, v, line, noise)[0]


def banded_scores(band: Band, q: jax.Array, k: jax.Array, line: Line) -> tuple[jax.Array, ...]:
    """The scores of all that each query sees, and those keys' rows: [rows, rounds x width]."""

    def visit(tile: _Tile) -> tuple[jax.Array, jax.Array]:
        key_rows = jnp.where(band.own(), tile.rows[:, None], tile.rows_before[:, None])
        return _scores(band, _rows(q, tile.rows), tile.pair(k), tile.reach), key_rows

    return tuple(
        jnp.concatenate(_by_row(x, line), -1) for x in jax.lax.map(visit, _tiles(band, line))
    )


class _Tile(NamedTuple):
    """[chunks, width] slots, with the rows of the chunk before each."""

    rows: jax.Array
    rows_before: jax.Array
    reach: jax.Array

    def pair(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _rows(x, self.rows), _rows(x, self.rows_before)


def _tiles(band: Band, line: Line) -> _Tile:
    chunks = -(-len(line.rows) // band.width)
    count = -(-chunks // max(1, TILE_SLOTS // band.width))
    shape = count, -(-chunks // count), band.width
    padding = shape[0] * shape[1] * shape[2] - len(line.rows)
    rows = jnp.pad(line.rows, (0, padding))
    reach = jnp.pad(line.reach, (0, padding), constant_values=-1)
    return _Tile(
        rows.reshape(shape), jnp.roll(rows, band.width).reshape(shape), reach.reshape(shape)
    )


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return _take(x.reshape(-1, x.shape[-1]), index)


def _by_row(tiled: jax.Array, line: Line) -> list[jax.Array]:
    """[tiles, chunks, width, ...] -> [rows, ...] for each round."""
    return [_take(tiled.reshape(-1, *tiled.shape[3:]), slots) for slots in line.slots]


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _fold(band: Band, x: jax.Array, pair: Sequence[jax.Array]) -> jax.Array:
    return jnp.where(band.own(), _dot("nid,njd->nij", x, pair[0]), _dot("nid,njd->nij", x, pair[1]))


def _unfold(band: Band, square: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(band.own(), square, 0), jnp.where(band.own(), 0, square)


def _weigh(squares: Sequence[jax.Array], pair: Sequence[jax.Array]) -> jax.Array:
    return _dot("nij,njd->nid", squares[0], pair[0]) + _dot("nij,njd->nid", squares[1], pair[1])


def _scores(band: Band, q: jax.Array, keys: Sequence[jax.Array], reach: jax.Array) -> jax.Array:
    return jnp.where(band.gaps() <= reach[..., None], _fold(band, q, keys), HIDDEN)


def _dropped(band: Band, square: jax.Array, tile: _Tile, noise: Noise | None) -> jax.Array:
    if noise is None:
        return square
    return drop(square, stir(_take(noise.bits, tile.rows)[..., None], band.gaps()), noise.rate)


def _forward(
    band: Band, q: jax.Array, k: jax.Array, v: jax.Array, line: Line, noise: Noise | None
) -> tuple[jax.Array, Any]:
    def visit(tile: _Tile) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores = _scores(band, _rows(q, tile.rows), tile.pair(k), tile.reach)
        peak = scores.max(-1)
        weights = jnp.exp(scores - peak[..., None])
        mixed = _weigh(_unfold(band, _dropped(band, weights, tile, noise)), tile.pair(v))
        return mixed, peak, weights.sum(-1)

    mixed, peaks, totals = (_by_row(x, line) for x in jax.lax.map(visit, _tiles(band, line)))
    peak = functools.reduce(jnp.maximum, peaks)
    shares = [jnp.exp(p - peak) for p in peaks]
    total = sum(share * t for share, t in zip(shares, totals, strict=True))
    out = sum((share / total)[:, None] * m for share, m in zip(shares, mixed, strict=True))
    alone = peak == HIDDEN
    out = jnp.where(alone[:, None], v.reshape(len(alone), -1), out).astype(v.dtype).reshape(v.shape)
    # A lone query's huge log-sum-exp makes all its weights 0 in the backward pass.
    log_total = jnp.where(alone, -HIDDEN, peak + jnp.log(total))
    return out, (q, k, v, line, noise, out, log_total)


def _backward(band: Band, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, line, noise, out, log_total = saved
    baseline = (d_out.astype(jnp.float32) * out).sum(-1).ravel()

    def visit(from_next: Any, tile: _Tile) -> tuple[Any, Any]:
        queries, d_mixed, keys = _rows(q, tile.rows), _rows(d_out, tile.rows), tile.pair(k)
        scores = _scores(band, queries, keys, tile.reach)
        weights = jnp.exp(scores - _take(log_total, tile.rows)[..., None])
        d_weights = _dropped(band, _fold(band, d_mixed, tile.pair(v)), tile, noise)
        d_scores = _unfold(band, weights * (d_weights - _take(baseline, tile.rows)[..., None]))
        used = _unfold(band, _dropped(band, weights, tile, noise))
        d_k, k_over = _to_keys(d_scores, queries, from_next[0])
        d_v, v_over = _to_keys(used, d_mixed, from_next[1])
        return (k_over, v_over), (_weigh(d_scores, keys), d_k, d_v)

    nothing = jnp.zeros((1, band.width, q.shape[-1]), jnp.float32)
    _, grads = jax.lax.scan(visit, (nothing, nothing), _tiles(band, line), reverse=True)
    d_q, d_k, d_v = (functools.reduce(jnp.add, _by_row(g, line)).reshape(q.shape) for g in grads)
    d_v += jnp.where((log_total == -HIDDEN).reshape(*v.shape[:-1], 1), d_out, 0)
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None, None


def _to_keys(
    squares: Sequence[jax.Array], x: jax.Array, from_next: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """What each chunk's keys get from its queries and the next chunk's; and what this tile's
    first chunk owes to the tile before."""
    own, before = (_dot("nji,nid->njd", square.swapaxes(1, 2), x) for square in squares)
    return own + jnp.concatenate([before[1:], from_next]), before[:1]


banded_attention.defvjp(_forward, _backward)
