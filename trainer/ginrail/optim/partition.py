"""Several optimizers, each for some of a dict of parameters by path."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax


def partitioned(
    optimizers: Sequence[optax.GradientTransformation], choose: Callable[[str, Any], int]
) -> optax.GradientTransformationExtraArgs:
    """Not `optax.partition`: the Trainer stacks equal layers by a state's dicts of paths."""
    members = [optax.with_extra_args_support(optimizer) for optimizer in optimizers]

    def divided(arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [{} for _ in members]
        for path, x in arrays.items():
            parts[choose(path, x)][path] = x
        return parts

    def init(params: Any) -> tuple[Any, ...]:
        return tuple(m.init(own) for m, own in zip(members, divided(params), strict=True))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates: dict[str, Any] = {}
        states = []
        for optimizer, own, old in zip(members, divided(grads), state, strict=True):
            weights = None if params is None else {path: params[path] for path in own}
            # Even with no parameters: a checkpoint takes its count of steps from the unstacked.
            own, new = optimizer.update(own, old, weights, **extra)
            updates |= own
            states.append(new)
        return updates, tuple(states)

    return optax.GradientTransformationExtraArgs(init, update)
