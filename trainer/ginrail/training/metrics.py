"""Losses and metrics. Each returns a weighted sum and its weight, to be divided at the very end.

The mask has the target's shape. It is 0 on padding, whose outputs and targets may be anything.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ginrail.core import Layer, scan_chunks
from ginrail.data.batches import Batch
from ginrail.errors import UsageError
from ginrail.ranges import Rate

Total = tuple[jax.Array, jax.Array]
Metric = Callable[[Any, jax.Array, jax.Array], Total]


def cross_entropy(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """Nats per target, for integer classes."""
    logits = _class_scores(logits, target)
    # A comparison, unlike a look-up, has no scatter for its gradient.
    picked = jnp.where(jnp.arange(logits.shape[-1]) == target[..., None], logits, 0).sum(-1)
    known = (target >= 0) & (target < logits.shape[-1])
    return _weighted(jnp.where(known, jax.nn.logsumexp(logits, -1) - picked, jnp.nan), mask)


def smoothed_cross_entropy(
    logits: jax.Array, target: jax.Array, mask: jax.Array, smoothing: Rate = 0.1
) -> Total:
    """Cross-entropy with the share `smoothing` of each target spread over all classes."""
    (nats, weight), logits = cross_entropy(logits, target, mask), _class_scores(logits, target)
    uniform, _ = _weighted(jax.nn.logsumexp(logits, -1) - logits.mean(-1), mask)
    return (1 - smoothing) * nats + smoothing * uniform, weight


def bits_per_byte(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """Cross-entropy in bits, for a model whose tokens are bytes."""
    nats, weight = cross_entropy(logits, target, mask)
    return nats / math.log(2), weight


def accuracy(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The share of targets that get the highest score."""
    return _weighted(_class_scores(logits, target).argmax(-1) == target, mask)


def squared_error(output: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The mean over all elements of the target."""
    return _weighted(jnp.square(_like(target, output) - target), mask)


def binary_cross_entropy(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """Nats per bit, for a logit for each bit of the target."""
    return _weighted(optax.sigmoid_binary_cross_entropy(_like(target, logits), target), mask)


def bit_error_rate(logits: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The share of bits that are wrong."""
    return _weighted((_like(target, logits) > 0) != (target > 0.5), mask)


def negative_log_likelihood(log_probs: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """For a model that returns the log-probability of each input. The target isn't read."""
    return _weighted(-_like(target, log_probs), mask)


def bits_per_dim(log_probs: jax.Array, target: jax.Array, mask: jax.Array) -> Total:
    """The same in bits, for a log-probability that is per value of the input."""
    nats, weight = negative_log_likelihood(log_probs, target, mask)
    return nats / math.log(2), weight


@dataclass(frozen=True)
class Scored:
    """A model with its metrics, as a layer from a batch to their totals.

    A model that has `features_and_head` never holds the logits of more than one chunk.
    """

    model: Layer
    metrics: Mapping[str, Metric]
    chunk_size: int

    def __call__(self, batch: Batch) -> dict[str, Total]:
        inputs, target, mask = batch
        mask = jax.lax.broadcast_in_dim(mask, target.shape, range(mask.ndim))
        if not hasattr(self.model, "features_and_head") or target.ndim < 2:
            return self._totals(self.model(*inputs), target, mask)
        features, head = self.model.features_and_head(*inputs)

        def add(totals: dict[str, Total], chunk: Any) -> tuple[dict[str, Total], None]:
            return jax.tree.map(jnp.add, totals, self._totals(head(chunk[0]), *chunk[1:])), None

        zeros = dict.fromkeys(self.metrics, (jnp.float32(0), jnp.float32(0)))
        return scan_chunks(add, zeros, (features, target, mask), self.chunk_size)[0]

    def _totals(self, output: Any, target: jax.Array, mask: jax.Array) -> dict[str, Total]:
        totals = {}
        for name, metric in self.metrics.items():
            total = metric(output, target, mask)
            if not isinstance(total, tuple) or [jnp.shape(x) for x in total] != [(), ()]:
                raise UsageError(
                    f"The function for '{name}' must return two scalars: a weighted sum and its "
                    "weight, as in `return (values * mask).sum(), mask.sum()`."
                )
            totals[name] = jnp.float32(total[0]), jnp.float32(total[1])
        return totals


def _weighted(values: jax.Array, mask: jax.Array) -> Total:
    return jnp.where(mask != 0, values * mask, 0).sum(), mask.sum()


def _like(target: jax.Array, output: jax.Array) -> jax.Array:
    if output.shape not in (target.shape, (*target.shape, 1)):
        raise UsageError(
            f"The model's output is {list(output.shape)} and the target {list(target.shape)}. "
            "This loss needs them alike: change the last layer's size, or Trainer.loss."
        )
    return output.astype(jnp.float32).reshape(target.shape)


def _class_scores(logits: jax.Array, target: jax.Array) -> jax.Array:
    if logits.shape[:-1] != target.shape or not jnp.issubdtype(target.dtype, jnp.integer):
        raise UsageError(
            f"The model's output is {list(logits.shape)} and the target {target.dtype}"
            f"{list(target.shape)}. Classes need integer targets, and an output with one more "
            "axis. Change the model or the data, or set Trainer.loss."
        )
    return logits.astype(jnp.float32)
