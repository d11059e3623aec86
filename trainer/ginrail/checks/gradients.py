"""Whether each parameter gets a gradient, and the right one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, primitives

from ginrail.base.errors import first_line
from ginrail.checks.subject import CheckFailed, ModelUnderTest, NotApplicable, has_prepare
from ginrail.core import transform
from ginrail.core.frame import ByPath
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.layers.attention.kernels.fitting import Target
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import Scored

# As a share of the gradient's norm. Rebuilding activations can tip a few ReLUs.
TOLERANCE = 0.02


def presence(subject: ModelUnderTest, seed: int) -> str:
    gradients = _gradients(subject, seed)
    if bad := [path for path, g in gradients.items() if not np.isfinite(g).all()]:
        raise CheckFailed(
            f"the gradient of {_some(bad)} isn't finite. Look for a log or a root of 0."
        )
    if idle := [path for path, g in gradients.items() if g.size and not g.any()]:
        raise CheckFailed(f"no gradient reaches {_some(idle)}. Use it in the output, or remove it.")
    return f"all {len(gradients)} parameters get one"


def agreement(subject: ModelUnderTest, seed: int) -> str:
    """With plain autodiff, since finite differences would flip a hash or another choice."""
    claimed = _gradients(subject, seed)
    try:
        plain = _gradients(subject, seed, custom_rules=False)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise NotApplicable(
            f"plain autodiff can't differentiate it ({first_line(error)})"
        ) from None
    floor = 1e-3 * max(map(np.linalg.norm, plain.values()), default=0) + 1e-12
    errors = {
        path: np.linalg.norm(claimed[path] - g) / max(np.linalg.norm(g), floor)
        for path, g in plain.items()
    }
    if wrong := sorted(
        (path for path in errors if errors[path] > TOLERANCE), key=lambda p: -errors[p]
    ):
        raise CheckFailed(
            f"the gradient of {_some(wrong)} is off by up to {errors[wrong[0]]:.0%}. Look at "
            "custom backward passes, and at reversible blocks that don't repeat themselves."
        )
    return "reversible and custom gradients equal plain autodiff"


def _gradients(subject: ModelUnderTest, seed: int, custom_rules: bool = True) -> ByPath:
    own = subject.variables(seed)
    # The plain forms, which are also the ones that are counted, have no loop of unknown length.
    plain = None if custom_rules else Kernels("xla", Target(jax.default_backend()), None, True)
    options = replace(StepOptions.of(subject.trainer), objective=subject.objective, lora=None)
    scored = transform(Scored(options, kernels=plain))

    def loss(params: ByPath, key: jax.Array, batch: Any) -> jax.Array:
        first = scored.init(key, batch) if subject.objective else own  # for its companions
        totals, _ = scored.apply(
            replace(first, params=first.params | params), key, batch, mode="train"
        )
        return totals["loss"][0]

    batch = subject.batch
    batch = batch if batch.mask.any() else batch._replace(mask=np.ones_like(batch.mask))
    gradient = jax.grad(loss if custom_rules else _without_custom_rules(loss))
    found = jax.device_get(jax.jit(gradient)(own.params, jax.random.key(seed), batch))
    if has_prepare(subject.objective) and not any(x.any() for x in found.values()):
        raise NotApplicable("what `prepare` makes of a model with no weights teaches nothing")
    return found


def _without_custom_rules(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function with one output, as its forward pass alone."""

    def plain(*arguments: Any) -> Any:
        traced = _inlined(jax.make_jaxpr(function)(*arguments))
        return jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))[0]

    return plain


def _inlined(part: Any) -> Any:
    """JAX's own rules stay, since they only settle ties and overflow."""
    if isinstance(part, ClosedJaxpr) and not isinstance(part, Jaxpr):
        return part.replace(jaxpr=_inlined(part.jaxpr))
    if type(part) is tuple:
        return tuple(map(_inlined, part))
    if not isinstance(part, Jaxpr):
        return part
    equations = []
    for equation in part.eqns:
        params = {name: _inlined(value) for name, value in equation.params.items()}
        if equation.primitive not in (primitives.custom_vjp_call_p, primitives.custom_jvp_call_p):
            equation = equation.replace(params=params)
        elif not _is_of_a_library(params["call_jaxpr"]):
            call = {"call_jaxpr": params["call_jaxpr"]}
            equation = equation.replace(primitive=primitives.closed_call_p, params=call)
        equations.append(equation)
    return part.replace(eqns=equations)


def _is_of_a_library(function: ClosedJaxpr) -> bool:
    file = Path(function.jaxpr.debug_info.func_filename or "")
    return any(Path(library.__file__ or "").parent in file.parents for library in (jax, optax))


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(f"'{path}'" for path in paths[:3]) + more
