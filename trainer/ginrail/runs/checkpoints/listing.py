"""The checkpoints in a folder, by their records. It involves no other host and no device."""

import itertools
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from etils import epath

from ginrail.base.errors import Stop
from ginrail.base.paths import is_remote, names_in, write_whole
from ginrail.runs.checkpoints.damage import is_in_contents
from ginrail.runs.record import Record

_RECORD = "record/metadata"
# A bucket can't rename a folder, so Orbax writes this last.
_COMMITTED = "commit_success.txt"
# Written before a deletion begins, so that no reader takes what is left for damage.
_PRUNED = "_PRUNED_BY_GINRAIL"


def steps_in(directory: epath.Path) -> list[int]:
    """Finished or not."""
    return sorted(int(name) for name in names_in(directory) if is_step(name))


def finished_steps(directory: epath.Path) -> list[int]:
    steps = steps_in(directory)
    # In a bucket, each takes a request.
    with ThreadPoolExecutor(32) as pool:
        each = pool.map if is_remote(directory) else map
        are_finished = each(is_finished, [directory / str(step) for step in steps])
        return list(itertools.compress(steps, are_finished))


def is_step(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


def is_finished(path: epath.Path) -> bool:
    """Whether the save that wrote this folder reached its end, and no deletion has begun."""
    if not is_remote(path):
        return not is_pruned(path)
    names = names_in(path)
    return _COMMITTED in names and _PRUNED not in names


def is_pruned(path: epath.Path) -> bool:
    return (path / _PRUNED).exists()


def read_record(path: epath.Path) -> Record:
    record = Record.unsealed(json.loads((path / _RECORD).read_bytes()), path)
    if record.step != int(path.name):
        raise ValueError(f"it holds step {record.step}")
    return record


def replace_record(path: epath.Path, record: Record) -> None:
    write_whole(path / _RECORD, json.dumps(record.sealed()).encode())


def record_if_ours(path: epath.Path) -> Record | None:
    """None if the folder is someone else's, unfinished or damaged."""
    try:
        return read_record(path) if is_finished(path) else None
    except Exception as error:
        if isinstance(error, Stop) or not is_in_contents(error):
            raise
        return None


def keep_for_good(path: epath.Path) -> None:
    """Marks a checkpoint as one that is never pruned."""
    if path.exists() and (record := record_if_ours(path)):
        replace_record(path, replace(record, is_permanent=True))


def prune(directory: epath.Path, keep: int, spared: Collection[float | None]) -> set[int]:
    """Deletes all but the latest few. Returns the steps that it found must stay for good."""
    staying = set()
    for step in steps_in(directory)[: -keep or None]:
        if step not in spared:
            record = record_if_ours(path := directory / str(step))
            if (record and not record.is_permanent) or is_pruned(path):
                delete(path)
            else:
                staying.add(step)
    return staying


def delete(path: epath.Path) -> bool:
    """Whether it is gone: someone may have put a file of their own there, which stays.

    If this is cut short, the next pruning or resume finishes it.
    """
    (path / _PRUNED).write_bytes(b"")
    found = names_in(path)
    for name in ("arrays", "_CHECKPOINT_METADATA", _COMMITTED, "record", _PRUNED):
        if name in found:
            (path / name).rmtree() if name in ("arrays", "record") else (path / name).unlink()
    if is_empty := not names_in(path):
        path.rmtree(missing_ok=True)  # A hierarchical bucket has real folders, as a disk has.
    return is_empty
