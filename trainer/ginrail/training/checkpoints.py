"""Saving and reading checkpoints, with Orbax."""

import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from ginrail.background import started
from ginrail.core.frame import Arrays
from ginrail.errors import RunFailure, Stop, first_line
from ginrail.training import hosts
from ginrail.training.checksums import Damaged, table_of, verify
from ginrail.training.record import Record
from ginrail.training.state import TrainState


class Saver:
    """Writes in the background, and keeps the latest few checkpoints and the best.

    It doesn't use CheckpointManager, which holds back one host's failed save until the others
    time out, and can't open a folder in which one checkpoint's metadata is damaged.
    """

    def __init__(self, directory: epath.Path, keep: int, timeout: float) -> None:
        self._directory, self._keep, self._timeout = directory, keep, timeout
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(), timeout_secs=math.ceil(timeout)
        )
        self._step, self._deadline = 0, 0.0
        self._under_way: Future[None] | None = None

    def save(self, state: TrainState, record: Record) -> None:
        """Returns once the arrays have left the devices."""
        self.wait()
        arrays = {name: _plain(x) for name, x in state.by_name().items()}
        sealed = replace(
            record, constants=state.variables.constants, arrays=table_of(arrays)
        ).sealed()
        items = ocp.args.Composite(
            record=ocp.args.JsonSave(sealed), arrays=ocp.args.PyTreeSave(_with_elements(arrays))
        )
        best = (record.best_evaluation or {}).get("step")
        self._step, self._deadline = record.step, time.monotonic() + self._timeout
        path = self._directory / str(self._step)
        self._under_way = started(lambda: self._checkpointer.save(path, args=items))
        self.wait()
        self._under_way = started(lambda: self._finish(best))

    def check(self) -> None:
        """Raises if the save under way has failed or is overdue."""
        if self._under_way and (self._under_way.done() or time.monotonic() > self._deadline):
            self.wait()

    def wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        try:
            if under_way:
                under_way.result(max(0, self._deadline - time.monotonic()))
        except Exception as error:
            slow = f"it took over {self._timeout:g} s (Trainer.checkpoint_timeout)"
            raise RunFailure(
                f"Couldn't save step {self._step} in {self._directory}: "
                f"{slow if isinstance(error, TimeoutError) else _reason(error)}.\n"
                "Earlier checkpoints are intact. Fix the cause and run the same command to resume."
            ) from error

    def _finish(self, best: float | None) -> None:
        self._checkpointer.wait_until_finished()
        if hosts.is_primary():
            steps = sorted(int(p.name) for p in self._directory.iterdir() if p.name.isdecimal())
            for step in set(steps[: -self._keep]) - {best}:
                (self._directory / str(step)).rmtree()


def is_finished(path: epath.Path) -> bool:
    """Whether the save that wrote this folder reached its end."""
    return path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path)


def read_record(path: epath.Path) -> Record:
    with _reading():
        record = Record.unsealed(ocp.JsonCheckpointHandler().restore(path / "record"), path)
        if record.step != int(path.name):
            raise ValueError(f"it holds step {record.step}")
    return record


def read_arrays(path: epath.Path, record: Record, wanted: Arrays) -> Arrays:
    """Reads arrays straight into the shapes and shardings `wanted`, and verifies them."""
    plain = {name: _plain_shape(x) for name, x in wanted.items()}
    arrays = {name: jnp.zeros_like(x, device=x.sharding) for name, x in plain.items() if not x.size}
    with _reading():
        item = _with_elements(plain)
        arguments = ocp.args.PyTreeRestore(
            item, ocp.checkpoint_utils.construct_restore_args(item), partial_restore=True
        )
        arrays |= ocp.PyTreeCheckpointHandler().restore(path / "arrays", args=arguments)
        if absent := [name for name in plain if not isinstance(arrays.get(name), jax.Array)]:
            raise ValueError(f"it lacks '{absent[0]}'")
    verify(arrays, record.arrays)
    return {
        name: jax.random.wrap_key_data(arrays[name]) if _is_key(x) else arrays[name]
        for name, x in wanted.items()
    }


def misfits(record: Record, wanted: Arrays) -> Iterator[str]:
    """Why arrays can't be read from this checkpoint: Orbax would cast or cut them silently."""
    for name, x in wanted.items():
        needed = f"{_plain_shape(x).dtype.name}{list(_plain_shape(x).shape)}"
        if (entry := record.arrays.get(name)) is None:
            yield f"it has no '{name}'"
        elif (stored := f"{entry['dtype']}{list(entry['shape'])}") != needed:
            yield f"its '{name}' is {stored}, not {needed}"


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Damage raises errors of any type, and perhaps on one host alone."""
    problem = None
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        problem = _reason(error)
    if hosts.anyone(problem is not None):
        raise Damaged(problem or "another host couldn't read it")


def _reason(error: BaseException) -> str:
    """The error at the root, without TensorStore's pages of detail."""
    while error.__cause__ is not None:
        error = error.__cause__
    if "No space left on device" in str(error):
        return "the disk is full (No space left on device)"
    return first_line(error)


def _with_elements(arrays: Arrays) -> Arrays:
    # Orbax refuses arrays of size 0. The record has their shapes.
    return {name: x for name, x in arrays.items() if x.size}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _plain_shape(x: Any) -> Any:
    return jax.eval_shape(_plain, x).update(sharding=x.sharding) if _is_key(x) else x
