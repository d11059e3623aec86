"""How the rows and positions of a batch reach a run's devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import HostShard
from ginrail.parallel.layouts import OnMesh, Replicated
from ginrail.parallel.mesh import MeshShape, sizes_in
from ginrail.training.step.options import StepOptions


class Feeder:
    def __init__(self, options: StepOptions, devices: Sequence[Any]) -> None:
        self._batch_size, self._microbatches = options.batch_size, options.microbatches
        self.mesh_shape = MeshShape.of(len(devices), options.sharded, sizes_in(options))
        # pmap takes no options for the compiler.
        is_plain = not (options.sharded or options.deterministic or self.mesh_shape.model_axes)
        self.layout = (
            Replicated(devices)
            if is_plain
            else OnMesh(devices, self.mesh_shape, options.sharded, options.deterministic)
        )

    def host_shard(self, batch_size: int | None = None) -> HostShard:
        """This host's rows of a batch, whose size is rounded up if it doesn't divide."""
        blocks, own = self.layout.row_blocks, self.layout.own_blocks
        unit = blocks * self._microbatches
        size = -(-(batch_size or self._batch_size) // unit) * unit
        shard = HostShard(size, own[0] // len(own), blocks // len(own))
        rows = np.arange(size).reshape(blocks, -1)[own].ravel()
        if np.array_equal(shard.rows, rows):
            return shard
        return shard._replace(chosen=tuple(rows.tolist()))

    def global_rows(self, batch: Batch) -> int:
        return len(batch.target) // len(self.layout.own_blocks) * self.layout.row_blocks

    def in_even_parts(self, batch: Batch) -> Batch:
        """Batches of sentences have lengths of their own. Padding on the right has no weight."""
        parts = self.mesh_shape.sequence
        if parts == 1 or not (extra := -batch.target.shape[1] % parts):
            return batch
        if batch.mask.ndim == 1:
            batch = batch._replace(mask=batch.mask[:, None].repeat(batch.target.shape[1], 1))

        def padded(x: np.ndarray) -> np.ndarray:
            return np.pad(x, [(0, extra * (axis == 1)) for axis in range(x.ndim)])

        return jax.tree.map(padded, batch)

    def global_shapes(self, batch: Batch) -> Batch:
        def of_all_rows(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((self._batch_size, *x.shape[1:]), dtype)

        return jax.tree.map(of_all_rows, batch)

    def fed(self, batch: Batch) -> Batch:
        return self.layout.feed(self.in_even_parts(batch))

    def fed_shapes(self, batch: Batch) -> Batch:
        return jax.tree.map(self.layout.feed_shape, self.global_shapes(self.in_even_parts(batch)))
