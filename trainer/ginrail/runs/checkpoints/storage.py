"""Saving and reading checkpoints' arrays, with Orbax."""

import contextlib
import functools
import hashlib
import json
import math
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from ginrail.base.background import started
from ginrail.base.errors import RunFailure
from ginrail.base.paths import plainly_named
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.parallel import hosts
from ginrail.parallel.messages import only_warning
from ginrail.runs.checkpoints import listing
from ginrail.runs.checkpoints.batched import batched_handler
from ginrail.runs.checkpoints.checksums import table_of, verify
from ginrail.runs.checkpoints.damage import Damaged, is_in_contents, read_or_prove_damage, reason
from ginrail.runs.checkpoints.listing import read_record
from ginrail.runs.lazy import fetched, from_storage
from ginrail.runs.record import Record
from ginrail.runs.state import TrainState


class CheckpointWriter:
    """Writes in the background. A save has succeeded only once its files were opened again.

    It doesn't use CheckpointManager, which holds back one host's failed save until the others
    time out, and can't open a folder in which one checkpoint's metadata is damaged.
    """

    def __init__(self, directory: epath.Path, timeout: float, kept: Collection[int] = ()) -> None:
        """`kept` are steps that are known to stay for good."""
        timeout = min(timeout, 1e6)  # Eleven days. Longer waits overflow the libraries' clocks.
        self._directory, self._timeout = directory, timeout
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(
                arrays=batched_handler(), record=ocp.JsonCheckpointHandler()
            ),
            timeout_secs=math.ceil(timeout),
        )
        self._step, self._deadline = 0, 0.0
        self._under_way: Future[None] | None = None
        self._pruning: Future[None] | None = None
        self._frozen: dict[str, dict[str, Any]] = {}
        self._frozen_folder = ""
        self._kept = set(kept)

    def save_frozen(self, params: ByPath, step: int) -> None:
        """Once for a run: every checkpoint after it refers to these, and leaves them out."""
        arrays = TrainState(Variables(params)).by_name()
        self._frozen = table_of(arrays)
        digest = hashlib.sha256(json.dumps(self._frozen).encode()).hexdigest()[:16]
        self._frozen_folder = f"frozen-{digest}"
        if not self.has_frozen():
            self._write(self._frozen_folder, step, arrays, None)

    def has_frozen(self) -> bool:
        """Whether they are in place, as someone may have deleted them since."""
        self.wait()
        shapes, opens = {name: tuple(x["shape"]) for name, x in self._frozen.items()}, True
        try:
            _reopen(self._directory / self._frozen_folder, shapes)
        except Exception as error:
            if not is_in_contents(error):
                raise
            opens = False
        return not hosts.anyone(not opens)

    def save(self, state: TrainState, record: Record) -> None:
        """Returns once the arrays, which may be `Lazy`, have left the devices."""
        self.wait()
        arrays = {name: _plain(x) for name, x in state.by_name().items()}
        complete = replace(
            record,
            constants=state.variables.constants,
            arrays=table_of(arrays) | self._frozen,
            frozen=list(self._frozen),
            frozen_folder=self._frozen_folder,
            kept=sorted(self._kept),
        )
        if record.is_permanent:
            self._kept.add(record.step)
        self._write(str(record.step), record.step, arrays, complete)

    def prune(self, keep: int, best: float | None) -> None:
        """In the background, once the save under way has succeeded."""
        saving = self._under_way

        def delete() -> None:
            if saving is None or saving.exception() is None:
                with only_warning("delete old checkpoints"):
                    self._kept |= listing.prune(self._directory, keep, {best, *self._kept})

        if hosts.is_primary():
            self._pruning = started(delete)

    def check(self) -> None:
        """Raises if the save under way has failed or is overdue."""
        if self._under_way and (self._under_way.done() or time.monotonic() > self._deadline):
            self._wait_for_save()

    def wait(self) -> None:
        self._wait_for_save()
        if self._pruning:
            with only_warning("delete old checkpoints in time"):
                self._pruning.result(self._timeout)

    def close(self) -> None:
        """Ends Orbax's thread, of which a process would gain one with each run."""
        self.wait()
        self._checkpointer.close()

    def _wait_for_save(self) -> None:
        under_way, self._under_way = self._under_way, None
        try:
            if under_way:
                under_way.result(max(0, self._deadline - time.monotonic()))
        except Exception as error:
            slow = f"it took over {self._timeout:g} s (Trainer.checkpoint_timeout)"
            raise RunFailure(
                f"Couldn't save step {self._step} in {self._directory}: "
                f"{slow if isinstance(error, TimeoutError) else reason(error)}.\n"
                "Earlier checkpoints are intact. Fix the cause and run the same command to resume."
            ) from error

    def _write(self, name: str, step: int, arrays: ByPath, record: Record | None) -> None:
        items = {"arrays": ocp.args.PyTreeSave(_with_elements(arrays))}
        items |= {"record": ocp.args.JsonSave(record.sealed())} if record else {}
        shapes, naming = {key: x.shape for key, x in arrays.items()}, contextlib.ExitStack()

        def start() -> None:
            # The run's folder is the one that is sure to exist.
            path = naming.enter_context(plainly_named(self._directory.parent))
            path = path / self._directory.name / name
            self._checkpointer.save(path, args=ocp.args.Composite(**items), force=record is None)

        def finish() -> None:
            with naming:
                self._checkpointer.wait_until_finished()
            if hosts.is_primary():
                _reopen(self._directory / name, shapes)
                if record:
                    read_record(self._directory / name)

        self._step, self._deadline = step, time.monotonic() + self._timeout
        self._under_way = started(start)
        self._wait_for_save()
        self._under_way = started(finish)


