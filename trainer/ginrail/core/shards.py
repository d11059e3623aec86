"""A parameter of which each device holds a part, and which is made whole only while in use."""

import functools
from dataclasses import dataclass
from typing import Any

import jax

from ginrail.core.frame import Arrays


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["part"], meta_fields=["axis", "axis_name"]
)
@dataclass(frozen=True)
class Shard:
    part: jax.Array
    axis: int
    axis_name: str


def whole(value: Any) -> jax.Array:
    """The gradient of the gather sums over devices and leaves each with its own part."""
    if isinstance(value, Shard):
        return jax.lax.all_gather(value.part, value.axis_name, axis=value.axis, tiled=True)
    return value


def all_whole(params: Arrays) -> Arrays:
    return {path: whole(value) for path, value in params.items()}
