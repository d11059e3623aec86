"""Arrays that are read or made only when they are needed, so that a few at a time take memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from ginrail.core.frame import ByPath
from ginrail.parallel.hardware import return_freed_memory

T = TypeVar("T")
# From some keys to their arrays.
Source = Callable[[list[Any]], Sequence[jax.Array]]

# A state goes to storage or comes from there in about so many batches, unless they would be tiny.
BATCHES, LEAST_BATCH_BYTES = 32, 2**23


@dataclass(frozen=True, eq=False)
class Lazy:
    """The array that `source([key])` gives."""

    shape: tuple[int, ...]
    dtype: Any
    bytes_per_device: int
    source: Source
    key: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def from_storage(shapes: ByPath, read: Callable[[ByPath], ByPath]) -> ByPath:
    """The arrays of these placed shapes. `read` is given a batch of those at a time.

    A reading has a cost of its own, so a batch of the smallest is read now. The others are `Lazy`.
    """
    limit = batch_bytes(shapes)

    def source(names: list[str]) -> list[jax.Array]:
        arrays: ByPath = {}
        for batch in batches({name: shapes[name] for name in names}, limit):
            arrays |= read(batch)
            return_freed_memory()
        return [arrays[name] for name in names]

    by_size = sorted(shapes, key=lambda name: (bytes_per_device(shapes[name]), name))
    small = next(batches({name: shapes[name] for name in by_size}, LEAST_BATCH_BYTES), {})
    return lazily(shapes, source) | read(small)


def lazily(shapes: ByPath, source: Source) -> ByPath:
    """A `Lazy` for each of the shapes, which `source` knows by its name."""
    return {k: Lazy(x.shape, x.dtype, bytes_per_device(x), source, k) for k, x in shapes.items()}


def fetched(tree: T) -> T:
    """With an array for each `Lazy`. A source is asked for all of its own at once."""
    by_source: dict[Source, list[Lazy]] = defaultdict(list)
    for x in dict.fromkeys(x for x in jax.tree.leaves(tree) if isinstance(x, Lazy)):
        by_source[x.source].append(x)
    arrays: dict[Lazy, jax.Array] = {}
    for source, own in by_source.items():
        arrays |= zip(own, source([x.key for x in own]), strict=True)
    return jax.tree.map(lambda x: arrays[x] if isinstance(x, Lazy) else x, tree) if arrays else tree


def streamed(trees: Sequence[T]) -> Iterator[T]:
    """Each fetched in turn. Small ones come together, in no more memory than the largest."""
    limit = max([LEAST_BATCH_BYTES, *map(bytes_per_device, trees)])
    for batch in batches(dict(enumerate(trees)), limit):
        yield from fetched(list(batch.values()))


def bytes_per_device(tree: Any) -> int:
    def of(x: Any) -> int:
        if isinstance(x, Lazy):
            return x.bytes_per_device
        sharding = getattr(x, "sharding", None)
        return math.prod(sharding.shard_shape(x.shape) if sharding else x.shape) * x.dtype.itemsize

    return sum(map(of, jax.tree.leaves(tree)))


def batch_bytes(tree: Any) -> int:
    """The most that a batch of these arrays takes on a device."""
    sizes = list(map(bytes_per_device, jax.tree.leaves(tree)))
    return max(min(sum(sizes), LEAST_BATCH_BYTES), sum(sizes) // BATCHES, *sizes)


def batches(arrays: Mapping[Any, Any], limit: int) -> Iterator[dict[Any, Any]]:
    """In order, and alike on all hosts."""
    batch: dict[Any, Any] = {}
    taken = 0
    for name, x in arrays.items():
        size = bytes_per_device(x)
        if batch and taken + size > limit:
            yield batch
            batch, taken = {}, 0
        batch[name], taken = x, taken + size
    if batch:
        yield batch
