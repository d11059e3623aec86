"""Random numbers that depend on where they are used, and not on how the batch is divided."""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.axes import TENSOR
from ginrail.base.errors import UsageError
from ginrail.core.frame import Alias, Frame, current_frame
from ginrail.core.sequences import first_head, first_position


def next_key() -> jax.Array:
    """A fresh key, the same on every device. For noise on examples use `example_keys`."""
    frame = current_frame()
    key = key_for(frame, frame.next_use("key"))
    start = frame.seed.first_position
    return key if start is None else jax.random.fold_in(key, start)


def example_keys(batch_size: int) -> jax.Array:
    """[batch] fresh keys, each tied to its example's index in the global batch.

    Args:
        batch_size: the number of examples at hand, as in `len(x)`.
    """
    examples = current_frame().seed.first_example + jnp.arange(batch_size)
    return jax.vmap(jax.random.fold_in, (None, 0))(next_key(), examples)


def random_bits(shape: Sequence[int], shared_axes: Sequence[int] = ()) -> jax.Array:
    """Fresh uint32 noise.

    Each element is a hash of its coordinates in the global batch. That costs far less than
    `jax.random`, and no split into devices, microbatches or chunks can change it.

    Args:
        shape: [batch, length, ...], of the array that the noise is for.
        shared_axes: axes on which the noise has size 1, so that it broadcasts.
    """
    return bits_at(coordinates(shape), shared_axes)


def coordinates(shape: Sequence[int], heads_axis: int = 2) -> list[jax.Array]:
    """For each axis, the indices that this device's elements have in the global batch."""
    seed, split = current_frame().seed, current_frame().tensor
    # By axis, the offsets of what is at hand: some rows, a chunk, a stretch, some heads.
    starts = [(0, seed.first_example), (1, seed.first_position), (1, first_position())]
    if heads_axis < len(shape):
        starts.append((heads_axis, first_head(shape[heads_axis])))
    if split and split.by_features:
        starts.append((len(shape) - 1, jax.lax.axis_index(TENSOR) * shape[-1]))
    indices = []
    for axis in range(len(shape)):
        along = [size if i == axis else 1 for i, size in enumerate(shape)]
        offsets = (start for on, start in starts if on == axis and start is not None)
        indices.append(jax.lax.broadcasted_iota(jnp.int32, along, axis) + sum(offsets))
    return indices


def bits_at(indices: Sequence[jax.Array], shared_axes: Sequence[int] = ()) -> jax.Array:
    """Fresh noise for the elements with these indices, which broadcast together."""
    count = len(indices)
    if any(not -count <= axis < count for axis in shared_axes):
        raise UsageError(f"Noise with {count} axes can't be shared on axes {shared_axes}.")
    frame = current_frame()
    bits = jnp.asarray(_stable_hash(frame.next_use("key"), frame.seed.aliases))
    for word in jax.random.key_data(_root_key(frame)):
        bits = stir(bits, word)
    bits = bits.reshape((1,) * max((index.ndim for index in indices), default=0))
    for axis in sorted(set(range(count)) - {axis % count for axis in shared_axes}):
        bits = stir(bits, indices[axis])
    return bits


def stir(bits: jax.Array, counter: jax.Array) -> jax.Array:
    """New uint32 noise for each value of a counter. The constants are Wellons's lowbias32."""
    x = bits + counter.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def key_for(frame: Frame, name: str) -> jax.Array:
    return jax.random.fold_in(_root_key(frame), _stable_hash(name, frame.seed.aliases))


def _root_key(frame: Frame) -> jax.Array:
    frame.require_own_trace("draw a key")
    if frame.seed.key is None:
        raise UsageError("A layer needs random numbers, but the key is None. Pass a JAX key.")
    return frame.seed.key


def _stable_hash(name: str, aliases: Sequence[Alias]) -> jax.Array | np.uint32:
    """The hash of a name. Within a scan, of the name that the iteration's own layer has for it."""
    if not aliases:
        return np.uint32(zlib.crc32(name.encode()))
    *outer, alias = aliases
    if not name.startswith(f"{alias.paths[0]}/"):
        return _stable_hash(name, outer)
    names = [path + name.removeprefix(alias.paths[0]) for path in alias.paths]
    return jnp.asarray([_stable_hash(own, outer) for own in names])[alias.index]
