"""Whether each parameter gets a gradient, and the right one."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

from ginrail.checks.subject import Fault, NotApplicable, Subject
from ginrail.core import transform
from ginrail.core.frame import Arrays
from ginrail.errors import first_line
from ginrail.training.metrics import Scored

# As a share of the gradient's norm. Rebuilding activations can tip a few ReLUs.
TOLERANCE = 0.02


def reach(subject: Subject, seed: int) -> str:
    gradients = _gradients(subject, seed)
    if bad := [path for path, g in gradients.items() if not np.isfinite(g).all()]:
        raise Fault(f"the gradient of {_some(bad)} isn't finite. Look for a log or a root of 0.")
    if idle := [path for path, g in gradients.items() if g.size and not g.any()]:
        raise Fault(f"no gradient reaches {_some(idle)}. Use it in the output, or remove it.")
    return f"all {len(gradients)} parameters get one"


def agreement(subject: Subject, seed: int) -> str:
    """With plain autodiff, since finite differences would flip a hash or another choice."""
    claimed = _gradients(subject, seed)
    try:
        with _without_custom_rules():
            plain = _gradients(subject, seed)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise NotApplicable(f"JAX can't differentiate it unaided ({first_line(error)})") from None
    floor = 1e-3 * max(map(np.linalg.norm, plain.values()), default=0) + 1e-12
    errors = {
        path: np.linalg.norm(claimed[path] - g) / max(np.linalg.norm(g), floor)
        for path, g in plain.items()
    }
    if wrong := sorted(
        (path for path in errors if errors[path] > TOLERANCE), key=lambda p: -errors[p]
    ):
        raise Fault(
            f"the gradient of {_some(wrong)} is off by up to {errors[wrong[0]]:.0%}. Look at "
            "custom backward passes, and at reversible blocks that don't repeat themselves."
        )
    return "reversible and custom gradients equal plain autodiff"


def _gradients(subject: Subject, seed: int) -> Arrays:
    trainer, variables = subject.trainer, subject.variables(seed)
    scored = transform(Scored(trainer.model, {"loss": trainer.loss}, trainer.loss_chunk_size))

    def loss(params: Arrays, key: jax.Array, batch: Any) -> jax.Array:
        return scored.apply(replace(variables, params=params), key, batch, mode="train")[0]["loss"][
            0
        ]

    batch = subject.batch
    batch = batch if batch.mask.any() else batch._replace(mask=np.ones_like(batch.mask))
    return jax.device_get(jax.jit(jax.grad(loss))(variables.params, jax.random.key(seed), batch))


@contextlib.contextmanager
def _without_custom_rules() -> Iterator[None]:
    """JAX's own stay, since they only settle ties and overflow."""

    def plainly(kind: Any) -> Any:
        with_rule = kind.__call__

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_jax = (getattr(self, "__module__", None) or "").startswith(("jax.", "optax."))
            return with_rule(self, *args, **kwargs) if is_jax else self.fun(*args, **kwargs)

        return mock.patch.object(kind, "__call__", call)

    jax.clear_caches()  # A function that was traced with its rule would keep it.
    try:
        with plainly(jax.custom_vjp), plainly(jax.custom_jvp):
            yield
    finally:
        jax.clear_caches()


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(f"'{path}'" for path in paths[:3]) + more
