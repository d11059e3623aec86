"""How a step is spread over the devices: weights replicated with `pmap`, or sharded."""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ginrail.core import Variables
from ginrail.core.frame import Arrays
from ginrail.core.shards import Shard
from ginrail.data.batches import Batch

AXIS = "batch"

# (variables, what all devices share, this device's examples) -> (gradients, anything else)
PerDevice = Callable[[Variables, Any, Batch], tuple[Arrays, Any]]


class Layout(abc.ABC):
    """In both layouts, each device works on its own rows of the batch."""

    def __init__(self, devices: Sequence[Any]) -> None:
        # In the order of the hosts, so that a host's rows of the batch are adjacent.
        self.devices = sorted(devices, key=lambda device: device.process_index)
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        self.everywhere = NamedSharding(self.mesh, P())
        self.by_rows = NamedSharding(self.mesh, P(AXIS))

    @abc.abstractmethod
    def sharding(self, shape: Sequence[int]) -> NamedSharding:
        """Where a weight, or the optimizer's state for it, lies."""

    @abc.abstractmethod
    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        """For `step(state, shared, batch)`. If it donates, it returns (state, anything else)."""

    @abc.abstractmethod
    def feed(self, batch: Batch) -> Batch:
        """This host's rows, as the compiled step takes them."""

    @abc.abstractmethod
    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        """What `feed` makes of an array of the global batch, if one host has all devices."""

    @abc.abstractmethod
    def per_device(self, function: PerDevice, differentiated: Collection[str]) -> PerDevice:
        """Inside a step, runs `function` on every device and sums these parameters' gradients."""

    def spread(self, batch: Any) -> Any:
        """This host's rows, as their part of global arrays."""
        return jax.make_array_from_process_local_data(self.by_rows, batch)

    def rejoin(self, outputs: Any) -> Any:
        """The outputs of a compiled step, as global arrays."""
        return outputs


class Replicated(Layout):
    def sharding(self, shape: Sequence[int]) -> NamedSharding:
        return self.everywhere

    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        return jax.pmap(
            step,
            AXIS,
            in_axes=(None, None, 0),
            out_axes=None,
            devices=self.devices,
            donate_argnums=(0,) if donate else (),
        )

    def feed(self, batch: Batch) -> Batch:
        count = len(self.mesh.local_devices)
        return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)

    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        shape = self.mesh.size, x.shape[0] // self.mesh.size, *x.shape[1:]
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=self.by_rows)

    def per_device(self, function: PerDevice, differentiated: Collection[str]) -> PerDevice:
        def summed(*arguments: Any) -> tuple[Arrays, Any]:
            gradients, rest = function(*arguments)
            return jax.lax.psum(gradients, AXIS), rest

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


class Sharded(Layout):
    """Each array is cut along its longest axis that divides, and gathered only while in use."""

    def sharding(self, shape: Sequence[int]) -> NamedSharding:
        axis = self._axis(shape)
        return (
            self.everywhere if axis is None else NamedSharding(self.mesh, P(*[None] * axis, AXIS))
        )

    def compile(self, step: Callable[..., Any], donate: bool) -> Any:
        def keeping_layout(state: Any, shared: Any, batch: Batch) -> Any:
            new_state, rest = step(state, shared, batch)
            return jax.lax.with_sharding_constraint(new_state, new_state.shardings(self)), rest

        return jax.jit(keeping_layout, donate_argnums=0) if donate else jax.jit(step)

    def feed(self, batch: Batch) -> Batch:
        return self.spread(batch)

    def feed_shape(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.by_rows)

    def per_device(self, function: PerDevice, differentiated: Collection[str]) -> PerDevice:
        def mapped(variables: Variables, shared: Any, batch: Batch) -> tuple[Arrays, Any]:
            specs = {path: self.sharding(x.shape).spec for path, x in variables.params.items()}
            axes = {path: self._axis(x.shape) for path, x in variables.params.items()}

            def on_parts(parts: Arrays, others: Variables, *arguments: Any) -> tuple[Arrays, Any]:
                params = {
                    path: part if (axis := axes[path]) is None else Shard(part, axis, AXIS)
                    for path, part in parts.items()
                }
                gradients, rest = function(replace(others, params=params), *arguments)
                return {path: _summed_part(g) for path, g in gradients.items()}, rest

            return jax.shard_map(
                on_parts,
                mesh=self.mesh,
                in_specs=(specs, P(), P(), P(AXIS)),
                out_specs=({path: specs[path] for path in differentiated}, P()),
                check_vma=False,  # as under pmap
            )(variables.params, replace(variables, params={}), shared, batch)

        return mapped

    def _axis(self, shape: Sequence[int]) -> int | None:
        fitting = [axis for axis, size in enumerate(shape) if size and size % self.mesh.size == 0]
        return max(fitting, key=lambda axis: shape[axis], default=None)


def _summed_part(gradient: Any) -> jax.Array:
    # The gradient of a shard's gather has summed it already.
    return gradient.part if isinstance(gradient, Shard) else jax.lax.psum(gradient, AXIS)
