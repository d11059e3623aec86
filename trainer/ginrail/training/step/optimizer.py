"""`Trainer.optimizer` as the step uses it."""

import contextlib
import contextvars
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ginrail.base.axes import FSDP, TENSOR
from ginrail.base.errors import UsageError, first_line
from ginrail.core.frame import ByPath
from ginrail.optim.groups import ParameterGroups
from ginrail.optim.tensors import PerTensor, described, spreader
from ginrail.optim.wrappers import is_injected, states_in, with_injected
from ginrail.parallel.layouts import Layout

Hyperparameters = Mapping[str, Any]


class Optimizer:
    """It is built inside the step from traced values, so that any optimizer can be scheduled."""

    def __init__(self, given: Any, layout: Layout | None = None) -> None:
        self._layout = layout
        self._groups = given if isinstance(given, ParameterGroups) else None
        # A function that builds a transformation, or a finished one.
        self.base: Any = self._groups.optimizer if self._groups else given
        self.arguments = inspect.signature(self.base).parameters if callable(self.base) else {}

    def init(self, hyperparameters: Hyperparameters, params: ByPath) -> Any:
        return self._built(hyperparameters).init(params)

    def update(
        self,
        hyperparameters: Hyperparameters,
        gradients: ByPath,
        state: Any,
        params: ByPath,
        loss: Any,
    ) -> tuple[ByPath, Any]:
        optimizer = optax.with_extra_args_support(self._built(hyperparameters))
        if hyperparameters and is_injected(state):
            state = with_injected(state, optimizer.init(params))
        context = contextvars.copy_context()
        if self._layout:
            context.run(spreader.set, functools.partial(_by_layer, self._layout))
        return context.run(optimizer.update, gradients, state, params, value=loss)

    def first_update(self, hyperparameters: Hyperparameters, params: ByPath) -> Any:
        """With the parameters for a gradient, to be traced."""
        state = self.init(hyperparameters, params)
        return self.update(hyperparameters, params, state, params, jnp.float32(1))

    def is_per_tensor(self, hyperparameters: Hyperparameters) -> bool:
        """Another optimizer may go by a parameter's path, or by the norm of all gradients."""
        with contextlib.suppress(Exception):  # It is for `require_fit` to explain.
            return isinstance(self._built(hyperparameters), PerTensor)
        return False

    def require_fit(
        self, hyperparameters: Hyperparameters, params: ByPath, frozen: Collection[str]
    ) -> None:
        """Refuses an optimizer that doesn't fit these parameters, or the step."""
        trained = {path: x for path, x in params.items() if path not in frozen}
        if self._groups:
            self._groups.require_members(params, trained)
        name = getattr(self.base, "__name__", "The optimizer")
        if self.is_per_tensor(hyperparameters):
            trained = dict(list(trained.items())[:1])  # One shows as much as all.
            state = jax.eval_shape(lambda: self.init(hyperparameters, {}))
            if any(states_in(state, dict)):
                raise UsageError(
                    f"{name} is marked per_tensor, but its state has a dict that isn't by path, "
                    "as inject_hyperparams makes. Drop the mark."
                )
        try:
            jax.eval_shape(self.first_update, hyperparameters, trained)
        except (TypeError, ValueError) as error:
            missing = re.search(r"missing \d+ required (\S+) arguments?: (.*)", str(error))
            if missing and missing[1] == "positional" and f"{name}()" in str(error):
                raise UsageError(
                    f"{name} has no value for {missing[2]}. Bind that, or set it by a schedule."
                ) from None
            # Extra arguments are keywords. A few of Optax's have a default, and refuse it.
            if not (missing[1] == "keyword-only" if missing else "must be provided" in str(error)):
                raise
            need = missing[2] if missing else first_line(error)
            raise UsageError(
                f"{name} needs more than the step gives it ({need}). Choose an optimizer whose "
                "update takes only the gradients, its state, the parameters and `value`, the loss."
            ) from None

    def _built(self, hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return (self._groups or self.base)(**hyperparameters) if callable(self.base) else self.base


def _by_layer(
    layout: Layout, function: Callable[[jax.Array], jax.Array], path: str, x: jax.Array
) -> jax.Array:
    """`function(x)`. Mapped over a stack whose layers are each cut over the devices, those trade
    their parts for whole layers, and back. The compiler would have each gather the whole stack."""
    each, has_experts = jax.vmap(function), described(path).has_experts
    over, names = (*FSDP, TENSOR), described(path).axes[-x.ndim :]
    parts = math.prod(layout.mesh.shape.get(axis, 1) for axis in over)

    @jax.custom_batching.custom_vmap
    def of_stack(stack: jax.Array) -> jax.Array:
        cut = layout.sharding(stack, names, stacked=True)
        if len(stack) == 1 or cut.is_fully_replicated:
            return each(stack)
        filler = [(0, -len(stack) % parts)] + [(0, 0)] * x.ndim
        padded = jax.lax.with_sharding_constraint(jnp.pad(stack, filler), cut)
        spec = jax.P(over)
        done = jax.shard_map(each, mesh=layout.mesh, in_specs=spec, out_specs=spec)(padded)
        return jax.lax.with_sharding_constraint(done, cut)[: len(stack)]

    @of_stack.def_vmap
    def _(count: int, _: Any, stacks: jax.Array) -> tuple[jax.Array, bool]:
        if has_experts and stacks.shape[1] == 1 and count % parts == 0 and layout.tensor_parts == 1:
            return jax.vmap(each)(stacks), True  # Each device has whole experts already.
        return of_stack(stacks.reshape(-1, *x.shape)).reshape(stacks.shape), True

    return of_stack(x[None])[0] if parts > 1 else function(x)
