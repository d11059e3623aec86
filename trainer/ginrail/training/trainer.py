"""The Trainer: the path of a batch from the data to the weights."""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gin
import jax
import numpy as np

from ginrail.base import hub
from ginrail.base.errors import Diverged, UsageError
from ginrail.base.signals import abandonable, defer_request, stop_requests
from ginrail.base.user_code import explained
from ginrail.core import Variables
from ginrail.data.datasets.reader import Bookmarks
from ginrail.data.interface import Data, spec_of
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import Vocabulary
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.parallel.messages import say
from ginrail.runs.checkpoints.listing import finished_steps
from ginrail.runs.claim import claimed
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import Row
from ginrail.runs.state import COMPANIONS, TrainState, without_companions
from ginrail.runs.stored import Checkpoint, StoredRun
from ginrail.training.callbacks.base import Callback, Loop
from ginrail.training.callbacks.checkpointing import Checkpointing, load_states
from ginrail.training.callbacks.console import Progress
from ginrail.training.callbacks.evaluation import Evaluation
from ginrail.training.callbacks.logs import Logging
from ginrail.training.callbacks.monitor import Monitor
from ginrail.training.callbacks.profiler import Profiler
from ginrail.training.callbacks.stopping import StopOnSignal
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.open_run import OpenRun
from ginrail.training.options import Options
from ginrail.training.scoring import Restored, Scores, row_losses, scores_of
from ginrail.training.startup.preflight import Preflight
from ginrail.training.startup.pretrained import stored_run
from ginrail.training.startup.resuming import Start, Startup
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.options import StepOptions
from ginrail.training.step.stacked import StackedState, unstacked


