"""An array in one file or several, on a disk or in a bucket, of which only parts are read."""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ginrail.base.errors import RunFailure, first_line
from ginrail.base.paths import is_remote
from ginrail.data.loading import checksums

# A pass over an array reads so much at a time.
_PASS_BYTES = 2**22


class Descriptor:
    """A file that stays readable for as long as this lives, even if it is deleted."""

    def __init__(self, path: Any) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class Segment(NamedTuple):
    """The rows that lie in one file."""

    path: str
    rows: int
    # The bytes before the first row.
    header: int = 0
    # If the file has checksums, their seed.
    seed: int | None = None
    # If it must stay as it is, its `size_and_time`.
    stamp: tuple[int, int] | None = None
    descriptor: Descriptor | None = None


def size_and_time(path: str) -> tuple[int, int] | None:
    stat = None if is_remote(path) else Path(path).stat()
    return stat and (stat.st_size, stat.st_mtime_ns)


def opened(segments: Sequence[Segment], dtype: Any, row_shape: Sequence[int] = ()) -> "StoredArray":
    starts = np.cumsum([0, *(segment.rows for segment in segments)])
    return StoredArray(segments.__getitem__, starts, np.dtype(dtype), (int(starts[-1]), *row_shape))


def spans(array: Any, starts: Any, stops: Any) -> list[np.ndarray]:
    """`array[start:stop]` for each pair. What isn't in memory has a `read` for all at once."""
    pairs = list(zip(map(int, starts), map(int, stops), strict=True))
    if not isinstance(array, np.ndarray):
        return array.read(pairs)
    return [array[start:stop] for start, stop in pairs]


def in_parts(array: Any) -> Iterator[np.ndarray]:
    """All its rows, a few megabytes at a time."""
    step = rows_in(array, _PASS_BYTES)
    return (np.asarray(array[start : start + step]) for start in range(0, len(array), step))


def sample_of(array: Any, count: int, size: int) -> list[np.ndarray]:
    """So many parts of `size` bytes, from its start to its end. Of a small array, that is all."""
    step = rows_in(array, size)
    count, room = min(count, math.ceil(len(array) / step)), max(0, len(array) - step)
    starts = [n * room // max(1, count - 1) for n in range(count)]
    return spans(array, starts, [start + step for start in starts])


def rows_in(array: Any, size: int) -> int:
    """How many of its rows fit in `size` bytes, but at least one."""
    return max(1, size // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))


class Scan:
    """For many short slices, each near the last, which then share one read."""

    def __init__(self, array: "StoredArray") -> None:
        self._array, self._start, self._held = array, 0, np.empty(0, array.dtype)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        if start < self._start or stop > self._start + len(self._held):
            self._start, self._held = start, np.asarray(self._array[start : stop + _PASS_BYTES])
        return self._held[start - self._start : stop - self._start]


class _Piece(NamedTuple):
    """Some bytes of one segment's rows, and where they lie in its file."""

    segment: Segment
    start: int
    stop: int
    in_file: tuple[int, int]

    def taken_from(self, stored: bytes) -> bytes:
        segment, start, stop, (first, last) = self
        if len(stored) != last - first:
            raise EOFError(f"{segment.path} is cut short")
        if segment.seed is None:
            return stored
        if (content := checksums.verified(stored, segment.seed, start, stop)) is None:
            raise ValueError(f"{segment.path} is damaged")
        return content


@dataclass(frozen=True)
class StoredArray:
    """Slicing it reads nothing. `np.asarray` reads it all. What is read is checked."""

    segment: Callable[[int], Segment]
    # The first row of each segment, and the number of all rows.
    starts: np.ndarray
    dtype: np.dtype
    shape: tuple[int, ...]
    first: int = 0
    # Called when it can't be read. It says what the user can do.
    remedy: Callable[[], str] = lambda: "Check the files"
    # Sees all that is read.
    watch: Callable[[np.ndarray], None] | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "StoredArray":
        chosen = range(len(self))[rows]
        return replace(self, shape=(len(chosen), *self.shape[1:]), first=self.first + chosen.start)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        step = rows_in(self, 4 * _PASS_BYTES)
        for start in range(0, len(self), step):
            (whole[start : start + step],) = self.read([(start, start + step)])
        return whole

    def read(self, pairs: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        pieces = [list(self._pieces(start, min(stop, len(self)))) for start, stop in pairs]
        try:
            found = iter(_fetched(list(itertools.chain(*pieces))))
            joined = [b"".join([x.taken_from(next(found)) for x in some]) for some in pieces]
        except Exception as error:  # Each file system has errors of its own.
            reason = first_line(error)
            raise RunFailure(f"Can't read the data: {reason}. {self.remedy()}.") from None
        if self.watch:
            self.watch(np.frombuffer(b"".join(joined), self.dtype))
        return [np.frombuffer(x, self.dtype).reshape(-1, *self.shape[1:]) for x in joined]

    def _pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        width = self.dtype.itemsize * math.prod(self.shape[1:])
        start, stop = start + self.first, stop + self.first
        while start < stop:
            index = int(self.starts.searchsorted(start, "right")) - 1
            segment, begins = self.segment(index), int(self.starts[index])
            end = min(stop, begins + segment.rows)
            first, last = width * (start - begins), width * (end - begins)
            if segment.seed is None:
                in_file = segment.header + first, segment.header + last
            else:
                in_file = checksums.blocks_around(first, last, width * segment.rows)
            yield _Piece(segment, first, last, in_file)
            start = end


def _fetched(pieces: Sequence[_Piece]) -> list[bytes]:
    if pieces and is_remote(pieces[0].segment.path):
        return _downloaded(pieces)
    found = []
    # Not a memory map, which ends the process if its file is cut. Nor fsspec, which is slow here.
    for segment, some in itertools.groupby(pieces, lambda piece: piece.segment):
        file = segment.descriptor or Descriptor(segment.path)
        found += [os.pread(file.number, b - a, a) for a, b in (piece.in_file for piece in some)]
        if segment.stamp and segment.stamp != size_and_time(segment.path):
            raise ValueError(f"{segment.path} has changed since the run began")
    return found


def _downloaded(pieces: Sequence[_Piece]) -> list[bytes]:
    import fsspec

    ranges = [(piece.segment.path, *piece.in_file) for piece in pieces]
    system = fsspec.filesystem(ranges[0][0].partition("://")[0])
    found = system.cat_ranges(*map(list, zip(*ranges, strict=True)), on_error="raise")
    for content in found:
        if isinstance(content, Exception):
            raise content
    return found
