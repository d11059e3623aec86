"""Sequence parallelism: each device has a stretch of every sequence, except in attention."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.typing import ArrayLike

from ginrail.base.axes import TENSOR
from ginrail.base.errors import UsageError
from ginrail.core.frame import current_frame

T = TypeVar("T")
_MARK = "_is_splittable"


def splittable(item: T) -> T:
    """Declares that a class or a function is right under `Trainer.sequence_parallel`.

    A layer or a loss is if it treats each position alone, but for the splittable layers that it
    calls. An attention pattern is if it treats all heads alike and each alone. A subclass doesn't
    inherit the declaration.

    Args:
        item: the class or function. Use it as a decorator.
    """
    setattr(item, _MARK, True)
    return item


def is_splittable(item: Any) -> bool:
    return _MARK in getattr(_declarer(item), "__dict__", ())


def require_splittable(item: Any) -> None:
    if current_frame().sequence is not None and not is_splittable(item):
        raise UsageError(
            f"Trainer.sequence_parallel gives each device a part of the sequence, but "
            f"{_declarer(item).__name__} may need all of it. Set it to 1. If that is your own "
            "code, and treats each position alone, mark it @ginrail.core.splittable."
        )


def first_position() -> ArrayLike | None:
    """Where this device's positions start, unless it has them all."""
    split = current_frame().sequence
    if split is None or split.by_heads:
        return None
    return jax.lax.axis_index(split.axis_name) * split.length


def first_head(heads: int) -> ArrayLike | None:
    """Where this device's `heads` start, unless it has them all."""
    frame = current_frame()
    axes = [TENSOR] if frame.tensor and frame.tensor.by_heads else []
    axes += [frame.sequence.axis_name] if frame.sequence and frame.sequence.by_heads else []
    return jax.lax.axis_index(tuple(axes) if axes[1:] else axes[0]) * heads if axes else None


def sequence_parts() -> int:
    """The number of devices that share each sequence."""
    split = current_frame().sequence
    return 1 if split is None else jax.lax.axis_size(split.axis_name)


def sum_over_positions(x: jax.Array) -> jax.Array:
    """[batch, length] -> [batch], the same on all devices that share a sequence."""
    split = current_frame().sequence
    return x.sum(1) if split is None else jax.lax.psum(x.sum(1), split.axis_name)


def on_whole_sequences(
    attend: Callable[..., jax.Array], arrays: tuple[jax.Array, ...], mask: jax.Array | None
) -> jax.Array:
    """`attend(*arrays, mask)`, after trading heads of [batch, length, heads, d] for positions."""
    frame = current_frame()
    if (split := frame.sequence) is None:
        return attend(*arrays, mask)
    exchange = functools.partial(jax.lax.all_to_all, axis_name=split.axis_name, tiled=True)
    arrays = tuple(exchange(x, split_axis=2, concat_axis=1) for x in arrays)
    if mask is not None:
        mask = jax.lax.all_gather(mask, split.axis_name, axis=1, tiled=True)
    frame.sequence, seed = split._replace(by_heads=True), frame.seed
    if seed.weights is not None:
        weights = jax.lax.all_gather(seed.weights, split.axis_name, axis=1, tiled=True)
        frame.seed = seed._replace(weights=weights / sequence_parts())
    try:
        return exchange(attend(*arrays, mask), split_axis=1, concat_axis=2)
    finally:
        frame.sequence, frame.seed = split, seed


def _declarer(item: Any) -> Any:
    """The function itself, or the class of an instance or a method."""
    while isinstance(item, functools.partial):
        item = item.func
    item = item.__self__ if inspect.ismethod(item) else item
    return item if hasattr(item, "__name__") else type(item)