@gin.configurable(module="ginrail")
@dataclass(eq=False)
class Trainer(Options):
    """Trains `model` on `data` in the folder `output_dir`, or resumes the run that is there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(callback, Callback) for callback in self.callbacks):
            raise UsageError("Trainer.callbacks must each subclass ginrail.training.Callback.")
        self._nontrainable = Nontrainable(self)
        self._chosen_devices: Sequence[Any] = ()
        self._preflight: Preflight | None = None
        # The state and its record, as last trained or restored.
        self._now: Loop | Restored | None = None

    @property
    def step(self) -> int:
        """The number of the update that was started last."""
        return self._now.record.step if self._now else 0

    @property
    def variables(self) -> Variables:
        """As last trained or restored, and averaged if there is an `ema_decay`."""
        return unstacked(without_companions(self._current().state.averaged()))

    @property
    def vocabulary(self) -> Vocabulary:
        """What turns text into this run's tokens and back."""
        artifacts = RunFolder(self.output_dir).artifacts()
        return vocabulary_of(spec_of(self.data).tokenizer, artifacts, self.output_dir)

    @property
    def nontrainable_params(self) -> dict[str, float]:
        """The schedules' entries for the current update, or for the first."""
        if self._now and self._now.record.step:
            return self._now.record.entries
        with self.bindings.active():
            return self._nontrainable.entries([], 1)

    def update_model_state(self, key: str, value: Any) -> Any:
        """The value that the state `key` has in the current update. A subclass can extend it."""
        name, entries = self._nontrainable.entry_for(key), self.nontrainable_params
        return np.full(value.shape, entries[name], value.dtype) if name in entries else value

    def train(
        self,
        accept_changes: bool = False,
        profile: tuple[int, int] | None = None,
        until: int | None = None,
    ) -> Row:
        """Trains up to `steps`, and returns the last evaluation, with the `test/` figures.

        Args:
            accept_changes: lets it resume with a config or data that change what is learnt.
            profile: the first and the last step of a trace.
            until: an earlier step at which to save and return. Schedules still end at `steps`.
        """
        with stop_requests():
            with self.open(accept_changes=accept_changes, profile=profile) as run:
                result = run.advance(None if until is None else max(0, until - run.step))
            defer_request()
        if not math.isfinite(result.get("loss", 0)):
            with _advice_on_divergence(run.loop):
                raise Diverged(
                    f"The held-out loss at step {self.step} is not finite. Lower the learning rate."
                )
        return result

    def open(
        self,
        devices: Sequence[Any] | None = None,
        accept_changes: bool = False,
        profile: tuple[int, int] | None = None,
    ) -> OpenRun:
        """Starts or resumes the run, and returns it before its next step, to be advanced.

        Args:
            devices: some of `jax.devices()`. By default all.
            accept_changes, profile: as in `train`.
        """
        if str(self.output_dir).startswith(hub.PREFIX):
            raise UsageError(f"{self.output_dir} can't hold a run. Name it in Trainer.init_from.")
        if devices is not None:
            self._chosen_devices, self._preflight = _checked_devices(devices), None
        folder = RunFolder(self.output_dir)
        with self.active(), contextlib.ExitStack() as resources:
            is_signalled = resources.enter_context(stop_requests()).is_set
            with abandonable():
                preflight = self._preflight or Preflight.of(self, self._devices)
            self._preflight, self._nontrainable = None, preflight.nontrainable
            startup = Startup(self, preflight)
            resources.enter_context(preflight.shared.in_use())
            resources.enter_context(claimed(folder))
            start = startup.restore_or_initialize(folder, accept_changes)
            load_states(self.callbacks, start.record.callbacks)
            self._now = loop = self._new_loop(folder, preflight, start, is_signalled, profile)
            resources.enter_context(_advice_on_divergence(loop))
            return OpenRun(loop, self._update, resources)

    def restore(self, checkpoint: Checkpoint = "latest", accept_changes: bool = False) -> None:
        """Reads weights, for `variables` and `evaluate`.

        Args:
            checkpoint: 'latest', 'best', a step, or a list of steps to average.
            accept_changes: reads them even though your model's code now computes something else.
        """
        self._now = self._restored(checkpoint, accept_changes)

    def evaluate(self, data: Data | None = None, include_trained: bool = False) -> Row:
        """The metrics on the run's own validation and test splits, and on `eval_sets`.

        Args:
            data: to score instead: its named held-out splits, or else all of it.
            include_trained: scores even those of its examples that the run has trained on.
        """
        return self.scores(data, include_trained, lambda: self.data).row

    # The commands use these four, which the manual doesn't promise.

    def scores(self, data: Data | None, include_trained: bool, own: Callable[[], Data]) -> Scores:
        with self.active():
            return scores_of(self, self._feeder(), self._current(), data, include_trained, own)

    def losses_of(self, batch: Batch, splits: Splits) -> list[float]:
        with self.active():
            return row_losses(self, self._devices, self._current(), splits, batch)

    def preflight(self) -> Preflight:
        # It loads the data and traces the model in both modes. Nothing is compiled or written.
        if self._preflight is None:
            with self.active():
                preflight = Preflight.of(self, self._devices)
                with explained("The model can't be evaluated"):
                    preflight.steps.trace_evaluation(preflight.batch)
            self._preflight = preflight
        return self._preflight

    def snapshot(self) -> StoredRun:
        record = self._current().record
        artifacts = RunFolder(self.output_dir).artifacts_of(record)
        return StoredRun(TrainState(self.variables), record, artifacts)

    def _update(self, loop: Loop, batch: Batch, bookmarks: Bookmarks) -> None:
        record, model_state = loop.record, loop.state.rest.variables.state
        # If this fails, the step hasn't begun.
        if self.objective and not self.skips(record.step + 1):
            shard = loop.steps.feeder.host_shard(bookmarks[-1].batch_size)
            batch = loop.prepare(batch, loop.state.variables, record.step + 1, shard=shard)
        record.step, record.bookmarks = record.step + 1, bookmarks
        record.entries = self._nontrainable.entries(record.history, record.step)
        if self.skips(record.step):
            return
        loop.batch = batch
        controlled = {
            key: x if key.startswith(COMPANIONS) else self.update_model_state(key, x)
            for key, x in model_state.items()
        }
        loop.state, outputs, flops = loop.steps.update(
            loop.state.with_model_state(controlled),
            self._nontrainable.inputs(record.step, record.entries),
            batch,
            lambda: _compiling(loop, batch),
        )
        loop.monitor.add(record.step, outputs, flops)

    def _new_loop(
        self,
        folder: RunFolder,
        preflight: Preflight,
        start: Start,
        is_signalled: Callable[[], bool],
        profile: tuple[int, int] | None,
    ) -> Loop:
        state, record, unit = start.state, start.record, preflight.splits.unit
        return Loop(
            options=self,
            folder=folder,
            steps=preflight.steps,
            prepare=preflight.prepare,
            splits=preflight.splits,
            reader=preflight.reader,
            held_out=preflight.held_out,
            record=record,
            state=state,
            monitor=Monitor(record, self, preflight.steps, state, unit),
            callbacks=[
                *self.callbacks,
                StopOnSignal(is_signalled),
                Logging(),
                Profiler(profile),
                Progress(unit, preflight.nontrainable),
                Evaluation(preflight.tests, is_signalled),
                Checkpointing(start.is_saved, record.is_evaluated),
            ],
        )

    @property
    def _devices(self) -> Sequence[Any]:
        return self._chosen_devices or jax.devices()

    def _feeder(self) -> Feeder:
        return Feeder(StepOptions.of(self), self._devices)

    def _current(self) -> Loop | Restored:
        self._now = self._now or self._restored("latest", accept_changes=False)
        return self._now

    def _restored(self, checkpoint: Checkpoint, accept_changes: bool) -> Restored:
        with self.active():
            layout = self._feeder().layout
            run = stored_run(self, layout, checkpoint, accept_changes, with_companions=True)
        variables = run.variables(run.is_averaged(self.ema_decay))
        return Restored(StackedState(TrainState(variables)), run.record)


def _checked_devices(devices: Sequence[Any]) -> list[Any]:
    given = list(devices) if isinstance(devices, Sequence) else []
    if not given or len(set(given) & set(jax.devices())) < len(given):
        raise UsageError("`devices` must list some of jax.devices(), each once.")
    return given


@contextlib.contextmanager
def _compiling(loop: Loop, batch: Batch) -> Iterator[None]:
    with loop.monitor.paused():
        say(f"Compiling the training step, for targets of {list(batch.target.shape)} on each host.")
        yield


@contextlib.contextmanager
def _advice_on_divergence(loop: Loop) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        # The update before the first skipped one may be what ruined the weights.
        suspect = loop.record.step - loop.record.skipped_in_a_row
        if healthy := [step for step in finished_steps(loop.folder.checkpoints) if step < suspect]:
            binding = shlex.quote(
                f"--gin.Trainer.branch_from={loop.folder.checkpoints}/{healthy[-1]}"
            )
            error.add_note(
                f"To continue from step {healthy[-1]}, the last healthy checkpoint, make that "
                f"change and add {binding} and a new --output_dir."
            )
        raise
