"""How a step is spread over devices: replicated with `pmap`, or on a mesh with `shard_map`."""

import abc
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import DictKey

from ginrail.base.axes import EXPERT, FSDP, ROWS, SEQUENCE, TENSOR
from ginrail.base.params import Axes, info_of
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.core.shards import Shard, Stacked
from ginrail.core.slices import Slice
from ginrail.parallel.compiler_options import overlap_options
from ginrail.parallel.mesh import RULES, MeshShape

# A tree of arrays whose first axis is over examples.
Examples = Any
# (variables, what all devices share, this device's examples) -> (gradients, anything else)
PerDevice = Callable[[Variables, Any, Examples], tuple[ByPath, Any]]

_BATCH = "batch"


class _Cut(NamedTuple):
    """How one axis of a weight is divided over the mesh. A weight's axes count from the end."""

    axis: int
    # Axes of the mesh.
    over: tuple[str, ...]
    # The axis that a rule names, if one does. It differs where it doesn't divide, as 50,257 tokens
    # don't.
    wanted: int | None


class Layout(abc.ABC):
    def __init__(self, mesh: Mesh, row_axes: tuple[str, ...]) -> None:
        self.mesh, self.devices = mesh, list(mesh.devices.flat)
        self.axes, self.row_axes = tuple(mesh.axis_names), row_axes
        self.sequence_axis = SEQUENCE if mesh.shape.get(SEQUENCE, 1) > 1 else None
        # How many devices share each layer's work, and so have the same examples.
        self.tensor_parts = mesh.shape.get(TENSOR, 1)
        # Into how many blocks of rows a batch is cut.
        self.row_blocks = math.prod(mesh.shape[axis] for axis in row_axes)
        self.everywhere = NamedSharding(mesh, P())

    @functools.cached_property
    def compiler_options(self) -> dict[str, Any] | None:
        return None

    def shardings(self, tree: Any, constants: Mapping[str, Any], stacked: bool = False) -> Any:
        """Where weights lie, and the optimizer's state for them."""

        def of_leaf(keys: Any, x: Any) -> NamedSharding:
            named = (info_of(constants, key.key).axes for key in keys if isinstance(key, DictKey))
            return self.sharding(x, next(filter(None, named), ()), stacked)

        return jax.tree.map_with_path(of_leaf, tree)

    def sharding(self, x: Any, names: Axes, stacked: bool) -> NamedSharding:
        """Of a weight whose axes have these names. An axis of layers isn't cut."""
        return self.everywhere

    @abc.abstractmethod
    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        """For `step(state, shared, batch)`. If it donates, it returns (state, anything else)."""

    @abc.abstractmethod
    def feed(self, batch: Examples) -> Examples:
        """This host's rows, as the compiled step takes them."""

    @abc.abstractmethod
    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        """What `feed` makes of an array of the global batch, if one host has all devices."""

    @abc.abstractmethod
    def per_device(self, function: PerDevice, differentiated: Collection[str] = ()) -> PerDevice:
        """Inside a step, runs `function` on every device and sums these parameters' gradients."""

    def summed(self, tree: Any, but: Collection[str] = ()) -> Any:
        """Within `per_device`: the sum over all examples, `but` for axes that it has already."""
        axes = tuple(x for x in self.axes if x not in but and self.mesh.shape[x] > 1)
        total, parts = jax.lax.psum(tree, axes), self.tensor_parts
        return total if parts == 1 else jax.tree.map(lambda x: x / parts, total)

    @functools.cached_property
    def own_blocks(self) -> list[int]:
        """The blocks of rows that this host works on. Hosts that share a sequence share some."""
        by_block = self.mesh.devices.reshape(self.row_blocks, -1)
        host = jax.process_index()
        return [
            i for i, devices in enumerate(by_block) if any(d.process_index == host for d in devices)
        ]

    def spread(self, batch: Examples) -> Examples:
        """This host's rows, as their part of global arrays."""

        def global_array(x: np.ndarray) -> jax.Array:
            size = len(x) // len(self.own_blocks)

            def part(index: Any) -> np.ndarray:
                start = size * self.own_blocks.index((index[0].start or 0) // size)
                return x[(slice(start, start + size), *index[1:])]

            shape = size * self.row_blocks, *x.shape[1:]
            return jax.make_array_from_callback(
                shape, NamedSharding(self.mesh, self._batch_spec(x)), part
            )

        return jax.tree.map(global_array, batch)

    def rejoin(self, outputs: Any) -> Any:
        """The outputs of a compiled step, as global arrays."""
        return outputs

    def _batch_spec(self, x: Any) -> P:
        return (
            P(self.row_axes, self.sequence_axis)
            if self.sequence_axis and x.ndim > 1
            else P(self.row_axes)
        )


class Replicated(Layout):
    def __init__(self, devices: Sequence[Any]) -> None:
        # In the order of the hosts, so that a host's rows of the batch are adjacent.
        ordered = sorted(devices, key=lambda device: device.process_index)
        super().__init__(Mesh(np.array(ordered), (_BATCH,)), row_axes=(_BATCH,))

    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        return jax.pmap(
            step,
            _BATCH,
            in_axes=(None, None, 0),
            out_axes=None,
            devices=self.devices,
            donate_argnums=(0,) if donate else (),
        )

    def feed(self, batch: Examples) -> Examples:
        count = len(self.mesh.local_devices)
        return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)

    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        shape = self.mesh.size, x.shape[0] // self.mesh.size, *x.shape[1:]
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(self.mesh, P(_BATCH)))

    def per_device(self, function: PerDevice, differentiated: Collection[str] = ()) -> PerDevice:
        def summed(*arguments: Any) -> tuple[ByPath, Any]:
            gradients, rest = function(*arguments)
            return self.summed(gradients), rest

        return summed

    def rejoin(self, outputs: Any) -> Any:
        # On several hosts pmap returns arrays that know only this host's devices. Orbax can't
        # save those, and pmap itself would copy them rather than take them as a donation.
        if jax.process_count() == 1:
            return outputs
        return jax.tree.map(
            lambda x: jax.make_array_from_single_device_arrays(
                x.shape, self.everywhere, [shard.data for shard in x.addressable_shards]
            ),
            outputs,
        )


