"""A run or an export, opened for reading. That changes nothing, so it may still be training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from ginrail.base.direction import Goal, outdated
from ginrail.base.errors import Stop, UsageError
from ginrail.base.paths import as_path
from ginrail.base.ranges import Count, checked
from ginrail.core import Variables
from ginrail.data.tokenizers import Artifacts
from ginrail.parallel.hardware import memory_bytes
from ginrail.parallel.layouts import Layout, Replicated
from ginrail.parallel.messages import say, warn
from ginrail.runs.checkpoints import listing
from ginrail.runs.checkpoints.averaging import mean_of
from ginrail.runs.checkpoints.best import are_scored_alike, best_in
from ginrail.runs.checkpoints.restoring import Reader, restore, stored_shapes
from ginrail.runs.exports import weights
from ginrail.runs.folder import RunFolder
from ginrail.runs.lazy import bytes_per_device, fetched
from ginrail.runs.record import Record, Row
from ginrail.runs.state import TrainState, without_companions

T = TypeVar("T")
_Single = Literal["latest", "best"] | Count
# Several steps stand for the mean of their weights.
Checkpoint = _Single | list[Count]


class TooLarge(UsageError):
    """The weights don't fit the devices."""


@dataclass(frozen=True)
class StoredRun:
    """One checkpoint's weights, and what they depend on. It needs no model, data or Trainer."""

    state: TrainState
    record: Record
    artifacts: Artifacts

    @classmethod
    def open(
        cls,
        folder: RunFolder,
        layout: Layout,
        checkpoint: Checkpoint = "latest",
        goal: Goal | None = None,
        with_companions: bool = False,
        read: Callable[["StoredRun"], "StoredRun"] | None = None,
        check: Callable[["StoredRun"], None] = lambda _: None,
    ) -> "StoredRun":
        """The best checkpoint is so by `goal`, or else by the run's own.

        `read` is given it with `Lazy` arrays, and again with another checkpoint if one of those is
        damaged or was pruned meanwhile. By default it fetches the weights that are evaluated.
        Before that, `check` is given each checkpoint that takes part.
        """

        def checked_run(state: TrainState, record: Record) -> StoredRun:
            check(run := cls(state, record, folder.artifacts_of(record)))
            return run

        use = read or (lambda run: run.in_memory(layout))
        source, chosen = _Source(folder, layout, goal, with_companions), _chosen(checkpoint)
        if len(chosen) == 1:
            return source.read(chosen[0], lambda state, record: use(checked_run(state, record)))
        runs = [source.read(step, checked_run) for step in chosen]
        say(f"Averaging the weights of steps {', '.join(map(str, chosen))}.")
        mean = mean_of(folder.checkpoints, [x.state for x in runs], [x.record for x in runs])
        return use(cls(*mean, runs[-1].artifacts))

    def in_memory(self, layout: Layout, averaged: bool = True) -> "StoredRun":
        """With only `variables(averaged)`, fetched to the devices."""
        variables, devices = self.variables(averaged), layout.mesh.local_devices
        if (needed := bytes_per_device(variables)) > (memory := memory_bytes(devices)):
            remedy = "Use more or larger devices"
            if isinstance(layout, Replicated):
                remedy += ", with --gin.Trainer.sharded=True to spread them over all"
            raise TooLarge(
                f"The weights take {needed / 2**30:.1f} GiB on each of {len(layout.devices)} "
                f"device(s), which have {memory / 2**30:.1f}. {remedy}. `ginrail export` needs "
                "room for only a few arrays."
            )
        return replace(self, state=TrainState(fetched(variables)))

    def is_averaged(self, ema_decay: float | None) -> bool:
        """Whether to use the moving average, if it has one: unbinding `ema_decay` says not to."""
        return ema_decay is not None or not self.record.has_ema

    def variables(self, averaged: bool = True) -> Variables:
        return self.state.averaged() if averaged else self.state.variables


