"""What a step would take on a mesh, read from a trace of its passes, with no compiling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from ginrail.base.axes import REPLICA, SEQUENCE, SHARD
from ginrail.data.loading.batches import Batch
from ginrail.runs.lazy import bytes_per_device
from ginrail.runs.state import placed_shapes
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.flops import count_flops, without_dead_code
from ginrail.training.step.options import StepOptions
from ginrail.training.step.passes import Passes, without

_COLLECTIVES = {"all_gather", "all_to_all", "psum", "reduce_scatter"}
# A device has about so many in a trace, so that their arrays dwarf the weights.
_TRACED_TOKENS = 2**24
# The largest weight is held gathered, with its gradient and a sum of those in float32.
_COPIES_OF_LARGEST = 4


class Estimate(NamedTuple):
    """For each device."""

    microbatches: int
    peak_bytes_per_device: int
    collective_bytes: int
    flops_per_device: int


class _Rates(NamedTuple):
    # For each of a device's tokens.
    flops: float
    held: float
    exchanged: float
    # The gathers of weights and the scatters of their gradients, in one microbatch.
    gathered: int
    largest_gathered: int


class Estimator:
    """Meshes that differ only in how many tokens a device has share a trace."""

    def __init__(self, steps: CompiledSteps, batch: Batch, cache_bytes: int) -> None:
        """`cache_bytes` is what the devices together hold between steps, to sample replies."""
        self._steps, self._batch = steps, batch
        self._cache_bytes = cache_bytes / len(steps.layout.devices)
        self._rates: dict[Any, _Rates] = {}

    def of(self, options: StepOptions, microbatches: Sequence[int], memory: int) -> Estimate | None:
        """With the fewest of these `microbatches` that fit, or else the most. None, if even the
        weights don't fit."""
        feeder = Feeder(options, self._steps.layout.devices)
        shape, state = feeder.mesh_shape, placed_shapes(self._steps.stacked_shapes, feeder.layout)
        resident = bytes_per_device(state)
        gradients = bytes_per_device(without(state.variables.params, self._steps.traced.frozen))
        if resident + gradients > memory:
            return None
        sizes = shape.model_axes | {SEQUENCE: shape.sequence > 1}
        is_gathered = shape.shards * shape.sequence > 1
        if (key := (id(options.model), is_gathered, *sorted(sizes.items()))) not in self._rates:
            self._rates[key] = self._traced(options, feeder, state.variables)
        rates, tokens = self._rates[key], self._tokens(feeder, options.batch_size)

        def with_count(count: int) -> Estimate:
            fixed = resident + gradients * min(count, 2)
            fixed += _COPIES_OF_LARGEST * rates.largest_gathered
            traffic = rates.exchanged * tokens + rates.gathered * count
            traffic += gradients * (shape.replicas > 1)
            peak = max(fixed + rates.held * tokens / count, resident + self._cache_bytes)
            return Estimate(count, *map(round, (peak, traffic, rates.flops * tokens)))

        every = list(map(with_count, microbatches))
        return next((x for x in every if x.peak_bytes_per_device <= memory), every[-1])

    def _tokens(self, feeder: Feeder, rows: int) -> float:
        """Of a device. An image counts as many as it has values."""
        each = max(math.prod(x.shape[1:]) for x in jax.tree.leaves(self._batch))
        return rows * each / feeder.layout.row_blocks / feeder.mesh_shape.sequence

    def _traced(self, options: StepOptions, feeder: Feeder, variables: Any) -> _Rates:
        steps, layout = self._steps, feeder.layout
        rows = layout.row_blocks * math.ceil(
            _TRACED_TOKENS / self._tokens(feeder, layout.row_blocks)
        )
        batch = Feeder(replace(options, batch_size=rows), layout.devices).fed_shapes(self._batch)
        passes = Passes(options, layout, steps.kernels, lambda _: None)
        trace = jax.make_jaxpr(lambda *given: passes.gradients(steps.traced, *given))
        jaxpr = without_dead_code(trace(variables, steps.first, batch).jaxpr)
        (body,) = (x.params["jaxpr"] for x in jaxpr.eqns if x.primitive.name == "shard_map")
        found = _collectives(body)
        weights = [(size, times) for axes, size, times in found if _is_of_weights(axes)]
        exchanged = sum(size * times for axes, size, times in found if not _is_of_weights(axes))
        tokens = self._tokens(feeder, rows)
        return _Rates(
            flops=count_flops(body) / tokens,
            held=_peak(body) / tokens,
            exchanged=exchanged / tokens,
            gathered=sum(map(math.prod, weights)),
            largest_gathered=max(weights, default=(0,))[0],
        )


def _is_of_weights(axes: Any) -> bool:
    return isinstance(axes, tuple) and SHARD in axes and REPLICA not in axes


def _collectives(jaxpr: Any, times: int = 1) -> list[tuple[Any, int, int]]:
    """Each one's axes, the bytes of its whole array, and how often it runs."""
    found = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in _COLLECTIVES:
            size = max(_bytes(equation.invars), _bytes(equation.outvars))
            found.append((equation.params.get("axis_name"), size, times))
        for inner in jaxprs_in_params(equation.params):
            found += _collectives(inner, times * equation.params.get("length", 1))
    return found


def _peak(jaxpr: Any) -> int:
    """The most that its own arrays take at once, if each is freed after its last use."""
    live = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    given, peak = {*jaxpr.invars, *jaxpr.constvars}, 0
    for equation in reversed(jaxpr.eqns):
        live |= {x for x in equation.invars if not isinstance(x, Literal)}
        live -= set(equation.outvars)
        inner = max(map(_peak, jaxprs_in_params(equation.params)), default=0)
        # A loop fills its results while its body runs.
        combine = sum if equation.primitive.name == "scan" else max
        peak = max(peak, _bytes(live - given) + combine([inner, _bytes(equation.outvars)]))
    return peak


def _bytes(variables: Any) -> int:
    return sum(x.aval.size * x.aval.dtype.itemsize for x in variables)
