"""Going through a source's epochs, from any place in one."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ginrail.base.bookmarks import Place
from ginrail.data.loading.indexed import Examples, Indexed


class Epochs:
    """The methods' `seed` is for the epochs that have yet to begin."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._rests = functools.lru_cache(4)(lambda x: source.rest_of(x))
        self._orders = functools.lru_cache(2)(lambda x: self.rest(x).order(x.seed, x.epoch))

    def rest(self, place: Place) -> Any:
        """A source of the examples that were unread when the length or batch size last changed."""
        return self._rests(place.at(0)) if isinstance(self.source, Indexed) else self.source

    def size(self, place: Place, batch_size: int = 1) -> int | None:
        """The examples in a whole epoch's batches, if that is known."""
        return self._left(place.in_later_epoch(0, 1, 0), batch_size)

    def progress(self, place: Place) -> float | None:
        """How many epochs have been read, if that is known."""
        size, left = self.size(place), self._left(place, 1)
        return None if left is None or not size else place.epoch + max(0, 1 - left / size)

    def moved(self, place: Place, seed: int, count: int, batch_size: int = 1) -> Place:
        """The place `count` examples on, in a source of known size. An epoch ends with a full
        batch."""
        left = self._left(place, batch_size) or 0
        if count < left:
            return place.at(place.taken + count)
        epochs, taken = divmod(count - left, self.size(place, batch_size) or 1)
        return place.in_later_epoch(seed, 1 + epochs, place.taken + count - taken).at(taken)

    def read(
        self, place: Place, seed: int, ahead: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Examples]]:
        """The examples that lie so many `ahead` of the place. For each epoch that they reach into,
        it yields their indices in `ahead`, and the examples."""
        rows = np.arange(len(ahead))
        while len(rows):
            place, ahead = self.moved(place, seed, int(ahead.min())), ahead - ahead.min()
            is_here = ahead < self._left(place, 1)
            indices = self._orders(place.at(0))[place.taken + ahead[is_here]]
            yield rows[is_here], self.rest(place).read(indices, (place.seed, place.epoch))
            rows, ahead = rows[~is_here], ahead[~is_here]

    def _left(self, place: Place, batch_size: int) -> Any:
        count = getattr(self.rest(place), "epoch_size", None)
        return count and max(0, -(-(count - place.taken) // batch_size) * batch_size)