def run_and_step(path: Any) -> tuple[RunFolder, int | None]:
    """The folder, and the step if the path is RUN/checkpoints/STEP."""
    path = as_path(path)
    if path.parent.name == "checkpoints" and listing.is_step(path.name):
        return RunFolder(path.parent.parent), int(path.name)
    return RunFolder(path), None


def best_evaluation(folder: RunFolder, latest: Record, goal: Goal) -> Row | None:
    """Among the checkpoints that are there, with a warning if the run had another in mind."""
    best, noted = best_in(folder.checkpoints, goal, latest), latest.best_evaluation
    # One that is newer still comes from a live run.
    if best and noted and noted["step"] != best["step"] <= latest.step:
        is_gone = noted["step"] not in listing.finished_steps(folder.checkpoints)
        warn(
            f"The best checkpoint was step {noted['step']:.0f}, "
            f"{'which is gone' if is_gone else 'by another rule'}. Of those on disk, "
            f"step {best['step']:.0f} has the {goal}, {best[goal.metric]:.4g}."
        )
    return best


def continued(stored: Record, now: Record, goal: Goal) -> Record:
    """`now`, in which evaluations by other data or another loss no longer rival new ones."""
    if are_scored_alike(stored, now, goal):
        return now
    return replace(
        now,
        history=list(map(outdated, now.history)),
        last_evaluation=now.last_evaluation and outdated(now.last_evaluation),
        best_evaluation=now.best_evaluation and outdated(now.best_evaluation),
    )


def _chosen(checkpoint: Any) -> list[_Single]:
    """One, or some steps in order. A flag lists them with commas."""
    if isinstance(checkpoint, str) and "," in checkpoint:
        checkpoint = checkpoint.strip("[]").split(",")
    if not isinstance(checkpoint, list | tuple):
        return [checked("The checkpoint", checkpoint, _Single)]
    steps = sorted(checked("A checkpoint to average", x, Count) for x in checkpoint)
    if not steps or len(set(steps)) < len(steps):
        raise UsageError(f"The checkpoints to average are {steps}. Name some steps, each once.")
    return steps


@dataclass(frozen=True)
class _Source:
    """The checkpoints of a run, or the one of an export."""

    folder: RunFolder
    layout: Layout
    goal: Goal | None
    with_companions: bool

    def read(self, checkpoint: _Single, reader: Reader[T]) -> T:
        if self.folder.is_export:
            return self._read_export(checkpoint, reader)
        self.folder.description()  # It refuses a folder of a newer format.
        if checkpoint == "best":
            return self._read_best(reader)
        return self._read_step(None if checkpoint == "latest" else checkpoint, reader)

    def _read_export(self, checkpoint: _Single, reader: Reader[T]) -> T:
        def read(state: TrainState, record: Record) -> T:
            if checkpoint not in ("latest", record.step):
                raise UsageError(
                    f"{self.folder.path} is an export of step {record.step} alone. Choose none."
                )
            return reader(state, record)

        return weights.read(self.folder, self.layout, read)

    def _read_step(self, step: int | None, reader: Reader[T]) -> T:
        found = restore(self.folder.checkpoints, self._wanted, reader, tidy=False, step=step)
        if found is None:
            raise UsageError(f"{self.folder.path} has no checkpoint yet. Train there first.")
        return found

    def _read_best(self, reader: Reader[T]) -> T:
        folder = self.folder
        while True:
            steps = listing.finished_steps(folder.checkpoints)
            latest = folder.latest_record() or self._read_step(None, lambda _, record: record)
            goal = self.goal or latest.goal
            try:
                if best := best_evaluation(folder, latest, goal):
                    return self._read_step(int(best["step"]), reader)
                raise UsageError(
                    f"{folder.path} has no best checkpoint, since none on disk has an evaluation "
                    f"with '{goal.metric}'. Choose a step, or the latest."
                )
            except Stop:
                # If they differ, a live run has moved on.
                if steps == listing.finished_steps(folder.checkpoints):
                    raise

    def _wanted(self, record: Record) -> TrainState:
        shapes = stored_shapes(record)
        if not self.with_companions:
            shapes = shapes._replace(variables=without_companions(shapes.variables))
        return shapes.placed_shapes(self.layout)
