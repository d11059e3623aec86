"""When to write a checkpoint, and when older ones may go."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ginrail.base.errors import RunFailure, UsageError, first_line
from ginrail.core import Variables
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
from ginrail.runs.checkpoints import listing
from ginrail.runs.checkpoints.storage import CheckpointWriter
from ginrail.training.callbacks.base import Callback, Loop, Run
from ginrail.training.rewards import RewardFailure
from ginrail.training.step.stacked import lazily_unstacked


class Checkpointing(Callback):
    """Saves at an interval of steps or seconds, when a callback asks, and before a stop.

    Weights can be finite and still ruined. So older checkpoints go only once an update has
    succeeded after the newest, or the run has finished well.
    """

    def __init__(self, is_saved: bool, is_evaluated: bool) -> None:
        """What holds for the step from which the run starts."""
        self._is_saved, self._was_evaluated = is_saved, is_evaluated
        self._has_frozen = False
        # The last step that has a checkpoint, or must not get one.
        self._settled = 0

    def save_and_wait(self, loop: Loop) -> None:
        if loop.is_started:
            if loop.record.step > self._settled:
                self._save(loop)
            self._writer.wait()

    def on_start(self, run: Run) -> None:
        loop = run.loop
        self._writer = CheckpointWriter(
            loop.folder.checkpoints, loop.options.checkpoint_timeout, loop.record.kept
        )
        self._saved_at, self._settled = time.monotonic(), run.step
        self._newest: int | None = run.step or None
        self._best = loop.record.best_evaluation or {}
        _states(loop.options.callbacks)  # A state that can't be saved shows now.
        if not self._is_saved:
            self._save(loop)
        elif loop.record.is_evaluated and not self._was_evaluated:
            self._add_evaluation(loop)
        loop.should_save = False

    def before_step(self, run: Run) -> None:
        loop = run.loop
        if (limit := loop.options.checkpoint_seconds) is None:
            self._is_overdue = lambda: False
        else:
            self._is_overdue = hosts.poll(
                loop.steps.layout, lambda: time.monotonic() - self._saved_at >= limit
            )

    def after_step(self, run: Run) -> None:
        loop = run.loop
        self._writer.check()
        loop.folder.lock.check()
        is_required = (
            loop.should_save or loop.should_stop or loop.is_finished or _is_permanent(loop)
        )
        if self._is_overdue() or is_required or run.is_due(loop.options.checkpoint_every):
            with loop.monitor.paused():
                self._prune_if_healthy(loop)
                if is_required or not loop.record.skipped_in_a_row:
                    self._save(loop)
        else:
            self._prune_if_healthy(loop)

    def on_end(self, run: Run, failed: bool) -> None:
        loop = run.loop
        if isinstance(loop.failure, RewardFailure):
            loop.should_stop = True
            with loop.monitor.paused():
                self.save_and_wait(loop)
            loop.failure.add_note(f"Step {run.step} is saved.")
        # An exit would lose the save under way. After a failure, other hosts may never join it.
        if not failed or hosts.is_alone():
            self._writer.wait()
        if loop.shortage and not failed:
            raise RunFailure(
                f"{loop.shortage}. Step {run.step} is saved: make that take less, and run the "
                "command again to resume."
            )
        is_finite = math.isfinite((loop.record.last_evaluation or {}).get("loss", 0))
        if not failed and loop.is_finished and is_finite and not loop.record.skipped_in_a_row:
            self._writer.prune(loop.options.keep_checkpoints, self._best.get("step"))
        if not failed or hosts.is_alone():
            self._writer.close()

    def _prune_if_healthy(self, loop: Loop) -> None:
        if self._newest and loop.monitor.last_update > self._newest:
            self._writer.prune(loop.options.keep_checkpoints, self._best.get("step"))
            self._newest = None

    def _save(self, loop: Loop) -> None:
        self._prepare(loop)
        record = loop.record
        frozen = loop.steps.traced.frozen
        if frozen and not (self._has_frozen and self._writer.has_frozen()):
            own = {k: x for k, x in loop.state.variables.params.items() if k in frozen}
            self._writer.save_frozen(lazily_unstacked(Variables(own)).params, record.step)
        self._writer.save(
            loop.state.without(frozen).by_layer(),
            replace(record, is_permanent=_is_permanent(loop)),
        )
        self._has_frozen, self._saved_at, loop.should_save = True, time.monotonic(), False
        self._newest = self._settled = record.step
        self._note_best(loop)

    def _note_best(self, loop: Loop) -> None:
        """One that gives way to an unlike evaluation wasn't beaten, so its checkpoint stays."""
        before, self._best = self._best, loop.record.best_evaluation or {}
        if before and not loop.options.goal.are_alike(before, self._best):
            step = int(before["step"])
            say(
                f"Evaluation has changed, so the best is chosen anew from step {loop.record.step}. "
                f"The best until now, step {step}, is kept."
            )
            with hosts.together(), loop.folder.writing():
                if hosts.is_primary():
                    listing.keep_for_good(loop.folder.checkpoints / str(step))

    def _add_evaluation(self, loop: Loop) -> None:
        """To the checkpoint that a signal asked for before its evaluation had ended."""
        self._prepare(loop)
        path = loop.folder.checkpoints / str(loop.record.step)
        names = "history", "last_evaluation", "best_evaluation", "callbacks", "finished_by"
        with hosts.together(), loop.folder.writing():
            if hosts.is_primary():
                since = {name: getattr(loop.record, name) for name in names}
                listing.replace_record(path, replace(listing.read_record(path), **since))
        self._note_best(loop)

    def _prepare(self, loop: Loop) -> None:
        loop.call("before_save")
        loop.record.callbacks = _states(loop.options.callbacks)


def load_states(callbacks: Sequence[Callback], states: dict[str, Any]) -> None:
    for key, callback in _keyed(callbacks):
        if key in states:
            callback.load_state_dict(states[key])


def _states(callbacks: Sequence[Callback]) -> dict[str, Any]:
    states = {}
    for key, callback in _keyed(callbacks):
        if (state := callback.state_dict()) is not None:
            try:
                states[key] = json.loads(json.dumps(state, default=lambda x: x.tolist()))
            except (TypeError, ValueError, AttributeError) as error:
                raise UsageError(
                    f"{key}.state_dict gives what JSON can't hold ({first_line(error)}). "
                    "Return numbers, strings, lists and dicts."
                ) from None
    return states


def _keyed(callbacks: Sequence[Callback]) -> Iterator[tuple[str, Callback]]:
    """By class, so that each finds its state when others are added or removed."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", callback


def _is_permanent(loop: Loop) -> bool:
    every = loop.options.keep_every
    return every is not None and loop.record.step % every == 0
