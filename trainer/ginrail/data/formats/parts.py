"""Arrays that are made in parts, each an entry of the cache, and then read as one.

Only a workspace has more than one part. The arrays never depend on how many there are.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from ginrail.base.paths import is_remote
from ginrail.data.formats import cache, workspace
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.stored_arrays import StoredArray

# So many bytes are one part, and four times as many are two: a terabyte has 4,096 of 256 MiB.
LEAST_BYTES = 2**16
# A longer array is hashed in blocks of this size, which can be done side by side.
HASHED_BYTES = 2**28


def cuts_in(size: int) -> list[int]:
    """Where parts of so many bytes would best meet."""
    count = math.isqrt(size // LEAST_BYTES) if workspace.current() else 1
    return [size * n // count for n in range(1, count)]


def slices_of(ends: np.ndarray) -> list[slice]:
    """Each part's items, given the byte at which each item ends."""
    stops = ends.searchsorted(cuts_in(int(ends[-1:].sum()))) + 1
    edges = [0, *sorted({*stops.tolist(), len(ends)})]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def cached(
    name: Any,
    version: Any,
    builds: Sequence[cache.Build],
    within: cache.Entry | None,
    doing: str,
    size: int,
    can_travel: bool = True,
) -> list[cache.Entry]:
    """As `cache.cached`, for each of the `builds`, which have `size` bytes to work on in all.

    `doing` labels the progress bar. Builds that `can_travel` may run in other processes.
    """
    name, version = cache.hash_of(name), cache.hash_of([version, len(builds)])

    def opened(number: int) -> cache.Entry | None:
        return cache.found((name, number), version, within)

    tasks = [
        functools.partial(cache.cached, (name, number), version, build, within)
        for number, build in enumerate(builds)
    ]
    if not (can_travel and (place := workspace.current())):
        return [task() for task in tasks]
    with ThreadPoolExecutor(32 if is_remote(place.folder) else 1) as pool:
        earlier = list(pool.map(opened, range(len(tasks))))
    left = [task for task, entry in zip(tasks, earlier, strict=True) if entry is None]
    new = iter(list(results(doing, left, size * len(left) // len(tasks))))
    return [entry or next(new) for entry in earlier]


def results(doing: str, tasks: Sequence[workspace.Task], size: int) -> Iterator[Any]:
    """Runs the tasks on the workspace's executor, with a progress bar."""
    place = workspace.current()
    with cache.progress(doing, len(tasks), " parts") as bar:
        for result in place.results(tasks, size) if place and tasks else ():
            bar.update()
            yield result


def joined(entries: Sequence[cache.Entry], name: str) -> StoredArray:
    first, *others = arrays = [entry.arrays[name] for entry in entries]
    whole = stored_arrays.opened([x.segment(0) for x in arrays], first.dtype, first.shape[1:])
    return replace(whole, remedy=first.remedy) if others else first


def as_one(entries: Sequence[cache.Entry]) -> cache.Entry:
    """Joins parts that have only arrays, and no facts of their own."""
    first, arrays = entries[0], {name: joined(entries, name) for name in entries[0].arrays}
    digest = digest_of(arrays, first, in_blocks=False) if entries[1:] else first.digest
    return replace(first, arrays=arrays, digest=digest)


def digest_of(arrays: Mapping[str, Any], within: cache.Entry, in_blocks: bool) -> str:
    """The digest that one entry with these arrays would have. `in_blocks` hashes a long array
    in parallel, which gives another."""

    def hashed(name: str, array: Any) -> str:
        step = stored_arrays.rows_in(array, HASHED_BYTES) if in_blocks else len(array) + 1
        blocks = [array[at : at + step] for at in range(0, len(array) or 1, step)]
        builds = [functools.partial(_hash, block) for block in blocks]
        size, is_long = len(array) * array.dtype.itemsize, len(blocks) > 1
        entries = cached(("hash", name, step), None, builds, within, "Hashing", size, is_long)
        hashes = [entry.facts["hash"] for entry in entries]
        return cache.hash_of(hashes) if is_long else hashes[0]

    def find() -> dict[str, str]:
        forms = {k: {"dtype": x.dtype.str, "shape": list(x.shape)} for k, x in arrays.items()}
        return {"digest": cache.digest_of(forms, {k: hashed(k, x) for k, x in arrays.items()})}

    return cache.cached_facts(("digest", in_blocks), None, find, within)["digest"]


def _hash(array: Any, draft: cache.Draft) -> None:
    digest = hashlib.sha256()
    for rows in stored_arrays.in_parts(array):
        digest.update(np.ascontiguousarray(rows))
        del rows  # Before the next are read.
    draft.facts["hash"] = digest.hexdigest()
