"""The mesh of devices, and what its sizes must divide."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ginrail.base.axes import AXES, EXPERT, MODEL_AXES, REPLICA, ROWS, SEQUENCE, TENSOR, Divided
from ginrail.base.errors import UsageError

# From the name of a weight's axis to the axes of the mesh that cut it, where they divide it.
RULES: Mapping[str | None, tuple[str, ...]] = {
    EXPERT: (EXPERT,),
    "heads": (TENSOR,),
    "hidden": (TENSOR,),
    "vocab": (TENSOR,),
}

# The Trainer's options that shape the mesh. The shards' axis takes the devices that are left.
OPTIONS = {name: axis.option for name, axis in MODEL_AXES.items()} | {REPLICA: "replicas"}
# Their values, by axis.
Sizes = Mapping[str, int]


def sizes_in(options: Any) -> Sizes:
    return {axis: getattr(options, option) for axis, option in OPTIONS.items()}


class MeshShape(NamedTuple):
    """In the order of `AXES`."""

    replicas: int
    shards: int
    expert: int = 1
    sequence: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, devices: int, sharded: bool, asked: Sizes) -> "MeshShape":
        """As much of what is asked as divides, so that a run can be evaluated on any devices."""
        sizes = {}
        for axis in OPTIONS:
            takes_all = axis == REPLICA and not sharded
            sizes[axis] = devices if takes_all else math.gcd(asked.get(axis, 1), devices)
            devices //= sizes[axis]
        return cls(*(sizes.get(axis, devices) for axis in AXES))

    @property
    def model_axes(self) -> dict[str, int]:
        """Those that are in use."""
        sizes = zip(AXES, self, strict=True)
        return {axis: size for axis, size in sizes if axis in MODEL_AXES and size > 1}

    def arranged(self, devices: Sequence[Any]) -> Mesh:
        """The slow links between slices or GPU nodes go to the earliest axes that they can."""
        devices = sorted(devices, key=lambda x: (_slice_of(x), x.process_index, x.id))
        if devices[0].platform != "tpu":  # Within a node, any order is as good.
            return Mesh(np.array(devices).reshape(self), AXES)
        slices = len(set(map(_slice_of, devices)))
        if slices == 1:
            return Mesh(
                mesh_utils.create_device_mesh(self, devices, allow_split_physical_axes=True), AXES
            )
        across: list[int] = []
        for size in self:
            across.append(math.gcd(size, slices // math.prod(across)))
        within = [size // count for size, count in zip(self, across, strict=True)]
        return Mesh(
            mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            ),
            AXES,
        )


class Workload(NamedTuple):
    """The sizes that a mesh must divide."""

    devices: int
    batch_size: int
    microbatches: int
    length: int
    divided: Collection[Divided]

    def meshes(self) -> list[Sizes]:
        """All that divide it."""
        sizes = [size for size in range(1, self.devices + 1) if self.devices % size == 0]
        every = itertools.product(sizes, repeat=len(OPTIONS))
        meshes = (dict(zip(OPTIONS, x, strict=True)) for x in every if math.prod(x) in sizes)
        return [mesh for mesh in meshes if not any(self._problems(mesh))]

    def row_blocks(self, mesh: Sizes) -> int:
        return self.devices // math.prod(size for axis, size in mesh.items() if axis not in ROWS)

    def require_divided(self, asked: Sizes) -> None:
        if (problem := next(self._problems(asked), None)) is None:
            return
        if max(asked.values()) == 1 or not (fitting := self.meshes()):
            # The mesh that divides all else, with the next batch size that it divides too.
            fitting = self._replace(batch_size=self.devices * self.microbatches).meshes()

        def distance(mesh: Sizes) -> tuple[float, float]:
            ratios = {axis: max(n, asked[axis]) / min(n, asked[axis]) for axis, n in mesh.items()}
            return math.prod(ratios[axis] for axis in MODEL_AXES), ratios[REPLICA]

        nearest = min(fitting, key=distance)
        unit = self.row_blocks(nearest) * self.microbatches
        changes = {option: (asked[axis], nearest[axis]) for axis, option in OPTIONS.items()}
        changes["batch_size"] = self.batch_size, -(-self.batch_size // unit) * unit
        flags = " ".join(
            f"--gin.Trainer.{k}={new}" for k, (old, new) in changes.items() if old != new
        )
        raise UsageError(f"{problem} The nearest that fits is {flags}.")

    def _problems(self, mesh: Sizes) -> Iterator[str]:
        for size, what, axes in [
            Divided(self.devices, "device(s)", tuple(MODEL_AXES)),
            *sorted(self.divided),
            Divided(self.length, "positions", (SEQUENCE,)),
        ]:
            if size % (parts := math.prod(mesh[axis] for axis in axes)):
                names = " x ".join(f"Trainer.{OPTIONS[axis]}" for axis in axes if mesh[axis] > 1)
                yield f"{names} is {parts}, which doesn't divide {size} {what}."
                return

        def groups_of(count: int) -> str:
            size = self.devices // count
            return f"{count} device(s)" if size == 1 else f"{count} group(s) of {size} devices"

        if (groups := self.devices // math.prod(mesh[axis] for axis in MODEL_AXES)) % mesh[REPLICA]:
            yield f"Trainer.replicas is {mesh[REPLICA]}, which doesn't divide {groups_of(groups)}."
        if self.batch_size % (unit := self.row_blocks(mesh) * self.microbatches):
            among = groups_of(self.row_blocks(mesh))
            among += f" x {self.microbatches} microbatches" if self.microbatches > 1 else ""
            yield (
                f"Trainer.batch_size is {self.batch_size}, which doesn't divide among {among}, "
                f"as a multiple of {unit} would."
            )


def _slice_of(device: Any) -> int:
    return getattr(device, "slice_index", None) or 0