def open_arrays(path: epath.Path, record: Record, wanted: ByPath) -> ByPath:
    """Most are `Lazy`, so fetching one may show damage."""
    return from_storage(wanted, functools.partial(_read, path, record))


def _read(path: epath.Path, record: Record, wanted: ByPath) -> ByPath:
    """Reads arrays straight into the shapes and shardings `wanted`, and verifies them."""
    plain = {name: _plain_shape(x) for name, x in wanted.items()}
    arrays = {name: jnp.zeros_like(x, device=x.sharding) for name, x in plain.items() if not x.size}
    frozen = set(record.frozen)
    for folder, names in [
        (path, plain.keys() - frozen),
        (path.parent / record.frozen_folder, plain.keys() & frozen),
    ]:
        if item := _with_elements({name: plain[name] for name in names}):
            arrays |= read_or_prove_damage(functools.partial(_restore, folder, item), folder)
    verify(arrays, record.arrays)
    return {
        name: jax.random.wrap_key_data(arrays[name]) if _is_key(x) else arrays[name]
        for name, x in wanted.items()
    }


def mismatches(record: Record, wanted: ByPath) -> Iterator[str]:
    """Why arrays can't be read from this checkpoint: Orbax would cast or cut them silently."""
    for name, x in wanted.items():
        needed = f"{_plain_shape(x).dtype.name}{list(_plain_shape(x).shape)}"
        if (entry := record.arrays.get(name)) is None:
            yield f"it has no '{name}'"
        elif (stored := f"{entry['dtype']}{list(entry['shape'])}") != needed:
            yield f"its '{name}' is {stored}, not {needed}"


def _restore(folder: epath.Path, item: ByPath) -> ByPath:
    restore_args = ocp.checkpoint_utils.construct_restore_args(item)
    arguments = ocp.args.PyTreeRestore(item, restore_args, partial_restore=True)
    with plainly_named(folder) as plain:
        arrays = ocp.PyTreeCheckpointHandler().restore(plain / "arrays", args=arguments)
    if absent := [name for name in item if not isinstance(arrays.get(name), jax.Array)]:
        raise Damaged(f"it lacks '{absent[0]}'")
    return arrays


def _reopen(folder: epath.Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Opens each array as a restore would, but reads none into a device."""
    if not listing.is_finished(folder):
        raise Damaged("it is unfinished")
    with plainly_named(folder) as plain:
        stored = ocp.PyTreeCheckpointHandler().metadata(plain / "arrays").tree
    for name, shape in shapes.items():
        if math.prod(shape) and getattr(stored.get(name), "shape", None) != shape:
            raise Damaged(f"'{name}' can't be opened again")


def _with_elements(arrays: ByPath) -> ByPath:
    # Orbax refuses arrays of size 0. The record has their shapes.
    return {name: x for name, x in arrays.items() if x.size}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(x: Any) -> Any:
    return jax.random.key_data(fetched(x)) if _is_key(x) else x


def _plain_shape(x: Any) -> Any:
    return jax.eval_shape(_plain, x).update(sharding=x.sharding) if _is_key(x) else x