class OnMesh(Layout):
    """Weights are cut by the `RULES`. FSDP then takes the experts, or the longest free axis."""

    def __init__(
        self, devices: Sequence[Any], shape: MeshShape, sharded: bool, deterministic: bool = False
    ) -> None:
        super().__init__(shape.arranged(devices), ROWS)
        self._is_sharded, self._is_deterministic = sharded, deterministic

    @functools.cached_property
    def compiler_options(self) -> dict[str, Any] | None:
        exact = {"xla_gpu_deterministic_ops": True} if self._is_deterministic else {}
        return overlap_options(self.mesh) | exact or None

    def sharding(self, x: Any, names: Axes, stacked: bool) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(x.ndim, self._cuts(x.shape[stacked:], names)))

    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        def keeping_layout(state: Any, shared: Any, batch: Examples) -> Any:
            new_state, rest = step(state, shared, batch)
            return jax.lax.with_sharding_constraint(new_state, new_state.shardings(self)), rest

        jit = functools.partial(jax.jit, compiler_options=self.compiler_options)
        return jit(keeping_layout, donate_argnums=0) if donate else jit(step)

    def feed(self, batch: Examples) -> Examples:
        return self.spread(batch)

    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(self.mesh, self._batch_spec(x))
        )

    def per_device(self, function: PerDevice, differentiated: Collection[str] = ()) -> PerDevice:
        def mapped(variables: Variables, shared: Any, batch: Examples) -> tuple[ByPath, Any]:
            specs, cuts, marks = {}, {}, {}
            for path, x in variables.params.items():
                shape = x.layers.shape[1:] if isinstance(x, Stacked) else x.shape
                names = info_of(variables.constants, path).axes
                cuts[path] = self._cuts(shape, names)
                specs[path] = _spec(len(shape) + isinstance(x, Stacked), cuts[path])
                marks[path] = functools.partial(_marked, shape=shape, cuts=cuts[path])

            def summed(path: str, gradient: Any) -> Any:
                # The gradient of a gather has summed it over the axes that cut it.
                but = {axis for cut in cuts[path] for axis in cut.over}
                part = self.summed(jax.tree.leaves(gradient)[0], but)
                return replace(gradient, layers=part) if isinstance(gradient, Stacked) else part

            def on_parts(parts: ByPath, others: Variables, *arguments: Any) -> tuple[ByPath, Any]:
                params = {path: jax.tree.map(marks[path], x) for path, x in parts.items()}
                gradients, rest = function(replace(others, params=params), *arguments)
                return {path: summed(path, gradients[path]) for path in sorted(gradients)}, rest

            return jax.shard_map(
                on_parts,
                mesh=self.mesh,
                in_specs=(specs, P(), P(), jax.tree.map(self._batch_spec, batch)),
                out_specs=({path: specs[path] for path in differentiated}, P()),
                check_vma=False,  # as under pmap
            )(variables.params, replace(variables, params={}), shared, batch)

        return mapped

    def _cuts(self, shape: Sequence[int], names: Axes) -> list[_Cut]:
        """From the outermost. Each takes the first axis on its list that it divides."""
        axes, left = range(-len(shape), 0), list(shape)
        # An optimizer's statistics may have fewer axes than their weight.
        named = dict(zip(axes, names, strict=True)) if len(names) == len(shape) else {}
        cuts: list[_Cut] = []

        def cut(over: tuple[str, ...], wanted: int | None, choices: Sequence[int]) -> None:
            parts = math.prod(self.mesh.shape[name] for name in over)
            if found := [x for x in choices if 1 < parts <= left[x] and left[x] % parts == 0]:
                cuts.append(_Cut(found[0], over, wanted))
                left[found[0]] //= parts

        def best(first: int | None) -> list[int]:
            return sorted(axes, key=lambda x: (x != first, left[x] < shape[x], -shape[x]))

        def free(over: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name for name in over if not any(name in x.over for x in cuts))

        for axis, name in named.items():
            cut(free(RULES.get(name, ())), axis, [axis] if name == EXPERT else best(axis))
        if self._is_sharded:
            # A device that has whole experts updates them with no exchange.
            cut(free(FSDP), None, best(axes[0] if EXPERT in named.values() else None))
        return cuts


def _spec(ndim: int, cuts: Sequence[_Cut]) -> P:
    axes = range(-ndim, max((cut.axis for cut in cuts), default=-ndim - 1) + 1)
    return P(*(sum((cut.over for cut in cuts if cut.axis == axis), ()) or None for axis in axes))


def _marked(part: Any, shape: Sequence[int], cuts: Sequence[_Cut]) -> Any:
    """A device's part, with what `param` needs to know of it."""
    for axis, over, wanted in reversed(cuts):
        if wanted is None:
            part = Shard(part, axis, over)
        else:
            part = Slice(part, wanted, over[0], shape[wanted], None if axis == wanted else axis)
    return part
