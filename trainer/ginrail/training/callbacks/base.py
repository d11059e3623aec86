"""The one mechanism for all that happens between steps."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ginrail.base.errors import UsageError, first_line, is_out_of_memory
from ginrail.base.user_code import explained
from ginrail.core import Variables
from ginrail.data.datasets.reader import Reader
from ginrail.data.formats.pictures import as_uint8
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.parallel import hosts
from ginrail.runs.folder import RunFolder
from ginrail.runs.metrics_log import ROW_NAMES
from ginrail.runs.record import Record, Row
from ginrail.runs.state import without_companions
from ginrail.training.callbacks.monitor import Monitor
from ginrail.training.held_out import HeldOut, evaluate
from ginrail.training.objectives.current_model import CurrentModel
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.stacked import StackedState, unstacked

# A text, or a uint8 image of [height, width, channels].
Sample = str | np.ndarray
C = TypeVar("C", bound="Callback")


class Callback:
    """Code that runs between steps, as one of `Trainer.callbacks`. Override what you need.

    Callbacks run in the order of their list, on every host.
    """

    def on_start(self, run: "Run") -> None:
        """Before the first step, or the first since a resume."""

    def before_step(self, run: "Run") -> None:
        """Before the update `run.step + 1` is started."""

    def after_step(self, run: "Run") -> None:
        """Once the update `run.step` is started. Reading `run.variables` waits for it."""

    def on_evaluation(self, run: "Run", metrics: Mapping[str, float]) -> None:
        """With the metrics so far. Those that it adds join the evaluation's row."""

    def on_row(self, run: "Run", row: Mapping[str, Any]) -> None:
        """For each finished row of metrics."""

    def on_sample(self, run: "Run", name: str, sample: Sample) -> None:
        """For each text or image that a callback adds."""

    def before_save(self, run: "Run") -> None:
        """Before a checkpoint of this step is written."""

    def on_end(self, run: "Run", failed: bool) -> None:
        """However the run ends."""

    def state_dict(self) -> Any:
        """What checkpoints keep for this callback. JSON must be able to hold it."""

    def load_state_dict(self, state: Any) -> None:
        """On a resume, before `on_start`."""


