"""Muon (Jordan et al., 2024), which orthogonalises the momentum of each hidden matrix."""

import fnmatch
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import optax

from ginrail.base.patterns import as_list
from ginrail.base.ranges import Depth, NonNegative, Positive, Rate
from ginrail.optim import mup
from ginrail.optim.partition import partitioned
from ginrail.optim.tensors import described, on_whole, per_tensor

_INPUTS_AND_OUTPUTS = "table", "*embed*", "positions", "head", "logits"


def Muon(
    learning_rate: NonNegative = 0.02,
    momentum: Rate = 0.95,
    weight_decay: NonNegative = 0.0,
    iterations: Depth = 5,
    adam_rate_scale: NonNegative = 0.2,
    b1: Rate = 0.9,
    b2: Rate = 0.95,
    eps: Positive = 1e-8,
    adam_for: str | Sequence[str] = _INPUTS_AND_OUTPUTS,
) -> optax.GradientTransformation:
    """Muon for matrices and convolutions, and Adam for vectors, embeddings and heads.

    Args:
        learning_rate: Muon's step size, unless a schedule sets it.
        momentum: its Nesterov momentum.
        weight_decay: at each step, Muon's weights shrink by this times the learning rate. Adam's
            don't decay.
        iterations: of Newton-Schulz, which orthogonalises each update.
        adam_rate_scale: Adam's rate, as a multiple of Muon's.
        b1, b2, eps: as in `Adam`.
        adam_for: Adam also takes what has one of these names anywhere in its path. `*` is a
            wildcard, and numbers aren't names. A parameter with none of the default names is Adam's
            too if its role is `'input'` or `'output'`.
    """

    def choose(path: str, x: Any) -> int:
        info = described(path)
        is_outer = info.role in ("input", "output") and not _has_name(path, _INPUTS_AND_OUTPUTS)
        return int(not info.is_matrix(x.ndim) or is_outer or _has_name(path, adam_for))

    def orthogonalise(updates: Any, _: Any) -> Any:
        function = functools.partial(_orthogonalised, iterations=iterations)
        return {path: on_whole(function, path, x) for path, x in updates.items()}

    muon = optax.chain(
        # With no iterations of its own, it gives the momentum at a norm of 1.
        optax.contrib.scale_by_muon(
            ns_steps=0, beta=momentum, weight_dimension_numbers=_as_matrices
        ),
        optax.stateless(orthogonalise),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    adam = optax.adam(adam_rate_scale * learning_rate, b1, b2, eps)
    return per_tensor(partitioned([mup.spectral(muon), mup.entrywise(adam)], choose))


def _has_name(path: str, patterns: str | Sequence[str]) -> bool:
    names = [name for name in path.split("/") if not name.isdecimal()]
    return any(fnmatch.filter(names, pattern) for pattern in as_list(patterns))


def _as_matrices(params: Any) -> Any:
    """The last axis is the outputs'."""
    numbers = optax.contrib.MuonDimensionNumbers
    return jax.tree.map(lambda x: numbers(tuple(range(x.ndim - 1)), x.ndim - 1), params)


def _orthogonalised(update: jax.Array, iterations: int) -> jax.Array:
    def newton_schulz(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

    x = update.reshape(-1, update.shape[-1])
    inputs, outputs = x.shape
    x = jax.lax.fori_loop(0, iterations, newton_schulz, x.T if inputs > outputs else x)
    x = x.T if inputs > outputs else x * math.sqrt(outputs / inputs)
    return x.reshape(update.shape)
