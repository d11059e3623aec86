"""Choosing the newest checkpoint that is intact."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ginrail.base.errors import RunFailure, UsageError
from ginrail.base.paths import is_remote, names_in, unused_path
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.core.variables import frozen
from ginrail.parallel import hosts
from ginrail.parallel.messages import warn
from ginrail.runs.checkpoints import listing, storage
from ginrail.runs.checkpoints.damage import Damaged, read_or_prove_damage
from ginrail.runs.record import Record
from ginrail.runs.state import COMPANIONS, TrainState

SET_ASIDE = "set_aside"
# A user's own copy, such as 500.backup, stays where it is.
_OURS = re.compile(r"[1-9]\d*(\.orbax-checkpoint-tmp.*)?")

# From a checkpoint's record to the shapes and shardings to read. It may refuse the record.
Wanted = Callable[[Record], TrainState]
T = TypeVar("T")
# It fetches what it needs of the arrays, most of which are `Lazy`. If that shows damage, it is
# called again with the checkpoint before.
Reader = Callable[[TrainState, Record], T]


def restore(
    directory: epath.Path, wanted: Wanted, read: Reader[T], tidy: bool, step: int | None = None
) -> T | None:
    """None if nothing was ever saved. With `tidy`, what isn't intact is moved out of the way."""
    while True:
        finished, unfinished = read_or_prove_damage(lambda: _saves_in(directory), directory)
        if step is not None and finished and step not in finished:
            steps = ", ".join(map(str, finished))
            raise UsageError(f"{directory} has no step {step}. It has {steps}.")
        paths = [directory / str(x) for x in reversed(finished) if step in (None, x)]
        found, faults, failure = _first_intact(paths, wanted, read)
        # A reader holds no lock, so a live run may have pruned what it was reading.
        may_be_overtaken = (faults or failure) and not tidy and hosts.is_alone()
        if not may_be_overtaken or listing.finished_steps(directory) == finished:
            break
    if failure:
        raise failure
    if finished and not found:
        raise RunFailure(
            f"No checkpoint in {directory} is intact, and all were left as they are.\n"
            + "".join(f"  {path.name} {fault}\n" for path, fault in faults.items())
            + "Restore one from a backup, or start again in another --output_dir."
        )
    if tidy:
        _clear_away(faults, unfinished)
    else:
        for path, fault in faults.items():
            warn(f"Checkpoint {path} {fault}. Skipping it.")
    return found


def stored_shapes(record: Record) -> TrainState:
    """The model's variables as the checkpoint has them, so that no data is needed to read it."""

    def under(prefix: str) -> dict[str, Any]:
        return {
            name.removeprefix(prefix): jax.ShapeDtypeStruct(x["shape"], jnp.dtype(x["dtype"]))
            for name, x in record.arrays.items()
            if name.startswith(prefix)
        }

    variables = Variables(under("params/"), under("state/"), _constants_of(record))
    return TrainState(variables, average=under("average/") or None)


def _saves_in(directory: epath.Path) -> tuple[list[int], list[epath.Path]]:
    """The steps that are finished, and the folders of those that aren't."""
    names = names_in(directory)
    finished = listing.finished_steps(directory)
    others = sorted(set(names) - set(map(str, finished)))
    return finished, [directory / name for name in others if _OURS.fullmatch(name)]


def _first_intact(
    paths: list[epath.Path], wanted: Wanted, read: Reader[T]
) -> tuple[T | None, dict[epath.Path, str], RunFailure | None]:
    """Its contents, the damage to those before it, and any failure that ended the search."""
    faults: dict[epath.Path, str] = {}
    for path in paths:
        try:
            record = read_or_prove_damage(functools.partial(listing.read_record, path), path)
            return read(_opened(path, record, wanted(record)), record), faults, None
        except Damaged as damage:
            faults[path] = f"is damaged: {damage}"
        except RunFailure as failure:
            return None, faults, failure
    return None, faults, None


def _opened(path: epath.Path, record: Record, shapes: TrainState) -> TrainState:
    # The config may have added a control, such as a dropout rate, which starts at its default.
    defaults = shapes.control_defaults()
    added = {f"state/{k}": np.float32(x) for k, x in defaults.items() if k not in record.constants}
    named = shapes.by_name()
    wanted = {name: x for name, x in named.items() if name not in added}
    _require_fit(path, record, wanted)
    arrays = storage.open_arrays(path, record, wanted)
    arrays |= jax.device_put(added, {name: named[name].sharding for name in added})
    state = shapes.filled(arrays)
    # The model's constants are as they were stored. Controls and the library's own, which have a
    # '#', follow the config.
    stored = {k: x for k, x in _constants_of(record).items() if k not in defaults and "#" not in k}
    constants = {key: stored.get(key, x) for key, x in shapes.variables.constants.items()}
    return state._replace(variables=replace(state.variables, constants=constants))


def _require_fit(path: epath.Path, record: Record, wanted: ByPath) -> None:
    problems = list(storage.mismatches(record, wanted))
    problems += [
        f"the model has no '{name}'"
        for name in record.arrays
        if name.startswith("params/") and COMPANIONS not in name and name not in wanted
    ]
    if problems:
        raise UsageError(
            f"Checkpoint {path} doesn't fit this model and optimizer: {problems[0]}, among "
            f"{len(problems)} difference(s). Undo the change, or use another --output_dir."
        )


def _constants_of(record: Record) -> dict[str, Any]:
    return {key: frozen(value) for key, value in record.constants.items()}


def _clear_away(damaged: dict[epath.Path, str], unfinished: list[epath.Path]) -> None:
    with hosts.together():
        pass  # No host is still listing.
    faults = damaged | dict.fromkeys(unfinished, "is unfinished")
    with hosts.together():
        for path, fault in faults.items() if hosts.is_primary() else ():
            if listing.is_pruned(path):
                listing.delete(path)
            elif path not in damaged and is_remote(path) and listing.delete(path):
                # A bucket moves a folder by copying it, and a cut save is of no use.
                warn(f"Checkpoint {path.name} {fault}. Deleted it.")
            else:
                warn(f"Checkpoint {path.name} {fault}. Moved it to {_set_aside(path)}.")


def _set_aside(path: epath.Path) -> epath.Path:
    target = unused_path(path.parent / SET_ASIDE / path.name.partition(".")[0])
    target.parent.mkdir(exist_ok=True)
    # In a bucket, a folder exists only once it has a file.
    (target.parent / "README").write_text(
        "Damaged or unfinished checkpoints. Nothing reads them.\n"
    )
    path.rename(target)
    return target
