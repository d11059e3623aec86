"""A parameter of which each device holds a part, and which is made whole only while in use."""

import functools
from collections.abc import Callable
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


def regathering(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backward pass gather each weight again. Kept, they'd add up to the whole model."""

    def is_kept(primitive: Any, *_: Any, **__: Any) -> bool:
        return primitive.name not in ("all_gather", "convert_element_type", "transpose", "reshape")

    return jax.checkpoint(loss, policy=is_kept)
