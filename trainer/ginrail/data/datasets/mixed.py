"""The order in which a Mixture takes its sources' examples."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ginrail.base.bookmarks import Bookmark, Cut, Place
from ginrail.base.errors import UsageError
from ginrail.base.stages import Staged, at_step, stages_of
from ginrail.data.datasets.synthetic import Synthetic
from ginrail.data.datasets.windows import Windows
from ginrail.data.loading.epochs import Epochs
from ginrail.data.loading.indexed import Examples, Indexed
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import HostShard


class Mixed(Indexed):
    """Training is one endless epoch, in which each source goes through its own.

    Narrower sources' inputs are filled up with `padding`, and their other arrays with 0.
    """

    def __init__(
        self, sources: Sequence[Any], weights: Staged[Sequence[float]], padding: int
    ) -> None:
        if not all(
            isinstance(s, Indexed) and not isinstance(s, Synthetic | Mixed) for s in sources
        ):
            raise UsageError(
                "Mixture.sources must be read by index: files, arrays or ArrayRecord, with no "
                "crops or flips. Join tf.data sources in a Pipeline."
            )
        self._sources: Sequence[Indexed] = sources
        self.weights, self._padding = weights, padding
        lengths = [stages_of(x.lengths) if isinstance(x, Windows) else {} for x in sources]
        if any(len(x) > 1 for x in lengths) and any(x != lengths[0] for x in lengths):
            raise UsageError(
                "Text.seq_len has stages, so all of Mixture.sources must be Text, with those same "
                "stages. Bind it once, with no scope."
            )
        self._lengths = [*max(lengths, key=len).values()]
        firsts = [_arrays(source.read(np.zeros(1, int), None)) for source in sources]
        shapes = [{name: x.shape[1:] for name, x in first.items()} for first in firsts]
        can_pad = all(isinstance(source, Padded) for source in sources)
        if any(s != shapes[0] and not (can_pad and s.keys() == shapes[0].keys()) for s in shapes):
            raise UsageError(f"Mixture.sources must give examples of one shape, not {shapes}.")
        self._shapes = {name: max(x[name] for x in shapes) for name in shapes[0]}
        self._dtypes = {name: np.result_type(*(x[name] for x in firsts)) for name in shapes[0]}

    def count(self, training: bool) -> int:
        return sum(source.count(training) for source in self._sources)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        owners, places = (x[indices] for x in self._interleaved)
        groups = [(np.flatnonzero(owners == n), s) for n, s in enumerate(self._sources)]
        return self._joined([(rows, s.read(places[rows], None)) for rows, s in groups if len(rows)])

    def shuffled(self, shard: HostShard, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        places = tuple(
            Place("", seed_of(seed, n), 0, (x.cut(self._lengths, 0) or Cut(),))
            for n, x in enumerate(self._sources)
        )
        start = Bookmark(1, seed, 0, weights=tuple(at_step(self.weights, 1)), places=places)
        sources = list(map(Epochs, self._sources))
        for first in itertools.count(skip, shard.batch_size):
            yield self.drawn(sources, start, first + shard.rows)

    def drawn(self, sources: Sequence[Epochs], now: Bookmark, ahead: np.ndarray) -> Examples:
        """The examples that are so far `ahead` of the bookmark."""
        owners, numbers = owners_of(now.weights, now.drawn + ahead)
        groups = []
        for n, before in enumerate(counts_among(now.weights, 0, now.drawn)):
            rows = np.flatnonzero(owners == n)
            found = sources[n].read(now.places[n], seed_of(now.seed, n), numbers[rows] - before)
            groups += [(rows[own], examples) for own, examples in found]
        return self._joined(groups, now.length)

    @functools.cached_property
    def _interleaved(self) -> tuple[np.ndarray, np.ndarray]:
        """So that a limit on evaluation cuts all sources alike."""
        counts = [source.count(training=False) for source in self._sources]
        places = np.concatenate([np.arange(count) for count in counts])
        order = np.argsort(places / np.repeat(counts, counts), kind="stable")
        return np.repeat(range(len(counts)), counts)[order], places[order]

    def _joined(self, groups: Sequence[tuple[np.ndarray, Examples]], length: int = 0) -> Examples:
        count = sum(len(rows) for rows, _ in groups)
        batch = {
            name: np.zeros((count, length) if length else (count, *shape), self._dtypes[name])
            for name, shape in self._shapes.items()
        }
        if self._padding:
            batch["input"].fill(self._padding)
        for rows, examples in groups:
            for name, x in _arrays(examples).items():
                place: Any = rows, *map(slice, x.shape[1:])
                batch[name][place] = x
        target = batch.pop("target")
        return batch, target


def seed_of(seed: int, source: int) -> int:
    return seed + (source << 32)


def owners_of(weights: tuple[float, ...], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the examples with these numbers: the source, and the number among that source's."""
    owners, own = np.full(len(numbers), -1), np.zeros(len(numbers), np.int64)
    for index, (share, whole) in enumerate(_shares(weights)):
        taken = numbers * share // whole
        is_own = ((numbers + 1) * share // whole > taken) & (owners < 0)
        owners[is_own], own[is_own], numbers = index, taken[is_own], numbers - taken
    return owners, own


def counts_among(weights: tuple[float, ...], first: int, count: int) -> list[int]:
    """Each source's, among so many examples from the `first` on."""
    counts, stop = [], first + count
    for share, whole in _shares(weights):
        before, after = first * share // whole, stop * share // whole
        counts.append(after - before)
        first, stop = first - before, stop - after
    return counts


@functools.cache
def _shares(weights: tuple[float, ...]) -> list[tuple[int, int]]:
    """Each source takes its share of what the ones before it have left."""
    shares = (Fraction(x and x / sum(weights[n:])) for n, x in enumerate(weights))
    return [x.limit_denominator(10**6).as_integer_ratio() for x in shares]


def _arrays(examples: Examples) -> dict[str, np.ndarray]:
    return {**examples[0], "target": examples[1]}
