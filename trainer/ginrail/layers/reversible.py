"""The reversible stack, whose backward pass rebuilds each block's input from its output."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.ranges import MayChange
from ginrail.core import Layer, is_initializing, splittable
from ginrail.core.frame import ByPath, Seed, current_frame
from ginrail.core.naming import Child
from ginrail.core.prefill import has_caches
from ginrail.core.shards import all_gathered
from ginrail.core.terms import terms_in
from ginrail.core.transforms.chunks import over_chunks
from ginrail.core.transforms.pure import Pure
from ginrail.core.transforms.recomputation import Recompute, checkpointed
from ginrail.core.transforms.stacking import (
    MAX_UNROLLED,
    Scan,
    Stack,
    note_stack,
    picked,
    scans_of,
    unrolled,
)
from ginrail.layers.combinators import REMEMBERED, Chunked

Streams = tuple[jax.Array, jax.Array]
_HALVES = "attention", "feed_forward"


@dataclass(frozen=True)
class ReversibleBlock:
    """y1 = x1 + attention(x2, *context), then y2 = x2 + feed_forward(y1).

    Args:
        attention, feed_forward: layers from [batch, length, features] to the same.
    """

    attention: Layer
    feed_forward: Layer


@splittable
@dataclass(frozen=True)
class ReversibleStack:
    """Reversible blocks in a row: [batch, length, features] -> two float32 streams of that shape.

    Blocks that repeat are compiled once. A block can use only its own variables, and gets other
    arrays, such as a mask, from the further inputs.

    Args:
        blocks: a list of `ReversibleBlock`.
        recompute: with True or `'layers'`, memory doesn't grow with depth. `'none'` keeps all
            activations, which saves a quarter of the arithmetic, and `'except_products'` those of
            the matrix products. False keeps all but those of chunked layers.
    """

    blocks: Sequence[ReversibleBlock]
    recompute: MayChange[bool | Recompute] = True

    def __call__(self, x: jax.Array, *context: Any) -> Streams:
        streams = (x.astype(jnp.float32),) * 2
        frame, scans = current_frame(), scans_of(self.blocks)
        if is_initializing() or has_caches():
            for scan in scans:
                for equal, name in itertools.product(scan.equal, _HALVES):
                    note_stack([frame.scope.path_of(f"{index}/{name}") for index in equal])
            for index, block in enumerate(self.blocks):
                x1, x2 = streams
                y1 = x1 + unrolled(f"{index}/attention", block.attention, x2, *context)
                streams = y1, x2 + unrolled(f"{index}/feed_forward", block.feed_forward, y1)
            return streams

        periods = tuple(map(self._period, scans))
        halves = [half for period in periods for half in period]
        params = {path: x for half in halves for path, x in half.stacked(frame.params).items()}
        state = {path: x for half in halves for path, x in half.stacked(frame.state).items()}
        apart = {path: x for half in halves for path, x in half.apart(frame.params).items()}
        seeds = [scan.seeds() for scan in scans]
        run: Any = partial(_reversibly, periods)
        if self.recompute not in (True, "layers"):
            forward = partial(_forward, periods, may_unroll=self.recompute == "none")
            run = checkpointed(forward, self.recompute or "none")
        streams, state = run(params, state, seeds, streams, context, apart)
        for half in halves:
            half.commit(half.own(state))
        return streams

    def _period(self, scan: Scan) -> "_Period":
        halves = []
        for equal, name in itertools.product(scan.equal, _HALVES):
            layer = getattr(self.blocks[equal[0]], name)
            # Chunks are recomputed, which is all that makes them save memory.
            if isinstance(layer, Chunked) and self.recompute in ("none", "except_products"):
                layer = layer.layer
            halves.append(_Half(name, layer, equal))
        return tuple(halves)


class _Half(Stack):
    """One half of several equal blocks."""

    def __init__(self, name: str, layer: Layer, blocks: range) -> None:
        super().__init__([f"{index}/{name}" for index in blocks], layer)
        self.takes_context = name == "attention"
        self.chunk_size, self.on_chunk = None, self.layer
        if isinstance(layer, Chunked):
            self.chunk_size = layer.chunk_size
            self.on_chunk = Pure(Child(self.paths[0], layer.layer))

    def undo(
        self,
        params: ByPath,
        state: ByPath,
        d_terms: ByPath,
        seed: Seed,
        outputs: Streams,
        grads: Streams,
        context: Any,
    ) -> tuple[Streams, Streams, ByPath, Any]:
        """From the outputs and their gradients: the inputs, and the gradients of all it read."""
        params, scatter = jax.vjp(all_gathered, params)
        slots = (x for k, x in state.items() if k.startswith(f"{self.paths[0]}/{REMEMBERED}"))
        remembered: ByPath = next(slots, {}) if self.chunk_size else {}

        def step(carry: Any, seed: Seed, chunk: Any) -> tuple[Any, Any]:
            (d_total, state), ((x, y), (d_x, d_y), replayed) = carry, chunk

            def run(params: ByPath, floats: Any, x: jax.Array) -> tuple[Any, ByPath]:
                inputs = jax.tree.map(lambda c, f: c if f is None else f, context, floats)
                inputs = inputs if self.takes_context else ()
                update, written = self.on_chunk(params, state | replayed, seed, x, *inputs)
                update = jnp.broadcast_to(update, y.shape).astype(y.dtype)
                return (update, terms_in(written)), {path: written[path] for path in state}

            (update, _), pull_back, state = jax.vjp(run, params, _floats(context), x, has_aux=True)
            *d_read, d_more = pull_back((d_y, d_terms))
            return (_add(d_total, d_read), state), (y - update, d_x + d_more)

        # A chunked layer is rebuilt and differentiated in one visit to each chunk.
        zeros = jax.tree.map(jnp.zeros_like, [params, _floats(context)])
        chunks, size = (outputs, grads, remembered), self.chunk_size or outputs[0].size
        (d_read, _), (before, d_x) = over_chunks(step, (zeros, state), seed, chunks, size)
        d_params, d_context = d_read
        return (before, outputs[0]), (grads[1], d_x), scatter(d_params)[0], d_context


# The halves that one iteration of a scan runs.
_Period = tuple[_Half, ...]


def _forward(
    periods: Sequence[_Period],
    params: ByPath,
    state: ByPath,
    seeds: list[Seed],
    streams: Streams,
    context: Any,
    apart: ByPath,
    recording: bool = False,
    may_unroll: bool = False,
) -> tuple[Streams, ByPath]:
    def repeat(halves: _Period, streams: Streams, item: Any) -> tuple[Streams, ByPath]:
        variables, seed, index = item
        written: ByPath = {}
        for half, (params, state) in zip(halves, variables, strict=True):
            inputs = streams[1], *(context if half.takes_context else ())
            params = all_gathered(picked(params, half.own(apart), index))
            update, state = half.layer(params, state, seed, *inputs, recording=recording)
            streams = streams[1], streams[0] + update
            written |= state
        return streams, written

    written: ByPath = {}
    for halves, seed in zip(periods, seeds, strict=True):
        count = len(halves[0].paths)
        items = [(half.own(params), half.own(state)) for half in halves], seed, jnp.arange(count)
        unroll = may_unroll and count <= MAX_UNROLLED
        streams, new = jax.lax.scan(partial(repeat, halves), streams, items, unroll=unroll)
        written |= new
    return streams, written


# One for all the scans, so that only the last streams are kept. Everything traced is an argument:
# a closed-over tracer would leak under grad(jit).
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reversibly(periods: Sequence[_Period], *arguments: Any) -> tuple[Streams, ByPath]:
    return _forward(periods, *arguments)


def _record(periods: Sequence[_Period], *arguments: Any) -> tuple[Any, Any]:
    params, state, seeds, _, context, _ = arguments
    streams, written = _forward(periods, *arguments, recording=True)  # type: ignore[misc]
    new_state = {path: written[path] for path in state}
    # The backward pass replays with the old state, plus the values that layers remembered.
    return (streams, new_state), (params, written | state, seeds, streams, context)


def _backward(periods: Sequence[_Period], saved: Any, cotangents: Any) -> tuple[Any, ...]:
    params, state, seeds, streams, context = saved
    grads, d_state = cotangents
    # The slots of `add_loss` are only added to, and other state has no gradient.
    d_terms = terms_in(d_state)

    def repeat(halves: _Period, carry: Any, item: Any) -> tuple[Any, ByPath]:
        (streams, grads, d_context), (variables, seed) = carry, item
        d_params: ByPath = {}
        for half, (params, state, d_terms) in zip(halves[::-1], variables[::-1], strict=True):
            streams, grads, d_own, d_more = half.undo(
                params, state, d_terms, seed, streams, grads, context
            )
            d_context = _add(d_context, d_more)
            d_params |= d_own
        return (streams, grads, d_context), d_params

    carry = streams, grads, jax.tree.map(jnp.zeros_like, _floats(context))
    d_params: ByPath = {}
    for halves, seed in zip(periods[::-1], seeds[::-1], strict=True):
        items = [(half.own(params), half.own(state), half.own(d_terms)) for half in halves], seed
        carry, d_own = jax.lax.scan(partial(repeat, halves), carry, items, reverse=True)
        d_params |= d_own
    _, grads, d_context = carry
    return d_params, dict.fromkeys(d_state) | d_terms, None, grads, d_context, None


_reversibly.defvjp(_record, _backward)


def _floats(tree: Any) -> Any:
    """The leaves that can have a gradient, with None for the others."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)
