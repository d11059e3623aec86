"""The Trainer: the path of a batch from the data to the weights, and when to look and save."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import gin
import jax
import numpy as np

from ginrail.core import Variables
from ginrail.data.batches import Batch, evaluation_batches, prefetched, training_batches
from ginrail.data.mixture import leading
from ginrail.data.sources import Data, Source, Splits
from ginrail.data.tokenizers import Vocabulary, vocabulary_for
from ginrail.errors import Diverged, Interrupted, UsageError
from ginrail.ranges import checked
from ginrail.training import hosts
from ginrail.training.console import say
from ginrail.training.journal import Journal
from ginrail.training.monitor import Monitor
from ginrail.training.outline import Outline
from ginrail.training.program import Program
from ginrail.training.recipe import Checkpoint, Recipe
from ginrail.training.record import Record, Row
from ginrail.training.rehearsal import Rehearsal, loaded
from ginrail.training.run_folder import RunFolder
from ginrail.training.signals import stop_requests
from ginrail.training.starting import Start
from ginrail.training.state import TrainState
from ginrail.training.step import watched
from ginrail.training.stored import weights_in
from ginrail.user_code import explained


@gin.configurable(module="ginrail")
@dataclass(eq=False)
class Trainer(Recipe):
    """Trains `model` on `data` in the folder `output_dir`, or resumes the run that is there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._program = Program(self, jax.devices())
        self._record = Record()
        self._state: TrainState | None = None
        self._rehearsed: Rehearsal | None = None

    @property
    def step(self) -> int:
        """The number of the update that was started last."""
        return self._record.step

    @property
    def variables(self) -> Variables:
        """As last trained or restored, and averaged if there is an `ema_decay`."""
        state = self._restored()
        return state.variables if self.ema_decay is None else state.averaged()

    @property
    def vocabulary(self) -> Vocabulary:
        """What turns text into this run's tokens and back."""

        def lost() -> NoReturn:
            raise UsageError(f"{self.output_dir} has no trained tokenizer. Train there first.")

        tokenizer = getattr(leading(self.data), "tokenizer", None) or lost()
        return vocabulary_for(tokenizer, RunFolder(self.output_dir).kept(), lost)[0]

    @property
    def nontrainable_params(self) -> dict[str, float]:
        """The schedules' entries for the current update, or for the first."""
        return self._record.entries or self._program.controls.entries([], 1)

    def update_model_state(self, key: str, value: Any) -> Any:
        """The value that the state `key` has in the current update. A subclass can extend it."""
        name, entries = self._program.controls.entry_for(key), self.nontrainable_params
        return np.full(value.shape, entries[name], value.dtype) if name in entries else value

    def restore(self, checkpoint: Checkpoint = "latest") -> None:
        """Reads the weights of 'latest', 'best' or a step, for `variables` and `evaluate`."""
        checkpoint = checked("The checkpoint", checkpoint, Checkpoint)
        folder = RunFolder(self.output_dir)
        self._state, self._record = weights_in(folder, self._program.layout, checkpoint)

    def train(self, accept_changes: bool = False, profile: tuple[int, int] | None = None) -> Row:
        """Trains up to `steps`, and returns the last evaluation.

        `accept_changes` lets it resume with a config or data that change what is learnt.
        `profile` names the first and the last step of a trace.
        """
        folder = RunFolder(self.output_dir)
        with stop_requests() as stop:
            start = Start(self, self._program, self._rehearsed or Rehearsal.of(self, self._program))
            self._rehearsed, splits = None, start.splits
            with folder.claimed():
                self._state, self._record = start.in_folder(folder, accept_changes)
                if self.step < self.steps or (splits.eval and not self._record.is_evaluated):
                    journal = Journal(self, folder, self._record, splits.unit, profile)
                    with journal.opened():
                        finished = self._run(splits, journal, stop.is_set)
                    if not finished:
                        raise Interrupted(
                            f"Stopped by a signal, with step {self.step} saved. "
                            "Run the same command to resume."
                        )
        result = self._record.last_evaluation or {"step": self.step}
        if not math.isfinite(result.get("loss", 0)):
            raise Diverged(f"The held-out loss at step {self.step} is not finite.")
        return result

    def evaluate(self, data: Data | None = None) -> Row:
        """The metrics on the held-out split, or on all of `data` if that is other data."""
        variables = self.variables
        splits = loaded(data or self.data, RunFolder(self.output_dir).kept())
        source = splits.eval
        if splits.fingerprint != self._record.fingerprint:
            source = splits.whole or splits.eval
            part = "all" if splits.whole else "the held-out split"
            say(f"This isn't the data that the run trained on. Evaluating {part} of it.")
        if source is None:
            raise UsageError("The data has no held-out split to evaluate. Give it one.")
        with self._held_out(source, splits, limit=None) as batches:
            first = next(batches)
            outline = Outline.of(self, first.inputs)
            outline.require_weights(variables)
            outline.require_range(splits, first)
            metrics = self._program.evaluate(variables, itertools.chain([first], batches))
        return {"step": self.step, **metrics}

    def _run(self, splits: Splits, journal: Journal, stop_requested: Callable[[], bool]) -> bool:
        """Returns whether it got to the end."""
        record, program = self._record, self._program
        monitor = Monitor(record, watched(self, self.variables), self.max_skipped, splits.unit)

        def poll() -> Callable[[], list[bool]]:
            return hosts.poll(program.layout, lambda: [stop_requested(), journal.is_overdue()])

        def is_due(every: int) -> bool:
            return record.step > 0 and (record.step % every == 0 or record.step >= self.steps)

        batches = training_batches(splits, program.share(), self.seed, record.position)
        stop = save = False
        with prefetched(batches) as batches:
            while True:
                # At the top, since a signal may have cut short the evaluation of a resumed step.
                if splits.eval and is_due(self.eval_every) and not record.is_evaluated and not stop:
                    with monitor.paused():
                        save |= self._evaluate(splits.eval, splits, journal, poll)
                    stop = not record.is_evaluated
                if stop or save or is_due(self.checkpoint_every):
                    with monitor.paused():
                        journal.save(self._restored())
                if stop or record.step >= self.steps:
                    return not stop

                journal.profiler.before(record.step + 1, monitor.paused)
                with monitor.waiting_for_input():
                    batch, record.position = next(batches)
                wishes = poll()
                self._update(batch, monitor)
                stop, save = wishes()
                journal.advance()
                if is_due(self.log_every):
                    journal.log("train", record.entries | monitor.row())

    def _update(self, batch: Batch, monitor: Monitor) -> None:
        record, state = self._record, self._restored()
        record.step += 1
        record.entries = self._program.controls.entries(record.history, record.step)
        state = state.with_model_state(
            {key: self.update_model_state(key, x) for key, x in state.variables.state.items()}
        )
        self._state, report = self._program.update(
            state, record.step, record.entries, batch, while_compiling=monitor.paused
        )
        monitor.add(record.step, report)

    def _evaluate(self, source: Source, splits: Splits, journal: Journal, poll: Any) -> bool:
        """Returns whether the step is the best so far. After a signal, it notes nothing."""

        def unless_stopped(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                wishes = poll()
                yield batch
                if wishes()[0]:
                    raise InterruptedError

        try:
            with self._held_out(source, splits, self.eval_examples) as batches:
                metrics = self._program.evaluate(self.variables, unless_stopped(batches))
        except InterruptedError:
            return False
        journal.log("eval", metrics)
        row = {"step": self.step, **metrics}
        if self.step % self.eval_every == 0:
            self._record.history.append(row)
        return self._record.note_evaluation(row, self.best_metric, self.higher_is_better)

    def _held_out(
        self, source: Source, splits: Splits, limit: int | None
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        share = self._program.share(round_up=True)
        return prefetched(evaluation_batches(source, splits.input_name, share, limit))

    def _restored(self) -> TrainState:
        if self._state is None:
            self.restore()
        return cast(TrainState, self._state)


# For the commands. They aren't methods, which would make them part of the permanent interface.


def rehearse(trainer: Trainer) -> Rehearsal:
    """Loads the data and traces the model in both modes. Nothing is compiled or written."""
    if trainer._rehearsed is None:
        rehearsal = trainer._rehearsed = Rehearsal.of(trainer, trainer._program)
        with explained("The model can't be evaluated"):
            trainer._program.trace_evaluation(rehearsal.shapes, rehearsal.batch)
    return trainer._rehearsed


def record_of(trainer: Trainer) -> Record:
    return trainer._record
