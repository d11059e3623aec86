"""The reversible stack, whose backward pass rebuilds each block's input from its output."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core import Layer, child, is_initializing, mode
from ginrail.core.chunks import over_chunks
from ginrail.core.frame import Arrays, Seed, current_frame
from ginrail.core.naming import Child
from ginrail.core.pure import Pure
from ginrail.core.shards import all_whole
from ginrail.layers.combinators import Chunked

Streams = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class ReversibleBlock:
    """y1 = x1 + attention(x2, *context), then y2 = x2 + feed_forward(y1)."""

    attention: Layer
    feed_forward: Layer


@dataclass(frozen=True)
class ReversibleStack:
    """[batch, length, features] -> two float32 streams of that shape.

    Memory doesn't grow with depth, unless `recompute` is off, which keeps the activations and
    saves a quarter of the arithmetic. Blocks that repeat are compiled once. A block can use
    only its own variables, and gets other arrays through `context`.
    """

    blocks: Sequence[ReversibleBlock]
    recompute: bool = True

    def __call__(self, x: jax.Array, *context: Any) -> Streams:
        streams = (x.astype(jnp.float32),) * 2
        # Stacking decoding caches for a scan would copy them at every token.
        if is_initializing() or mode() == "decode" or not self.blocks:
            for index, block in enumerate(self.blocks):
                for name, layer, n_context in _halves(block, context):
                    update = child(f"{index}/{name}", layer)(streams[1], *context[:n_context])
                    streams = streams[1], streams[0] + update
            return streams

        frame, period = current_frame(), _period(self.blocks)
        halves = tuple(
            _Half(name, layer, n_context, range(index, len(self.blocks), period))
            for index, block in enumerate(self.blocks[:period])
            for name, layer, n_context in _halves(block, context)
        )
        params = [half.stack(frame.params) for half in halves]
        state = [half.stack(frame.state) for half in halves]
        seeds = jax.vmap(frame.seed.for_iteration)(jnp.arange(len(self.blocks) // period))
        run = _reversibly if self.recompute else _forward
        streams, state = run(halves, params, state, seeds, streams, context)
        for half, written in zip(halves, state, strict=True):
            half.layer.commit(half.unstack(written))
        return streams


def _halves(block: ReversibleBlock, context: Sequence[Any]) -> list[tuple[str, Layer, int]]:
    return [("attention", block.attention, len(context)), ("feed_forward", block.feed_forward, 0)]


def _period(blocks: Sequence[ReversibleBlock]) -> int:
    """The length of the shortest run of blocks that the stack is a repetition of."""
    n = len(blocks)
    return next(p for p in range(1, n + 1) if list(blocks) == list(blocks[:p]) * (n // p))


class _Half:
    """One half of several equal blocks, traced once under the first block's path."""

    def __init__(self, name: str, layer: Layer, n_context: int, blocks: range) -> None:
        scope = current_frame().scope
        self.prefixes = [scope.claim(f"{index}/{name}") + "/" for index in blocks]
        self.n_context = n_context
        path = self.prefixes[0][:-1]
        self.layer = Pure(Child(path, layer))
        self.chunk_size = layer.chunk_size if isinstance(layer, Chunked) else None
        self.on_chunk = Pure(Child(path, layer.layer)) if isinstance(layer, Chunked) else None

    def stack(self, variables: Arrays) -> Arrays:
        first = self.prefixes[0]
        return {
            path: jax.tree.map(
                lambda *leaves: jnp.stack(leaves),
                *(variables[prefix + path.removeprefix(first)] for prefix in self.prefixes),
            )
            for path in variables
            if path.startswith(first)
        }

    def unstack(self, stacked: Arrays) -> Arrays:
        return {
            prefix + path.removeprefix(self.prefixes[0]): values[index]
            for path, values in stacked.items()
            for index, prefix in enumerate(self.prefixes)
        }

    def undo(
        self,
        params: Arrays,
        state: Arrays,
        seed: Seed,
        outputs: Streams,
        grads: Streams,
        context: Any,
    ) -> tuple[Streams, Streams, Arrays, Any]:
        """From the outputs and their gradients: the inputs, and the gradients of all it read."""
        params, scatter = jax.vjp(all_whole, params)
        layer = self.on_chunk or self.layer

        def step(carry: Any, seed: Seed, chunk: Any) -> tuple[Any, Any]:
            (d_total, state), ((x, y), (d_x, d_y)) = carry, chunk

            def run(params: Arrays, floats: Any, x: jax.Array) -> tuple[jax.Array, Arrays]:
                inputs = jax.tree.map(lambda c, f: c if f is None else f, context, floats)
                update, written = layer(params, state, seed, x, *inputs[: self.n_context])
                return jnp.broadcast_to(update, y.shape).astype(y.dtype), written

            update, pull_back, state = jax.vjp(run, params, _floats(context), x, has_aux=True)
            *d_read, d_more = pull_back(d_y)
            return (_add(d_total, d_read), state), (y - update, d_x + d_more)

        # A chunked layer is rebuilt and differentiated in one visit to each chunk.
        zeros = jax.tree.map(jnp.zeros_like, [params, _floats(context)])
        ((d_params, d_context), _), (before, d_x) = over_chunks(
            step, (zeros, state), seed, (outputs, grads), self.chunk_size or outputs[0].size
        )
        return (before, outputs[0]), (grads[1], d_x), scatter(d_params)[0], d_context


