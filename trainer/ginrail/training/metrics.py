"""Losses and metrics. Each returns a weighted sum and its weight, to be divided at the very end.

The mask has the target's shape. It is 0 on padding, whose outputs and targets may be anything.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ginrail.base.errors import UsageError
from ginrail.base.ranges import NonNegative, Rate
from ginrail.core import add_loss, splittable
from ginrail.core.log_probs import Logits, best_of, log_probs_of, mean_of, normaliser_of, shape_of
from ginrail.core.slices import sliceable

Total = tuple[jax.Array, jax.Array]
Metric = Callable[[Any, jax.Array, jax.Array], Total]
# From the size of the vocabulary to each token's bytes, if the data is text.
ByteCounts = Callable[[int], np.ndarray | None]

_byte_counts: ContextVar[ByteCounts | None] = ContextVar("byte_counts", default=None)


@splittable
@sliceable
def cross_entropy(logits: Logits, target: jax.Array, mask: jax.Array) -> Total:
    """Nats per target, for integer classes."""
    return weighted(-log_probs_of(_class_scores(logits, target), target), mask)


@splittable
@sliceable
def smoothed_cross_entropy(
    logits: Logits, target: jax.Array, mask: jax.Array, smoothing: Rate = 0.1
) -> Total:
    """Cross-entropy with label smoothing.

    Args:
        smoothing: the share of each target that is spread over all classes.
    """
    (nats, weight), logits = cross_entropy(logits, target, mask), _class_scores(logits, target)
    uniform, _ = weighted(normaliser_of(logits) - mean_of(logits), mask)
    return (1 - smoothing) * nats + smoothing * uniform, weight


@splittable
@sliceable
def cross_entropy_with_z_loss(
    logits: Logits, target: jax.Array, mask: jax.Array, scale: NonNegative = 1e-4
) -> Total:
    """Cross-entropy, and an added 'z_loss' that keeps the softmax's normaliser near 1.

    Args:
        scale: the weight of the squared log of that normaliser.
    """
    add_loss("z_loss", scale * jnp.square(normaliser_of(_class_scores(logits, target))))
    return cross_entropy(logits, target, mask)


@splittable
@sliceable
def bits_per_byte(logits: Logits, target: jax.Array, mask: jax.Array) -> Total:
    """Cross-entropy in bits, per byte of the text that the run's tokens stand for."""
    nats, weight = cross_entropy(logits, target, mask)
    if (counts := _byte_counts.get()) and (table := counts(shape_of(logits)[-1])) is not None:
        weight, _ = weighted(jnp.asarray(table)[target], mask)
    return nats / math.log(2), weight


@splittable
@sliceable
def accuracy(logits: Logits, target: jax.Array, mask: jax.Array) -> Total:
    """The share of targets that get the highest score."""
    return weighted(best_of(_class_scores(logits, target)) == target, mask)


@splittable
def squared_error(output: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The mean squared error, over all elements of the target."""
    return weighted(jnp.square(_like(target, output) - target), mask)


@splittable
def binary_cross_entropy(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """Nats per bit, for a logit for each bit of the target."""
    return weighted(optax.sigmoid_binary_cross_entropy(_like(target, logits), target), mask)


@splittable
def bit_error_rate(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The share of bits that are wrong."""
    return weighted((_like(target, logits) > 0) != (target > 0.5), mask)


def negative_log_likelihood(log_probs: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """For a model that returns the log-probability of each input. The target isn't read."""
    return weighted(-_like(target, log_probs), mask)


def bits_per_dim(log_probs: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The negative log-likelihood in bits, for a log-probability that is per value of the input."""
    nats, weight = negative_log_likelihood(log_probs, target, mask)
    return nats / math.log(2), weight


@contextlib.contextmanager
def counting_bytes(counts: ByteCounts | None) -> Iterator[None]:
    token = _byte_counts.set(counts)
    try:
        yield
    finally:
        _byte_counts.reset(token)


def weighted(values: jax.Array, mask: jax.Array) -> Total:
    return jnp.where(mask != 0, values * mask, 0).sum(), mask.sum()


def _like(target: jax.Array, output: jax.Array) -> jax.Array:
    if output.shape not in (target.shape, (*target.shape, 1)):
        raise UsageError(
            f"The model's output is {list(output.shape)} and the target {list(target.shape)}. "
            "This loss needs them alike: change the last layer's size, or Trainer.loss."
        )
    return output.astype(jnp.float32).reshape(target.shape)


def _class_scores(logits: Logits, target: jax.Array) -> Logits:
    if shape_of(logits)[:-1] != target.shape or not jnp.issubdtype(target.dtype, jnp.integer):
        raise UsageError(
            f"The model's output is {list(shape_of(logits))} and the target {target.dtype}"
            f"{list(target.shape)}. Classes need integer targets, and an output with one more "
            "axis. Change the model or the data, or set Trainer.loss."
        )
    return jax.tree.map(lambda x: x.astype(jnp.float32), logits)
