"""Parameters as a training step holds them: sharded over devices, or stacked over layers."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ginrail.core.frame import ByPath
from ginrail.core.slices import Slice

_STATIC = {"static": True}
# While `gathered_once` watches: the types in which each value, by its id, has been asked for.
_asked: ContextVar[dict[int, set[Any]] | None] = ContextVar("asked", default=None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """This device's part. The axis counts from the end, so that stacking leaves it right."""

    part: jax.Array
    axis: int = field(metadata=_STATIC)
    axis_name: tuple[str, ...] = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """The parameters at `paths`, in one array or shard with an axis over them.

    Among a model's variables it has the first of those paths, and `apply` takes it as it lies.
    """

    layers: Any
    paths: tuple[str, ...] = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OfStack:
    """The parameter at `paths[index]`, among equal ones that lie in one array or shard."""

    stacked: Any
    paths: tuple[str, ...] = field(metadata=_STATIC)
    index: int = field(metadata=_STATIC)


def by_layer(params: ByPath) -> ByPath:
    """Gives each layer of a `Stacked` its own path, as a model asks for it. Nothing is copied."""
    return params | {
        path: OfStack(x.layers, x.paths, index)
        for x in params.values()
        if isinstance(x, Stacked)
        for index, path in enumerate(x.paths)
    }


def moved(variables: ByPath, old: str, new: str) -> ByPath:
    """The variables whose paths start with `old`, with `new` in its place."""

    def move(path: str) -> str:
        return new + path.removeprefix(old)

    return {
        move(path): replace(x, paths=tuple(map(move, x.paths))) if isinstance(x, OfStack) else x
        for path, x in variables.items()
        if path.startswith(old)
    }


def unstacked(value: Any) -> Any:
    if isinstance(value, OfStack):
        return jax.tree.map(lambda x: x[value.index], value.stacked)
    return value


def gathered(value: Any, dtype: DTypeLike | None = None) -> Any:
    """Gathers a parameter over the FSDP axes, which leaves an array or a `Slice`. The gather's
    gradient sums over devices, and leaves each its own part."""
    if (asked := _asked.get()) is not None:
        asked.setdefault(id(value), set()).add(dtype)
    value = unstacked(value)
    if dtype is not None:
        value = jax.tree.map(lambda x: x.astype(dtype), value)
    return _gathered(value)


def _gathered(value: Any) -> Any:
    if isinstance(value, Slice):
        return replace(value, part=_gathered(value.part)).turned()
    if isinstance(value, Shard):
        axis = value.axis % value.part.ndim
        return jax.lax.all_gather(value.part, value.axis_name, axis=axis, tiled=True)
    return value


def gathered_once(params: ByPath, body: Callable[[], Any]) -> Callable[[], ByPath]:
    """Gathers now the shards that a loop's `body` reads. The result gives them within the loop."""
    token = _asked.set(asked := dict[int, set[Any]]())
    try:
        jax.eval_shape(body)
    finally:
        _asked.reset(token)
    found = {}
    for path, x in params.items():
        if is_sharded(x) and (dtypes := asked.get(id(x))):
            dtype = dtypes.pop() if len(dtypes) == 1 else None
            # The second is never computed. It is there to sum the loop's gradients in float32.
            found[path] = (
                gathered(jax.lax.stop_gradient(x), dtype),
                jax.tree.map(lambda y: y.astype(jnp.float32), gathered(x, dtype)),
            )
    return lambda: params | {k: jax.tree.map(_with_gradient_of, *x) for k, x in found.items()}


@jax.custom_jvp
def _with_gradient_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


@_with_gradient_of.defjvp
def _tangent_of_other(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[1].astype(primals[0].dtype)


def is_sharded(params: Any) -> bool:
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, Shard | Slice))
    return any(isinstance(x, Shard | Slice) for x in leaves)


def all_gathered(params: ByPath) -> ByPath:
    return {path: gathered(value) for path, value in params.items()}


def all_but_weights(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for `jax.checkpoint`. Gathered weights, if kept, would add up to the whole model."""
    return primitive.name not in ("all_gather", "convert_element_type", "transpose", "reshape")
