"""Examples of uneven length, batched with others of about their length."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ginrail.base.bookmarks import Cut, Place
from ginrail.data.loading.indexed import Examples, Indexed
from ginrail.data.loading.sources import HostShard
from ginrail.data.tokenizers import PADDING

# A longer pool wastes less on padding, and makes batches less random.
POOL_BATCHES = 100


class Padded(Indexed):
    """A training batch is as wide as the first of `buckets` that holds it, so that there is one
    compilation for each. In evaluation, all batches are as wide as the longest example."""

    def __init__(
        self,
        lengths: np.ndarray,
        buckets: Sequence[int],
        batch: Callable[[np.ndarray, int], Examples],
        widest: int | None = None,
    ) -> None:
        self._lengths, self._batch, longest = lengths, batch, widest or int(lengths.max())
        self._widths = [*sorted(width for width in buckets if width < longest), longest]

    @functools.cached_property
    def mean_length(self) -> float:
        return float(self._lengths.mean())

    def count(self, training: bool) -> int:
        return len(self._lengths)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        return self._batch(indices, self._widths[-1])

    def cut(self, lengths: Sequence[int], batch_size: int) -> Cut:
        return Cut(batch_size, widths=tuple(map(int, self._widths)) if batch_size else ())

    def rest_of(self, place: Place) -> "Padded":
        rest, key = self, (place.seed, place.epoch)
        for cut in place.cuts[:-1]:
            order = rest._batches(cut, *key).ravel() if cut.size else rest.order(*key)
            rest = rest._without(order[: cut.taken])
        if place.cuts[-1].widths:
            return Padded(rest._lengths, place.cuts[-1].widths, rest._batch, self._widths[-1])
        return rest

    def shuffled(self, shard: HostShard, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        batches = self._batches(Cut(shard.batch_size), seed, epoch)
        for indices in batches[skip // shard.batch_size :]:
            width = self._widths[bisect.bisect_left(self._widths, self._lengths[indices].max())]
            yield self._batch(indices[shard.rows], width)

    def _batches(self, cut: Cut, seed: int, epoch: int) -> np.ndarray:
        rng, count, size = np.random.default_rng([seed, epoch]), len(self._lengths), cut.size
        order = np.resize(rng.permutation(count), -(-count // size) * size)
        buckets = np.searchsorted(cut.widths or self._widths, self._lengths[order])
        order = order[np.lexsort((buckets, np.arange(len(order)) // (POOL_BATCHES * size)))]
        return rng.permutation(order.reshape(-1, size))

    def _without(self, read: np.ndarray) -> "Padded":
        rest = np.delete(np.arange(len(self._lengths)), read)

        def batch(indices: np.ndarray, width: int) -> Examples:
            return self._batch(rest[indices], width)

        return Padded(self._lengths[rest], self._widths, batch, self._widths[-1])


def pad(
    sequences: Sequence[Sequence[int] | np.ndarray], width: int, padding: int = PADDING
) -> np.ndarray:
    rows = np.full((len(sequences), width), padding, np.int32)
    for row, tokens in zip(rows, sequences, strict=True):
        row[: len(tokens)] = tokens
    return rows
