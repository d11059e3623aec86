"""Loops over chunks of positions, which bound the memory of position-wise layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ginrail.core.frame import ByPath, Seed, current_frame, is_initializing
from ginrail.core.pooling import CHUNK
from ginrail.core.shards import gathered_once, is_sharded
from ginrail.core.terms import weights_by_position
from ginrail.core.transforms.pure import Pure


def scan_chunks(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, chunk_size: int
) -> tuple[Any, Any]:
    """Runs `body` over chunks of positions, and returns the last carry and the joined outputs.

    The backward pass recomputes each chunk. `random_bits` gives what it would give without chunks.

    Args:
        body: `(carry, chunk) -> (carry, y)`.
        carry: the first carry.
        xs: arrays of [batch, length, ...], which are cut along the length.
        chunk_size: about how many tokens a chunk has. The last is padded with zeros.
    """
    if is_initializing() or _count_chunks(xs, chunk_size) == 1:
        return body(carry, xs)
    frame, pure = current_frame(), Pure(body)
    params = _params_for(pure, carry, xs)

    @jax.checkpoint
    def step(both: tuple[Any, ByPath], seed: Seed, chunk: Any) -> tuple[Any, Any]:
        (carry, y), state = pure(params(), both[1], seed, both[0], chunk)
        return (carry, state), y

    (carry, state), ys = over_chunks(step, (carry, frame.state), frame.seed, xs, chunk_size)
    pure.commit(state)
    return carry, ys


def sum_chunks(
    body: Callable[[Any], tuple[jax.Array, Any]], xs: Any, chunk_size: int
) -> tuple[jax.Array, Any]:
    """Sums what `body` gives for each chunk: a loss, and other scalars that pass no gradient.

    A chunk's gradient is taken as soon as its loss is, so nothing is kept or recomputed.
    """
    if is_initializing() or (count := _count_chunks(xs, chunk_size)) == 1:
        return body(xs)
    frame, pure, written = current_frame(), Pure(body), set[str]()
    params, items = _params_for(pure, xs), _in_chunks(frame.seed, xs, count)

    def step(_: None, seed: Seed, chunk: Any) -> tuple[jax.Array, Any]:
        sums, state = pure(params(), frame.state, seed, chunk)
        written.update(path for path, x in state.items() if x is not frame.state[path])
        return sums

    # Its trace lists all that it reads from outside, which a custom derivative must be given.
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
    iteration = functools.partial(_iteration, step, frame.seed, None)
    traced, shapes = jax.make_jaxpr(iteration, return_shape=True)(one)
    if written:  # Such as a z-loss, which has a gradient of its own.
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        return scan_chunks(lambda sums, x: (_add(sums, body(x)), None), zeros, xs, chunk_size)[0]
    pure.commit({})
    sums = _summed(traced.jaxpr, traced.consts, jax.tree.leaves(items))
    return jax.tree.unflatten(jax.tree.structure(shapes), sums)


def over_chunks(
    step: Callable[[Any, Seed, Any], tuple[Any, Any]],
    carry: Any,
    seed: Seed,
    xs: Any,
    chunk_size: int,
) -> tuple[Any, Any]:
    """The loop of `scan_chunks`, for a pure `step(carry, seed, chunk)`."""
    count = _count_chunks(xs, chunk_size)
    if count == 1:
        return step(carry, seed, xs)
    batch, length = jax.tree.leaves(xs)[0].shape[:2]

    def join(y: jax.Array) -> jax.Array:
        return y.swapaxes(0, 1).reshape(batch, count * y.shape[2], *y.shape[3:])[:, :length]

    iteration = functools.partial(_iteration, step, seed)
    carry, ys = jax.lax.scan(iteration, carry, _in_chunks(seed, xs, count))
    return carry, jax.tree.map(join, ys)


def _count_chunks(xs: Any, chunk_size: int) -> int:
    batch, length = jax.tree.leaves(xs)[0].shape[:2]
    return -(-length // max(1, chunk_size // batch))


def _in_chunks(seed: Seed, xs: Any, count: int) -> Any:
    """Each chunk's first position, arrays and weights, along a new first axis."""
    batch, length = jax.tree.leaves(xs)[0].shape[:2]
    size = -(-length // count)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

    starts = size * jnp.arange(count) + (0 if seed.first_position is None else seed.first_position)
    weights = None if seed.weights is None else weights_by_position(seed.weights, batch, length)
    return starts, *jax.tree.map(split, (xs, weights))


def _iteration(step: Callable[[Any, Seed, Any], Any], seed: Seed, carry: Any, item: Any) -> Any:
    start, chunk, weights = item
    with jax.named_scope(CHUNK):
        return step(carry, seed._replace(first_position=start, weights=weights), chunk)


def _params_for(pure: Pure, *inputs: Any) -> Callable[[], ByPath]:
    """Gathers the shards that `pure` reads before the loop. Call the result within the loop."""
    frame = current_frame()
    if not is_sharded(frame.params):
        return lambda: frame.params
    return gathered_once(frame.params, lambda: pure(frame.params, frame.state, frame.seed, *inputs))


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(body: Any, shared: list[jax.Array], items: list[jax.Array]) -> list[jax.Array]:
    run = jaxpr_as_fun(ClosedJaxpr(body, shared))
    return [x.sum(0) for x in jax.lax.map(lambda item: run(*item), items)]


@functools.partial(_summed.defjvp, symbolic_zeros=True)
def _with_gradients(body: Any, inputs: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    """One loop gives the sums and the first one's gradient, and the tangent follows from that."""
    # Frozen weights and targets have no tangent, and get no gradient.
    moving = [
        {index: x for index, x in enumerate(xs) if not isinstance(x, SymbolicZero)}
        for xs in tangents
    ]

    def visit(d_shared: Any, item: list[jax.Array]) -> tuple[Any, Any]:
        given = inputs[0], item

        def loss(chosen: Any) -> tuple[jax.Array, list[jax.Array]]:
            shared, item = (
                [own.get(index, x) for index, x in enumerate(xs)]
                for own, xs in zip(chosen, given, strict=True)
            )
            values = jaxpr_as_fun(ClosedJaxpr(body, shared))(*item)
            return values[0], values

        chosen = [{i: xs[i] for i in own} for own, xs in zip(moving, given, strict=True)]
        (more, d_item), values = jax.grad(loss, has_aux=True)(chosen)
        return _add(d_shared, more), (d_item, values)

    zeros = jax.tree.map(jnp.zeros_like, moving[0])
    d_shared, (d_items, values) = jax.lax.scan(visit, zeros, inputs[1])
    # Under a policy, `jax.checkpoint` keeps a loop's every step unless its result has a name.
    gradients = jax.tree.map(lambda x: checkpoint_name(x, "gradient"), [d_shared, d_items])
    products = jax.tree.map(lambda g, t: (g * t).sum(dtype=jnp.float32), gradients, moving)
    sums = [x.sum(0) for x in values]
    tangent = sum(jax.tree.leaves(products), jnp.zeros_like(sums[0]))
    return sums, [tangent, *map(zero_from_primal, sums[1:])]