def _forward(
    halves: Sequence[_Half],
    params: list[Arrays],
    state: list[Arrays],
    seeds: Seed,
    streams: Streams,
    context: Any,
    recording: bool = False,
) -> tuple[Streams, list[Arrays]]:
    def repeat(streams: Streams, item: Any) -> tuple[Streams, list[Arrays]]:
        params, state, seed = item
        written = []
        for half, p, s in zip(halves, params, state, strict=True):
            inputs = streams[1], *context[: half.n_context]
            update, s = half.layer(all_whole(p), s, seed, *inputs, recording=recording)
            streams = streams[1], streams[0] + update
            written.append(s)
        return streams, written

    return jax.lax.scan(repeat, streams, (params, state, seeds))


# Everything traced is an argument: a closed-over tracer would leak under grad(jit).
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reversibly(halves: Sequence[_Half], *arguments: Any) -> tuple[Streams, list[Arrays]]:
    return _forward(halves, *arguments)


def _record(
    halves: Sequence[_Half],
    params: list[Arrays],
    state: list[Arrays],
    seeds: Seed,
    streams: Streams,
    context: Any,
) -> tuple[Any, Any]:
    streams, written = _forward(halves, params, state, seeds, streams, context, recording=True)
    pairs = list(zip(state, written, strict=True))
    new_state = [{path: new[path] for path in old} for old, new in pairs]
    # The backward pass replays with the old state, plus the values that layers remembered.
    replay = [new | old for old, new in pairs]
    return (streams, new_state), (params, replay, seeds, streams, context)


def _backward(halves: Sequence[_Half], saved: Any, cotangents: Any) -> tuple[Any, ...]:
    params, state, seeds, streams, context = saved

    def repeat(carry: Any, item: Any) -> tuple[Any, list[Arrays]]:
        (streams, grads, d_context), (params, state, seed) = carry, item
        d_params = []
        for half, p, s in reversed(list(zip(halves, params, state, strict=True))):
            streams, grads, d_p, d_more = half.undo(p, s, seed, streams, grads, context)
            d_context = _add(d_context, d_more)
            d_params.append(d_p)
        return (streams, grads, d_context), d_params[::-1]

    start = streams, cotangents[0], jax.tree.map(jnp.zeros_like, _floats(context))
    (_, grads, d_context), d_params = jax.lax.scan(
        repeat, start, (params, state, seeds), reverse=True
    )
    return d_params, None, None, grads, d_context


_reversibly.defvjp(_record, _backward)


def _floats(tree: Any) -> Any:
    """The leaves that can have a gradient, with None for the others."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)
