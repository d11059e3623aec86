"""The rates of muP, for the parameters of a model that is wider than its base."""

import functools
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import optax

from ginrail.base.errors import UsageError
from ginrail.base.params import ParamInfo, info_of
from ginrail.optim.tensors import described_at, described_by

# (what a parameter is, its shape) -> a number that multiplies it
Factor = Callable[[ParamInfo, tuple[int, ...]], float]

_followed: ContextVar[set[str]] = ContextVar("followed")


def entrywise(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """For an optimizer that moves each entry by about the rate, as Adam does. Outputs sum those."""
    return _scaled(optimizer, lambda info, _: 1 / info.wider_in)


def spectral(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """For Muon. An update's spectral norm should go as sqrt(outputs / inputs). Muon's does, but is
    never under 1, so only a matrix that narrows more than in the base model needs a lower rate."""

    def rate(info: ParamInfo, shape: tuple[int, ...]) -> float:
        narrowing = math.prod(shape[:-1]) / shape[-1]
        return math.sqrt(max(1, narrowing * (info.wider_out / info.wider_in)) / max(1, narrowing))

    return _scaled(optimizer, rate)


def require_followed(
    update: Callable[[Any], Any], params: Mapping[str, Any], constants: Mapping[str, Any]
) -> None:
    """Refuses an optimizer that leaves a parameter without muP's rate. It traces `update(params)`,
    since one of ours may lie within a user's chain, or take only some parameters."""
    if not (scaled := {path for path in params if info_of(constants, path).is_scaled}):
        return
    token = _followed.set(followed := set[str]())
    try:
        with described_by(constants):
            jax.eval_shape(update, params)
    finally:
        _followed.reset(token)
    if left := scaled - followed:
        raise UsageError(
            f"The model has a base_width, but the optimizer has no muP rule for '{min(left)}'. "
            "Use ginrail's AdamW, Adam, RMSProp or Muon, or unbind base_width."
        )


def _scaled(optimizer: optax.GradientTransformation, rate: Factor) -> optax.GradientTransformation:
    """The optimizer sees gradients of the base model's size, so its epsilon means the same. It sees
    weights in units of their rate, so they decay by the same share. Its state keeps its form."""

    def times(tree: Any, factor: Factor) -> Any:
        def scale(keys: Any, x: jax.Array) -> jax.Array:
            if not (info := described_at(keys)).is_scaled:
                return x
            _followed.get(set()).add(jax.tree_util.keystr(keys, simple=True))
            return x * factor(info, x.shape)

        return jax.tree.map_with_path(scale, tree)

    @functools.wraps(optimizer.update)
    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads = times(grads, lambda info, _: info.multiplier * info.wider_out)
        params = times(params, lambda info, shape: 1 / (info.multiplier * rate(info, shape)))
        updates, state = optimizer.update(grads, state, params, **extra)
        return times(updates, lambda info, shape: info.multiplier * rate(info, shape)), state

    return optimizer._replace(update=update)