@dataclass(eq=False)
class Loop:
    """All of a run under way, which the Trainer's own callbacks work on."""

    options: Options
    folder: RunFolder
    steps: CompiledSteps
    prepare: Preparation
    splits: Splits
    reader: Reader
    held_out: Sequence[HeldOut]
    record: Record
    state: StackedState
    monitor: Monitor
    callbacks: Sequence[Callback]
    is_started: bool = False
    # What has ended the run, if anything but its last step or a signal has.
    failure: BaseException | None = None
    batch: Batch | None = None
    # A callback sets these for the ones after it, and alike on all hosts.
    should_save: bool = False
    should_stop: bool = False
    # What callbacks have asked for on this host.
    added: Row = field(default_factory=dict)
    wants_save: bool = False
    wants_finish: str = ""
    # What has run out of memory. The run's state is intact then, so it is saved before the end.
    shortage: str = ""

    @property
    def is_finished(self) -> bool:
        return self.record.step >= self.options.steps or bool(self.record.finished_by)

    def own(self, kind: type[C]) -> C:
        return next(x for x in self.callbacks if isinstance(x, kind))

    def is_users(self, callback: Callback) -> bool:
        return any(callback is own for own in self.options.callbacks)

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks if self.is_started else ():
            self.call_one(callback, hook, *arguments)

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        self.call("on_row", {"step": self.record.step, "split": split, **values})

    def take_added(self, taken: Mapping[str, Any]) -> Row:
        added, self.added = self.added, {}
        if twice := added.keys() & {*taken, *ROW_NAMES}:
            raise UsageError(f"A callback adds '{min(twice)}', a name that is in use. Rename it.")
        return added

    def agree(self) -> None:
        """What a user's callback has asked for on any host is done on all."""
        has_asked = self.wants_save or bool(self.wants_finish or self.shortage)
        if (self.options.callbacks or has_asked) and hosts.anyone(has_asked):
            if hosts.anyone(bool(self.shortage)):
                self.should_stop = True
                self.shortage = self.shortage or "A callback on another host ran out of memory"
            if hosts.anyone(bool(self.wants_finish)):
                self.record.finished_by = self.wants_finish or "a callback on another host ended it"
            self.should_save, self.wants_save, self.wants_finish = True, False, ""

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Every callback that was started is ended, even if another fails."""

        def end(callback: Callback, kind: Any, error: BaseException | None, _: Any) -> None:
            self.failure = self.failure or error
            if kind is None:
                self.call_one(callback, "on_end", False)
            elif issubclass(kind, Exception):  # A second Ctrl-C waits for nothing.
                with contextlib.suppress(Exception):  # The first error is the one to tell.
                    self.call_one(callback, "on_end", True)

        self.is_started = True
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                self.call_one(callback, "on_start")
                stack.push(functools.partial(end, callback))
            yield

    def call_one(self, callback: Callback, hook: str, *arguments: Any) -> None:
        name = f"{type(callback).__name__}.{hook}"
        with contextlib.ExitStack() as stack:
            if self.is_users(callback):
                stack.enter_context(explained(f"{name} fails", always=False))
                if hook not in ("on_start", "on_end"):
                    stack.enter_context(self.noting_shortage(name))
            getattr(callback, hook)(Run(self), *arguments)

    @contextlib.contextmanager
    def noting_shortage(self, subject: str) -> Iterator[None]:
        """Out of memory, the block is left. The hosts stop together, when they next `agree`."""
        try:
            yield
        except Exception as error:
            if not (self.is_started and is_out_of_memory(error)):
                raise
            self.shortage = self.shortage or f"{subject} ran out of memory ({first_line(error)})"


class Run:
    """A run under way, as callbacks see it.

    Args:
        loop: the Trainer's own state. Only the Trainer makes a Run.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    @property
    def step(self) -> int:
        """The number of the update that was started last."""
        return self.loop.record.step

    @property
    def variables(self) -> Variables:
        """The weights as they are evaluated. The next step reuses their memory, so copy what you
        keep.
        """
        return unstacked(without_companions(self.loop.state.averaged()))

    @property
    def model(self) -> CurrentModel:
        """The model with those weights, to predict or generate with until the next step."""
        return self.loop.prepare.model.at(self.loop.state.averaged())

    @property
    def batch(self) -> Batch | None:
        """This host's rows of the update that was started last, or None before the first."""
        return self.loop.batch

    @property
    def history(self) -> Sequence[Mapping[str, float]]:
        """The evaluations so far, as schedules see them."""
        return tuple(self.loop.record.history)

    @property
    def output_dir(self) -> str:
        """The run folder."""
        return str(self.loop.folder.path)

    def is_due(self, every: int) -> bool:
        """Whether the step is a multiple of `every`, or the last."""
        return self.step > 0 and (self.step % every == 0 or self.loop.is_finished)

    def score(self, batch: Batch) -> Row:
        """The loss and metrics of the current weights, on a batch that is shaped like `batch`."""
        loop = self.loop
        with loop.options.active(), loop.monitor.paused():
            return loop.steps.evaluate(loop.state.averaged(), loop.options.seed, [batch])

    def evaluate(self) -> Row:
        """The same on the held-out data. It logs nothing, and chooses no checkpoint."""
        loop = self.loop
        with loop.options.active(), loop.monitor.paused():
            return evaluate(loop.steps, loop.prepare, loop.state.averaged(), loop.held_out)

    def add_metrics(self, values: Mapping[str, Any]) -> None:
        """Adds to the evaluation's row from `on_evaluation`, and otherwise to a training row."""
        self.loop.added |= {name: float(value) for name, value in values.items()}

    def add_sample(self, name: str, sample: Sample) -> None:
        """Logs a text, or an image of [height, width, channels] as uint8 or in 0..1."""
        if not isinstance(sample, str):
            sample = as_uint8(np.atleast_3d(np.asarray(sample)))
        self.loop.call("on_sample", name, sample)

    def save(self) -> None:
        """Asks for a checkpoint of this step."""
        self.loop.wants_save = True

    def finish(self, reason: str = "a callback ended it") -> None:
        """Makes this step the last: it is evaluated and saved, and the run counts as finished."""
        self.loop.wants_finish = reason
