"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019).

The devices of a group hold the same activations and the same gradients of them. Only from `shared`
to `summed` or `joined` does each compute a slice. There, and for weights, the true gradient is the
mean over the group, so a weight that all of them read needs no mark.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ginrail.base.axes import TENSOR
from ginrail.core.frame import current_frame

T = TypeVar("T")
_STATIC = {"static": True}
_MARK = "_is_sliceable"
# While a head may leave its logits in slices: the size of the vocabulary, once it has.
_vocabularies: ContextVar[list[int] | None] = ContextVar("vocabularies", default=None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slice:
    """This device's part of an axis of `size`, which counts from the end. Zeros fill the last."""

    part: Any
    axis: int = field(metadata=_STATIC)
    axis_name: str = field(metadata=_STATIC)
    size: int = field(metadata=_STATIC)
    # A weight is stored in equal parts, so it is cut along another axis if `size` doesn't divide.
    stored_along: int | None = field(default=None, metadata=_STATIC)

    def turned(self) -> "Slice":
        """The slice along `axis`, by an exchange if it is stored along another."""
        if (stored_along := self.stored_along) is None:
            return self

        def exchanged(x: jax.Array) -> jax.Array:
            x, axes = _padded(x, self.axis, self.axis_name), (self.axis, stored_along)
            return jax.lax.all_to_all(x, self.axis_name, *(a % x.ndim for a in axes), tiled=True)

        return replace(self, part=jax.tree.map(exchanged, self.part), stored_along=None)


def tensor_parts() -> int:
    """Among how many devices the running layer may divide its work."""
    split = current_frame().tensor
    return 1 if split is None or split.by_heads else jax.lax.axis_size(TENSOR)


@contextlib.contextmanager
def in_slices(**changes: Any) -> Iterator[None]:
    """Says what this device has only a slice of: see `TensorSplit`."""
    frame = current_frame()
    if (split := frame.tensor) and not split.by_heads:
        frame.tensor = split._replace(**changes)
    try:
        yield
    finally:
        frame.tensor = split


def shared(x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """An input from which each device computes its slice. Its gradient travels in `dtype`."""
    return x if tensor_parts() == 1 else _shared(x.astype(dtype or x.dtype))


def summed(x: jax.Array) -> jax.Array:
    """Adds up the devices' partial results."""
    return x if tensor_parts() == 1 else _summed(x)


def joined(x: jax.Array, axis: int, size: int | None = None, axis_name: str = TENSOR) -> jax.Array:
    """Concatenates the devices' slices, without the padding past `size`."""
    x = jax.lax.all_gather(x, axis_name, axis=axis % x.ndim, tiled=True)
    return jax.lax.slice_in_dim(x, 0, size, axis=axis)


def own_slice(x: jax.Array, axis: int, axis_name: str = TENSOR) -> jax.Array:
    x = _padded(x, axis, axis_name)
    size = x.shape[axis] // jax.lax.axis_size(axis_name)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axis_name) * size, size, axis)


def cut_only(value: Any, cuts: Mapping[int, str]) -> jax.Array:
    """An array or a slice, with these axes cut over those of the mesh, and the others whole."""
    slices, missing = [], dict(cuts)
    while isinstance(value, Slice):
        slices.append(value)
        value = value.part
    for x in slices:
        if missing.get(x.axis) == x.axis_name:
            del missing[x.axis]
        else:
            value = joined(value, x.axis, x.size, x.axis_name)
    for axis, axis_name in missing.items():
        value = own_slice(value, axis, axis_name)
    return value


def whole(value: Any) -> Any:
    return cut_only(value, {})


def sliceable(item: T) -> T:
    """Marks a loss that takes its logits as a `Slice`, or a head that treats each logit alone."""
    setattr(item, _MARK, True)
    return item


def is_sliceable(item: Any) -> bool:
    return is_sliceable(item.func) if isinstance(item, functools.partial) else hasattr(item, _MARK)


def over_vocabulary(project: Callable[[jax.Array], jax.Array], x: jax.Array, size: int) -> Any:
    """The logits, of which `project` gives each device's slice."""
    if tensor_parts() == 1:
        return project(x)
    part = project(shared(x, current_frame().dtype))
    if (sizes := _vocabularies.get()) is None:
        return joined(part, -1, size)
    sizes.append(size)
    return part


def logits_of(head: Callable[[Any], Any], features: Any) -> Any:
    """`head(features)`, as a `Slice` if it can be."""
    sizes: list[int] = []
    token = _vocabularies.set(sizes if is_sliceable(head) else None)
    try:
        logits = head(features)
    finally:
        _vocabularies.reset(token)
    return Slice(logits, -1, TENSOR, sizes[0]) if sizes else logits


def _padded(x: jax.Array, axis: int, axis_name: str) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % jax.lax.axis_size(axis_name)
    return jnp.pad(x, widths)


# Each is the other's transpose, so that a layer takes one sum in each pass.
_shared: Any = jax.custom_vjp(lambda x: x)
_summed: Any = jax.custom_vjp(lambda x: jax.lax.psum(x, TENSOR))
_shared.defvjp(lambda x: (_shared(x), None), lambda _, d: (_summed(d / jax.lax.axis_size(TENSOR)),))
_summed.defvjp(lambda x: (_summed(x), None), lambda _, d: (_shared(d * jax.lax.axis_size(TENSOR)),))
