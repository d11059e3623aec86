"""Optimizers that update each tensor alone, and how they learn what a tensor is."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import optax

from ginrail.base.params import ParamInfo, info_of

_constants: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("constants")

# (a function of one whole tensor, its path, the tensor) -> the function's result
Spreader = Callable[[Callable[[jax.Array], jax.Array], str, jax.Array], jax.Array]
spreader: contextvars.ContextVar[Spreader] = contextvars.ContextVar("spreader")


class PerTensor(optax.GradientTransformationExtraArgs):
    """An optimizer that can be mapped over stacked layers."""


def per_tensor(optimizer: optax.GradientTransformation) -> PerTensor:
    """Declares that an optimizer never looks at one tensor to update another. Equal layers then
    stay stacked and share one compiled update, and each expert is updated as a tensor of its own.

    Args:
        optimizer: an Optax transformation that ignores the numbers in paths, and whose state has no
            dicts but those by path.
    """
    inner = optax.with_extra_args_support(optimizer)

    # A run knows a finished optimizer by the names of its functions.
    @functools.wraps(optimizer.init)
    def init(params: Any) -> Any:
        return _expert_by_expert(inner.init, params)

    @functools.wraps(optimizer.update)
    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return _expert_by_expert(functools.partial(inner.update, **extra), updates, state, params)

    return PerTensor(init, update)


@contextlib.contextmanager
def described_by(constants: Mapping[str, Any]) -> Iterator[None]:
    """Outside a Trainer, tells optimizers the axes and roles of parameters. Call or trace their
    `init` and `update` within it.

    Args:
        constants: those of the model's `Variables`.
    """
    token = _constants.set(constants)
    try:
        yield
    finally:
        _constants.reset(token)


def described(path: str) -> ParamInfo:
    return info_of(_constants.get({}), path)


def described_at(keys: Any) -> ParamInfo:
    """As `described`, for a leaf's keys in a tree."""
    return described(jax.tree_util.keystr(keys, simple=True))


def on_whole(function: Callable[[jax.Array], jax.Array], path: str, x: jax.Array) -> jax.Array:
    """`function(x)`, which has its shape. For one that is costly, and needs all of `x` at once: a
    sharded step then gives each device some whole layers."""
    spread = spreader.get(None)
    return spread(function, path, x) if spread else function(x)


def map_dicts(function: Callable[..., Any], *trees: Any) -> Any:
    """Maps over an optimizer's state, with its dicts by path as leaves, like its count of steps."""
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, dict))


def _expert_by_expert(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` takes and gives trees of dicts by path. Its first argument is such a dict."""
    tensors = arguments[0] if isinstance(arguments[0], dict) else {}
    # Within another such optimizer, the experts' axis is gone already.
    stacks = [
        path
        for path, x in tensors.items()
        if described(path).has_experts and x.ndim == len(described(path).axes)
    ]
    if not stacks:
        return function(*arguments)
    axes = map_dicts(lambda node: 0 if isinstance(node, dict) else None, arguments)
    result = function(*_only(tensors.keys() - stacks, arguments))
    for path in stacks:
        own = jax.vmap(function, axes)(*_only([path], arguments))
        result = map_dicts(lambda a, b: a | b if isinstance(a, dict) else a, result, own)
    return result


def _only(paths: Collection[str], tree: Any) -> Any:
    def some(node: Any) -> Any:
        return {k: x for k, x in node.items() if k in paths} if isinstance(node, dict) else node

    return map_dicts(some, tree)
