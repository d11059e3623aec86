"""The log-probabilities of tokens, with no more than a chunk of logits at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.capabilities import features_and_head
from ginrail.core.naming import Layer
from ginrail.core.slices import Slice, joined, logits_of, summed
from ginrail.core.transforms.chunks import scan_chunks
from ginrail.core.transforms.control_flow import cond

# Finite, so that a slice with no class gives no NaN.
_LEAST = -1e30
# [..., classes]. Under tensor parallelism, a device may have only some classes.
Logits = jax.Array | Slice


def log_probs_of(logits: Logits, targets: jax.Array) -> jax.Array:
    """[..., classes] and integers [...] -> float32 [...], which is NaN for an unknown class."""
    is_known = (targets >= 0) & (targets < shape_of(logits)[-1])
    if not isinstance(logits, Slice):
        return jnp.where(is_known, _log_probs(logits.astype(jnp.float32), targets), jnp.nan)
    own = jnp.where(_classes(logits) == targets[..., None], _filled(logits, 0), 0)
    return jnp.where(is_known, summed(own.sum(-1)) - normaliser_of(logits), jnp.nan)


def normaliser_of(logits: Logits) -> jax.Array:
    """The log-sum-exp over all classes."""
    if isinstance(logits, Slice):
        logits = joined(jax.nn.logsumexp(_filled(logits, _LEAST), -1, keepdims=True), -1)
    return jax.nn.logsumexp(logits, -1)


def mean_of(logits: Logits) -> jax.Array:
    if isinstance(logits, Slice):
        return summed(_filled(logits, 0).sum(-1)) / logits.size
    return logits.mean(-1)


def best_of(logits: Logits) -> jax.Array:
    """The first class with the highest score."""
    if not isinstance(logits, Slice):
        return logits.argmax(-1)
    own = jax.lax.stop_gradient(_filled(logits, -jnp.inf))
    best = own.argmax(-1, keepdims=True) + _classes(logits)[0]
    device = joined(own.max(-1, keepdims=True), -1).argmax(-1, keepdims=True)
    return jnp.take_along_axis(joined(best, -1), device, -1)[..., 0]


def shape_of(logits: Logits) -> tuple[int, ...]:
    return (*logits.part.shape[:-1], logits.size) if isinstance(logits, Slice) else logits.shape


def _classes(logits: Slice) -> jax.Array:
    count = logits.part.shape[-1]
    return jax.lax.axis_index(logits.axis_name) * count + jnp.arange(count)


def _filled(logits: Slice, filler: float) -> jax.Array:
    """In float32, with `filler` for the padding after the last class."""
    return jnp.where(_classes(logits) < logits.size, logits.part.astype(jnp.float32), filler)


@jax.custom_jvp
def _log_probs(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return _and_normaliser(logits, targets)[0]


@_log_probs.defjvp
def _with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """One pass over the logits, where the look-up's own gradient would add a scatter."""
    logits, targets = primals
    log_probs, normaliser = _and_normaliser(logits, targets)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    slopes = is_target - jnp.exp(logits - normaliser[..., None])
    return log_probs, (slopes * tangents[0]).sum(-1)


def _and_normaliser(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    picked = jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]
    normaliser = jax.nn.logsumexp(logits, -1)
    return picked - normaliser, normaliser


def chunked_log_probs(model: Layer, inputs: Any, targets: jax.Array, chunk_size: int) -> jax.Array:
    """The log-probabilities of `targets` [batch, length], under the model's logits for `inputs`."""
    features, head = features_and_head(model, *inputs)

    def log_probs(features: Any, targets: jax.Array) -> jax.Array:
        return log_probs_of(logits_of(head, features), targets)

    return _map_chunks(log_probs, (features, targets), chunk_size)


def token_scores(
    model: Layer, inputs: Any, targets: jax.Array, chunk_size: int, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The targets' log-probabilities, and whether greedy decoding picks each. They mean nothing
    where `mask` is 0, and the head skips most such positions."""
    features, head = features_and_head(model, *inputs)

    def scores(features: Any, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        if isinstance(logits := logits_of(head, features), Slice):
            return log_probs_of(logits, targets), best_of(logits) == targets
        # As argmax, which takes a CPU twice as long.
        is_top, ids = logits == logits.max(-1, keepdims=True), jnp.arange(logits.shape[-1])
        picked = jnp.where(is_top, ids.astype(jnp.float32), jnp.inf).min(-1)
        return log_probs_of(logits, targets), picked == targets

    # A lone chunk would gather its weights within the branch, which only some devices take.
    if targets.size <= chunk_size:
        return scores(features, targets)

    def skipped(features: Any, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(targets.shape, jnp.float32), jnp.zeros(targets.shape, bool)

    def if_wanted(is_wanted: jax.Array, *chunk: Any) -> tuple[jax.Array, jax.Array]:
        return cond(is_wanted.any(), scores, skipped, *chunk)

    order, arrays = jnp.argsort(mask.ravel() == 0), (mask != 0, features, targets)
    wanted_first = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:])[:, order], arrays)
    found = _map_chunks(if_wanted, wanted_first, chunk_size)
    return jax.tree.map(lambda x: x[0, jnp.argsort(order)].reshape(targets.shape), found)


def _map_chunks(function: Layer, arrays: tuple[Any, ...], chunk_size: int) -> Any:
    return scan_chunks(lambda _, chunk: (None, function(*chunk)), None, arrays, chunk_size)[1]
