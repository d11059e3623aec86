"""The state from which a command starts: new, or resumed."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.paths import write_whole
from ginrail.base.ranges import Trait
from ginrail.parallel import hosts
from ginrail.parallel.messages import describe_devices, only_warning, say
from ginrail.runs import base_models
from ginrail.runs.buckets import tell_of_kept_deletions
from ginrail.runs.checkpoints.restoring import restore
from ginrail.runs.folder import LOG, RunFolder
from ginrail.runs.record import WITHOUT, Record, described, digests
from ginrail.runs.state import TrainState
from ginrail.runs.stored import best_evaluation, continued
from ginrail.training.callbacks import console
from ginrail.training.options import Options
from ginrail.training.settings import settings_of
from ginrail.training.stages import bookmarks_in
from ginrail.training.startup import changes, computation
from ginrail.training.startup.dependencies import edits_since, tell_of_old_faults
from ginrail.training.startup.preflight import Preflight, parent_of
from ginrail.training.step.stacked import StackedState

_CALLBACKS = "Trainer.callbacks"


class _Found(NamedTuple):
    """A checkpoint to go on from, and what has changed since."""

    state: StackedState
    record: Record
    folder: RunFolder
    changes: list[str]


class Start(NamedTuple):
    state: StackedState
    record: Record
    # Whether the run's folder has all of that, as a branch's doesn't.
    is_saved: bool = True


class Startup:
    """Making one checks that the hosts agree."""

    def __init__(self, options: Options, preflight: Preflight) -> None:
        self._options, self._preflight = options, preflight
        self._steps, self._splits = preflight.steps, preflight.splits
        self._settings, self._nontrainable = settings_of(options), preflight.nontrainable
        self._devices = hosts.description_of(self._steps.layout.devices)
        values = self._settings.values.items()
        portable = {k: x for k, x in values if not self._settings.has(k, Trait.LOCATION)}
        hosts.require_alike("config", json.dumps(portable, sort_keys=True))
        sets = "".join(x.splits.fingerprint for x in preflight.held_out)
        hosts.require_alike("data", self._splits.fingerprint + sets)

    def restore_or_initialize(self, folder: RunFolder, accept_changes: bool) -> Start:
        found = self._resumed(folder, accept_changes) or self._branched()
        record = found.record if found else Record()
        if record.settings.get(_CALLBACKS) != self._settings.values.get(_CALLBACKS):
            record.finished_by = ""
        if found and (record.step >= self._options.steps or record.finished_by):
            return self._finished(found)

        reader, past = self._preflight.reader, bookmarks_in(record, self._splits)
        course = console.course_of(self._options, reader, past)
        say(console.header(self._options, self._splits.description, self._steps, course))
        tell_of_old_faults(self._settings)
        tell_of_kept_deletions(folder.path)
        parent = found.folder if found and found.folder is not folder else None
        state = self._continued(found, accept_changes, bool(parent)) if found else self._new()
        self._describe(folder, record)
        if parent and hosts.is_primary():
            source = parent.path / LOG
            with only_warning(f"copy the log of {parent.path}"), source.open("rb") as log:
                write_whole(folder.path / LOG, log)
        return Start(state, self._brought_up_to_date(record), is_saved=not parent)

    def _resumed(self, folder: RunFolder, accept_changes: bool) -> _Found | None:
        if found := self._restore(folder, accept_changes, tidy=True):
            found.record.best_evaluation = best_evaluation(folder, found.record, self._options.goal)
        return found

    def _branched(self) -> _Found | None:
        if not self._options.branch_from:
            return None
        parent, step = parent_of(self._options)
        if not (found := self._restore(parent, accept=True, tidy=False, step=step)):
            raise UsageError(
                f"Trainer.branch_from names {parent.path}, which has no checkpoint yet."
            )
        record = found.record
        if record.step >= self._options.steps:
            name = self._options.length_option
            raise UsageError(
                f"Trainer.{name} is {getattr(self._options, name)}, but the branch starts from "
                f"step {record.step} and counts on from there. Raise it."
            )
        best = self._options.goal.best([record.last_evaluation or {}] * record.is_evaluated)
        return found._replace(
            record=replace(record, best_evaluation=best, finished_by="", kept=[]),
            changes=[x for x in found.changes if not x.startswith("Trainer.branch_from")],
        )

    def _restore(
        self, folder: RunFolder, accept: bool, tidy: bool, step: int | None = None
    ) -> _Found | None:
        lines: list[str] = []

        def reviewed(stored: Record) -> TrainState:
            changes.require_skips_ahead(stored, self._options)
            changed = self._settings.changes_since(stored)
            if stored.fingerprint == self._splits.fingerprint:
                changes.require_same_windows(changed, self._splits)
            others = [
                edits_since(stored, lambda: self._computation(stored.inputs)),
                self._redivision(folder, changed),
                changes.for_the_schedule(changed, self._nontrainable, stored, self._options.steps),
            ]
            lines[:] = changes.review(
                folder, stored, self._settings, self._splits, list(filter(None, others)), accept
            )
            return self._steps.shapes

        def read(state: TrainState, record: Record) -> _Found:
            return _Found(self._steps.stacked(state), record, folder, lines)

        return restore(folder.checkpoints, reviewed, read, tidy, step)

    def _finished(self, found: _Found) -> Start:
        record, folder = found.record, found.folder
        longer = f"raise Trainer.{self._options.length_option}"
        remedy = "change Trainer.callbacks" if record.finished_by else longer
        why = f", since {record.finished_by}" if record.finished_by else ""
        say(
            f"The run in {folder.path} is already finished, at step {record.step}{why}. "
            f"To train it further, {remedy}."
        )
        if hosts.anyone(not folder.has_all_files(self._splits.kept)):
            self._describe(folder, record)
        return Start(found.state, record)

    def _new(self) -> StackedState:
        preflight, first = self._preflight, self._nontrainable.first_inputs()
        state = self._steps.initialize(first, preflight.batch, preflight.given)
        for line in preflight.origins:
            say(line)
        return state

    def _continued(self, found: _Found, accept_changes: bool, is_branch: bool) -> StackedState:
        state, record, lines = found.state, found.record, list(found.changes)
        if lines and (accept_changes or is_branch):
            # The config may have changed a rate, or dropped the schedule that set it.
            defaults = {key: np.float32(x) for key, x in state.rest.control_defaults().items()}
            defaults = jax.device_put(defaults, self._steps.layout.everywhere)
            state = state.with_model_state(state.variables.state | defaults)
        if (before := found.folder.description().get("devices", self._devices)) != self._devices:
            lines.append("devices: " + " -> ".join(map(describe_devices, [before, self._devices])))
        lines += self._preflight.reader.news(bookmarks_in(record, self._splits))
        if lines:
            upcoming = self._nontrainable.entries(record.history, record.step + 1)
            lines += changes.jumps(record.entries, upcoming)
        start = f"Branching from {found.folder.path} at" if is_branch else "Resuming from"
        say(
            f"{start} step {record.step}, with its optimizer state and place in the data."
            + "".join(f"\n  {line}" for line in lines)
        )
        return state

    def _brought_up_to_date(self, record: Record) -> Record:
        inputs, named = described(self._preflight.batch.inputs), self._preflight.held_out
        now = replace(
            record,
            bookmarks=bookmarks_in(record, self._splits),
            settings=self._settings.values,
            defaults=self._settings.defaults,
            fingerprint=self._splits.fingerprint,
            set_fingerprints={
                x.prefix: x.splits.fingerprint + (x.omission and WITHOUT + x.omission)
                for x in named
                if x.prefix
            },
            inputs=inputs,
            artifacts=digests(self._splits.kept),
            code=computation.code_in_use(self._settings.modules),
            computation=self._computation(inputs),
        )
        return continued(record, now, self._options.goal)

    def _redivision(self, folder: RunFolder, changed: dict[str, str]) -> str:
        """Under the first version of the step, a statistic is that of one part of the batch."""
        if self._options.step_version > 1:
            return ""
        is_divided = changed.keys() & {"Trainer.microbatches", "Trainer.sequence_parallel"}
        before = folder.description().get("devices", self._devices)
        for pooling in self._steps.traced.poolings:
            if is_divided or (
                before["count"] != self._devices["count"] and not pooling.spans_devices
            ):
                return f"the batch is divided anew, and {pooling}"
        return ""

    def _computation(self, inputs: list[dict[str, Any]]) -> dict[str, str]:
        of_model = computation.of_model(self._options, inputs)
        return of_model | computation.of_training(self._options, self._splits)

    def _describe(self, folder: RunFolder, record: Record) -> None:
        with hosts.together():
            if hosts.is_primary():
                config, splits = self._options.config_file(), self._splits
                steps = record.step, self._options.steps
                folder.describe(config, *steps, splits.fingerprint, splits.kept, self._devices)
                base_models.write(folder, self._options.base_models.values())
                self._preflight.trained_on.write(folder)
