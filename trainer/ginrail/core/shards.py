"""Parameters as a training step holds them: sharded over devices, or stacked over layers."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax.typing import DTypeLike

from ginrail.core.frame import Arrays

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """This device's part. The axis counts from the end, so that stacking leaves it right."""

    part: jax.Array
    axis: int = field(metadata=_STATIC)
    axis_name: tuple[str, ...] = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OfStack:
    """The parameter at `paths[index]`, among equal ones that lie in one array or shard."""

    stacked: Any
    paths: tuple[str, ...] = field(metadata=_STATIC)
    index: int = field(metadata=_STATIC)


def unstacked(value: Any) -> Any:
    if isinstance(value, OfStack):
        return jax.tree.map(lambda x: x[value.index], value.stacked)
    return value


def whole(value: Any, dtype: DTypeLike | None = None) -> jax.Array:
    """The gradient of the gather sums over devices and leaves each with its own part."""
    value = unstacked(value)
    if dtype is not None:
        value = jax.tree.map(lambda x: x.astype(dtype), value)
    if isinstance(value, Shard):
        axis = value.axis % value.part.ndim
        return jax.lax.all_gather(value.part, value.axis_name, axis=axis, tiled=True)
    return value


def all_whole(params: Arrays) -> Arrays:
    return {path: whole(value) for path, value in params.items()}


def all_but_weights(primitive: Any, *_: Any, **__: Any) -> bool:
    """What to keep for the backward pass. Gathered weights would add up to the whole model."""
    return primitive.name not in ("all_gather", "convert_element_type", "transpose", "reshape")
