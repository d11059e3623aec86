"""Flax's Linen modules."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

import jax

from ginrail.adapters.base import Adapter, arguments_of, batch_axis, mode_arguments
from ginrail.core import mode
from ginrail.errors import UsageError


@dataclass(frozen=True)
class Linen(Adapter):
    """A Flax Linen module as a ginrail model. Each collection but `'params'` is state.

    Args:
        module: a `flax.linen.Module`, or its class.
    """

    module: Any

    def __post_init__(self) -> None:
        kind = self.module if inspect.isclass(self.module) else type(self.module)
        if not hasattr(kind, "init_with_output"):
            raise UsageError(
                f"Linen.module is {kind.__name__}, which isn't a flax.linen.Module. Give it "
                "one, or use the adapter NNX or Haiku."
            )

    def _init(self, key: jax.Array, inputs: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        from flax import core, linen

        module, arguments = self._in_mode(is_training=True)
        found = dict(core.unfreeze(linen.meta.unbox(module.init(key, *inputs, **arguments))))
        params = found.pop("params", {})
        return params, {name: x for name, x in found.items() if not _is_sown(x)}, None

    def _apply(
        self, variables: tuple[Any, Any, Any], key: jax.Array, inputs: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        from flax import linen

        (params, state, _), (module, arguments) = variables, self._in_mode(mode() == "train")
        with linen.intercept_methods(_over_devices):
            # A stream that isn't given, such as 'dropout', draws from this one.
            return module.apply(
                {"params": params, **state},
                *inputs,
                **arguments,
                rngs={"params": key},
                mutable=list(state),
            )

    def _shorten(self, path: str) -> str:
        return path.removeprefix("batch_stats/")

    def _in_mode(self, is_training: bool) -> tuple[Any, dict[str, bool]]:
        """A module takes its mode in the call, or else as a field."""
        module: Any = self.module() if inspect.isclass(self.module) else self.module
        arguments = mode_arguments(arguments_of(module.__call__), is_training)
        own = mode_arguments({x.name for x in fields(module)} - set(arguments), is_training)
        return module.clone(**own), arguments


def _over_devices(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    from flax import linen

    norm = context.module
    is_norm = isinstance(norm, linen.BatchNorm) and context.method_name == "__call__"
    if is_norm and norm.axis_name is None and batch_axis() is not None:
        return norm.clone(parent=norm.scope, axis_name=batch_axis())(*args, **kwargs)
    return call(*args, **kwargs)


def _is_sown(collection: Any) -> bool:
    """`sow` appends to a tuple at each call, which as state would grow without end."""
    leaves = jax.tree.leaves(collection, lambda x: type(x) is tuple)
    return all(isinstance(x, tuple) for x in leaves)
