"""Losses and statistics that any layer can report, without returning them.

A term is one call of `add_loss` or `log_metric`. It has a slot in the state while the Trainer runs
the model, so every transform that threads state carries it. The seed holds the weights of the
positions at hand, and so follows each split of the batch.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ginrail.base.errors import UsageError
from ginrail.core.frame import ByPath, current_frame, is_initializing

Kind = Literal["loss", "metric"]


def add_loss(name: str, value: ArrayLike) -> None:
    """Adds the mean of `value` over the global batch to the objective, and logs it.

    Positions and examples count as much as their targets do. Outside a Trainer it does nothing.

    Args:
        name: its name in the rows of metrics. Calls with one name are summed.
        value: [batch, length, ...], [batch, ...] or a scalar. A scalar that is computed from the
            batch rules out microbatches.
    """
    _add("loss", name, value)


def log_metric(name: str, value: ArrayLike) -> None:
    """Logs the mean of `value` over the global batch, weighted as in `add_loss`.

    Args:
        name: its name in the rows of metrics. Calls with one name are averaged.
        value: [batch, length, ...], [batch, ...] or a scalar. No gradient flows through it.
    """
    _add("metric", name, jax.lax.stop_gradient(value))


def log_total(name: str, total: jax.Array, weight: jax.Array) -> None:
    """As `log_metric`, for what is summed already."""
    if path := _slot("metric", name):
        current_frame().state[path] += jax.lax.stop_gradient(jnp.stack([total, weight]))


def is_term(path: str) -> bool:
    return bool(re.search(r"(^|/)#(loss|metric):", path))


def terms_in(arrays: ByPath) -> ByPath:
    return {path: x for path, x in arrays.items() if is_term(path)}


def names_of(constants: Mapping[str, Any], kind: Kind | None = None) -> list[str]:
    """The names of the terms that a model reported while it was initialised."""
    return sorted({name for own, name in terms_in(dict(constants)).values() if kind in (own, None)})


def start_collecting(weights: jax.Array) -> None:
    """Gives each term its slot. `weights` has the leading axes of the target."""
    frame = current_frame()
    frame.collects_terms = not is_initializing()
    if frame.collects_terms and (paths := terms_in(frame.constants)):
        frame.seed = frame.seed._replace(weights=weights)
        frame.state |= dict.fromkeys(paths, jnp.zeros(2, jnp.float32))


def collected() -> dict[str, tuple[jax.Array, jax.Array]]:
    """For each name, a weighted sum and its weight."""
    frame, totals = current_frame(), dict[str, Any]()
    for path in sorted(terms_in(frame.state)):
        (kind, name), (total, weight) = frame.constants[path], frame.state.pop(path)
        before = totals.get(name, (0, 0))
        all_weight = jnp.sum(jnp.asarray(frame.seed.weights))
        totals[name] = before[0] + total, all_weight if kind == "loss" else before[1] + weight
    return totals


def position_weights(batch: int, length: int) -> jax.Array:
    """How much each position at hand counts, in a model that reports terms."""
    weights = current_frame().seed.weights
    return weights_by_position(jnp.ones(batch) if weights is None else weights, batch, length)


def weights_by_position(weights: jax.Array, batch: int, length: int) -> jax.Array:
    """Where the positions aren't the target's, those of an example share its weight evenly."""
    if weights.shape[:2] == (batch, length):
        return weights
    rows = weights_along(weights, batch).reshape(batch, -1).sum(1, keepdims=True)
    return jnp.broadcast_to(rows / length, (batch, length))


def weights_along(weights: jax.Array, size: int) -> jax.Array:
    """The weights if their first axis has this size, or else so many equal shares of their sum."""
    return weights if weights.shape[:1] == (size,) else jnp.full(size, weights.sum() / size)


def _slot(kind: Kind, name: str) -> str | None:
    """Where in the state this call's sum goes, if terms are being collected."""
    frame = current_frame()
    path = frame.next_use(f"#{kind}:{name}")
    if is_initializing():
        frame.constants[path] = kind, name
    if not frame.collects_terms:
        return None
    frame.require_own_trace(f"report '{name}'")
    if path not in frame.state or frame.seed.weights is None:
        raise UsageError(
            f"The model reports '{name}' more often than it did while it was initialised, which "
            "is in 'train' mode. Make the same calls there."
        )
    return path


def _add(kind: Kind, name: str, value: ArrayLike) -> None:
    if not (path := _slot(kind, name)):
        return
    frame = current_frame()
    weights = jnp.asarray(frame.seed.weights)
    value = jnp.asarray(value, jnp.float32)
    if value.ndim and weights.ndim and len(value) != len(weights):
        raise UsageError(
            f"'{name}' has the shape {list(value.shape)}, but the batch here has {len(weights)} "
            "examples. Keep the batch as its first axis, and map over examples with per_example."
        )
    is_split = frame.sequence is not None and not frame.sequence.by_heads
    sees_a_stretch = is_split or frame.seed.first_position is not None
    if kind == "loss" and value.ndim == 1 and sees_a_stretch and frame.training.step_version != 1:
        raise UsageError(
            f"'{name}' has a value for each example, but a chunk or a device has only some of its "
            "positions here. Give add_loss a value for each position, or call it elsewhere."
        )
    # So a scalar that comes from the batch shows as a statistic that reaches each example.
    value = value if value.ndim else jnp.broadcast_to(value, weights.shape[:1])
    pairs = zip(value.shape, weights.shape, strict=False)
    shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(value.ndim, weights.ndim))
    value = value.mean(range(shared, value.ndim))
    weights = weights.sum(range(shared, weights.ndim))
    total = jnp.where(weights != 0, value * weights, 0).sum()
    frame.state[path] = frame.state[path] + jnp.stack([total, weights.sum()])
