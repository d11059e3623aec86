"""Where decoding's arrays lie. The weights stay where they are, and the rows join their mesh."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ginrail.base.axes import TENSOR
from ginrail.core import Variables
from ginrail.core.shards import Stacked


def by_rows(tree: Any, like: Any) -> Any:
    """Under jit, cuts each array's first axis over as much of the mesh of `like` as divides it."""
    if (mesh := _mesh_of(like)) is None:
        return tree
    # Along the tensor axis, devices share their rows.
    axes = [axis for axis in mesh.auto_axes if axis != TENSOR]
    parts = np.cumprod([mesh.shape[axis] for axis in axes], dtype=int)

    def cut(x: jax.Array) -> jax.Array:
        if not x.ndim or not (over := tuple(itertools.compress(axes, len(x) % parts == 0))):
            return x
        spec = P(over, *[P.UNCONSTRAINED] * (x.ndim - 1))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return jax.tree.map(cut, tree)


def in_turn(variables: Variables) -> Variables:
    """Under jit on a mesh, each weight as a stack of one. A layer reads from a stack only when its
    turn comes, where XLA would otherwise gather all shards before the first layer runs."""
    if _mesh_of(variables) is None:
        return variables
    params = {
        path: x if isinstance(x, Stacked) else Stacked(x[None], (path,))
        for path, x in variables.params.items()
    }
    return replace(variables, params=params)


def on_host(x: Any) -> np.ndarray:
    """All of it. If it lies on several hosts, each must ask."""
    if jax.process_count() > 1 and isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def with_layers_as_views(variables: Variables) -> Variables:
    """On a CPU, XLA would copy each layer out of its stack for every token. A view of the stack's
    memory costs nothing, but the stack can't be donated while one is held."""
    params = dict(variables.params)
    for x in variables.params.values():
        if isinstance(x, Stacked) and [d.platform for d in x.layers.devices()] == ["cpu"]:
            layers = jax.device_put(list(np.asarray(x.layers)), x.layers.sharding, may_alias=True)
            params |= zip(x.paths, layers, strict=True)
    return replace(variables, params=params)


def _mesh_of(tree: Any) -> Any:
    """None on one device."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.size > 1), None)
