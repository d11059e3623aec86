"""Exact attention in plain JAX: the reference, which serves whatever a kernel can't.

Long inputs go a block of scores at a time, with a running softmax, and skip the blocks that the
mask hides. The derivative starts from each query's peak and total, so it keeps no scores.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ginrail.core.keys import bits_at, coordinates, stir
from ginrail.layers.attention.gathered import MASK_VALUE
from ginrail.layers.attention.kernels.mask import AttentionMask, soft_capped
from ginrail.layers.dropout import drop

# With fewer blocks to a side, a causal mask would hide few of them whole.
LEAST_BLOCKS = 4


class _Grid(NamedTuple):
    queries: int
    keys: int
    # The sides of a block.
    rows: int
    columns: int
    causal: bool
    window: int | None
    skips: bool
    soft_cap: float | None

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each block that has something to see."""
        row, column = np.indices((-(-self.queries // self.rows), -(-self.keys // self.columns)))
        gap = row * self.rows - column * self.columns
        is_seen = (gap + self.rows > 0) | (not self.causal) | (not self.skips and not self.window)
        if self.window:
            is_seen &= gap - self.columns + 1 < self.window
        return row[is_seen].astype(np.int32), column[is_seen].astype(np.int32)

    def visible(self, row: Any, column: Any, query_ids: Any, key_ids: Any) -> jax.Array:
        """[rows, columns], or with ids [batch, 1, 1, rows, columns]."""
        keys = self.key_indices(column)
        gaps = row * self.rows + jnp.arange(self.rows)[:, None] - keys
        visible = ((gaps >= 0) | (not self.causal)) & (keys < self.keys)
        if self.window:
            visible &= gaps < self.window
        if key_ids is None:
            return visible
        return visible & (query_ids[..., None] == key_ids[..., None, :])

    def key_indices(self, column: Any) -> jax.Array:
        return column * self.columns + jnp.arange(self.columns)


class _Queries(NamedTuple):
    """All are [batch, key heads, queries of each, length, ...], or have blocks of the length on a
    new first axis. Keys have the same axes, and so serve their queries without being repeated."""

    q: jax.Array
    ids: jax.Array | None
    noise: jax.Array | None


class _Keys(NamedTuple):
    k: jax.Array
    v: jax.Array
    ids: jax.Array | None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: AttentionMask,
    rate: jax.Array | None = None,
    chunk_size: int = 512,
    skips: bool = True,
) -> jax.Array:
    """It holds the scores of at most `chunk_size` queries at a time."""
    batch, length, heads, _ = q.shape
    query_ids, key_ids = (
        None if x is None else x[..., None] for x in mask.segment_ids or [None] * 2
    )
    noise = None if rate is None else bits_at(coordinates((batch, length, heads)))

    def grouped(x: jax.Array) -> jax.Array:
        groups = min(x.shape[2], k.shape[2])
        return jnp.moveaxis(x.reshape(*x.shape[:2], groups, -1, *x.shape[3:]), 1, 3)

    queries, keys = jax.tree.map(grouped, (_Queries(q, query_ids, noise), _Keys(k, v, key_ids)))
    sizes = length, k.shape[1]
    if length <= chunk_size:
        grid = _Grid(*sizes, *sizes, mask.causal, mask.window, skips, mask.soft_cap)
        weights = jax.nn.softmax(_scores(grid, (0, 0), queries, keys)[0])
        out = _dot("qk,kd->qd", _dropped(grid, 0, queries, rate, weights), keys.v).astype(v.dtype)
        return jnp.moveaxis(out, 3, 1).reshape(batch, length, heads, -1)
    rows, columns = (-(-size // max(LEAST_BLOCKS, -(-size // chunk_size))) for size in sizes)
    grid = _Grid(*sizes, rows, columns, mask.causal, mask.window, skips, mask.soft_cap)
    out = _blockwise(grid, _in_blocks(queries, rows), _in_blocks(keys, columns), rate)
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, heads, v.shape[-1])[:, :length]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _blockwise(grid: _Grid, queries: _Queries, keys: _Keys, rate: jax.Array | None) -> jax.Array:
    return _forward(grid, queries, keys, rate)[0]


def _forward(grid: _Grid, queries: _Queries, keys: _Keys, rate: jax.Array | None) -> Any:
    def visit(sums: Any, place: Any) -> tuple[Any, None]:
        row, column = place
        own, (mixed, old_peak, total) = _at((queries, sums), row)
        seen = _at(keys, column)
        scores, _ = _scores(grid, place, own, seen)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        more = _dot("qk,kd->qd", _dropped(grid, column, own, rate, weights), seen.v)
        new = decay * mixed + more, peak, decay * total + weights.sum(-1, keepdims=True)
        return _with(sums, row, new), None

    column = jnp.zeros((*queries.q.shape[:-1], 1), jnp.float32)
    start = column + jnp.zeros(keys.v.shape[-1], jnp.float32), column + MASK_VALUE, column
    (mixed, peaks, totals), _ = jax.lax.scan(visit, start, grid.blocks())
    out = (mixed / totals).astype(keys.v.dtype)
    return out, peaks, totals


@_blockwise.defjvp
def _with_tangent(grid: _Grid, inputs: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX transposes this for the backward pass."""
    queries, keys, rate = inputs
    # Under a policy, `jax.checkpoint` keeps a loop's every step unless its result has a name.
    out, peaks, totals = (checkpoint_name(x, "attention") for x in _forward(grid, *inputs))
    # So that the blocks' gradients are summed in float32.
    d_q, d_k, d_v = (x.astype(jnp.float32) for x in (tangents[0].q, tangents[1].k, tangents[1].v))

    def block_of(tangent: jax.Array, index: jax.Array) -> jax.Array:
        # A gather's transpose adds in place, where a slice's would add a whole array.
        return tangent.at[index[None]].get(mode="promise_in_bounds")[0].astype(out.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(sums: Any, place: Any) -> tuple[Any, None]:
        row, column = place
        (own, peak, total), seen = _at((queries, peaks, totals), row), _at(keys, column)
        scores, visible = _scores(grid, place, own, seen)
        weights = jnp.exp(scores - peak) * (1 / total)
        d_scores = _dot("qd,kd->qk", block_of(d_q, row), seen.k)
        d_scores += _dot("qd,kd->qk", own.q, block_of(d_k, column))
        if grid.soft_cap:
            d_scores *= 1 - jnp.square(jnp.where(visible, scores, 0) / grid.soft_cap)
        d_weights = jnp.where(visible, weights, 0) * d_scores
        used, d_used = (_dropped(grid, column, own, rate, x) for x in (weights, d_weights))
        d_mixed = _dot("qk,kd->qd", d_used, seen.v) + _dot("qk,kd->qd", used, block_of(d_v, column))
        more = d_mixed, d_weights.sum(-1, keepdims=True)
        return jax.tree.map(lambda x, y: x.at[row].add(y), sums, more), None

    zeros = jnp.zeros(out.shape, jnp.float32), jnp.zeros_like(totals)
    (d_mixed, d_totals), _ = jax.lax.scan(visit, zeros, grid.blocks())
    return out, (d_mixed - d_totals * out).astype(out.dtype)


def _scores(grid: _Grid, place: Any, queries: _Queries, keys: _Keys) -> tuple[jax.Array, jax.Array]:
    visible = grid.visible(place[0], place[1], queries.ids, keys.ids)
    scores = soft_capped(_dot("qd,kd->qk", queries.q, keys.k), grid.soft_cap)
    return jnp.where(visible, scores, MASK_VALUE), visible


def _dropped(grid: _Grid, column: Any, queries: _Queries, rate: Any, x: jax.Array) -> jax.Array:
    if queries.noise is None:
        return x
    return drop(x, stir(queries.noise[..., None], grid.key_indices(column)), rate)


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Of the queries' `a` and the keys' `b`, for each example and key head."""
    spec = "..." + spec.replace(",", ",...").replace("->", "->...")
    # With a group's queries as the rows of one matrix, the gradient needs no transposed copy.
    rows = a.astype(b.dtype).reshape(*a.shape[:2], -1, a.shape[-1])
    product = jnp.einsum(spec, rows, b[:, :, 0], preferred_element_type=jnp.float32)
    return product.reshape(*a.shape[:-1], -1)


def _in_blocks(arrays: Any, size: int) -> Any:
    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -n % size if axis == 3 else 0) for axis, n in enumerate(x.shape)])
        return jnp.moveaxis(x.reshape(*x.shape[:3], -1, size, *x.shape[4:]), 3, 0)

    return jax.tree.map(cut, arrays)


def _at(blocks: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), blocks)


def _with(blocks: Any, index: jax.Array, new: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), blocks, new
    )
