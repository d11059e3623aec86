"""The data and the model put together, with nothing compiled: most mistakes show here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ginrail.base.direction import SUBSET
from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core import Variables, terms
from ginrail.data.datasets.reader import Reader
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import Artifacts
from ginrail.parallel.layouts import Layout
from ginrail.parallel.messages import warn
from ginrail.runs.checkpoints.listing import record_if_ours
from ginrail.runs.folder import RunFolder
from ginrail.runs.metrics_log import ROW_NAMES
from ginrail.runs.record import Record, differ
from ginrail.runs.state import without_companions
from ginrail.runs.stored import run_and_step
from ginrail.training.held_out import TEST, HeldOut, load_data, require_metric, sets_of
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.sharing import SharedSteps, shared_steps
from ginrail.training.stages import bookmarks_in, reader_of
from ginrail.training.startup.budget import steps_within
from ginrail.training.startup.companions import OtherWeights
from ginrail.training.startup.model_summary import ModelSummary, blaming_the_model
from ginrail.training.startup.pretrained import Pretrained
from ginrail.training.startup.soundness import require_later_stages, require_soundness
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.options import StepOptions
from ginrail.training.trained_on import TrainedOn, require_apart


@dataclass(frozen=True)
class Preflight:
    shared: SharedSteps
    nontrainable: Nontrainable
    prepare: Preparation
    splits: Splits
    reader: Reader
    # This host's rows of the first one.
    batch: Batch
    # The weights that a new run is given, and lines that say from where.
    given: Variables
    origins: list[str]
    # What training is evaluated on, and what is scored only when it ends.
    held_out: list[HeldOut]
    tests: list[HeldOut]
    trained_on: TrainedOn

    @property
    def steps(self) -> CompiledSteps:
        return self.shared.steps

    @classmethod
    def of(cls, options: Options, devices: Sequence[Any]) -> "Preflight":
        feeder = Feeder(StepOptions.of(options), devices)
        folder, step = RunFolder(options.output_dir), None
        has_begun = folder.has_weights()
        if options.branch_from and not has_begun:
            (folder, step), has_begun = parent_of(options), True
        first_weights = None if has_begun else _FirstWeights(options, feeder.layout)
        splits = load_data(options.data, (first_weights or folder).artifacts())
        _require_sound_data(splits, folder)

        prepare = Preparation(options, splits.kept, feeder.host_shard())
        with explained("The data can't be read", always=False):
            batch = prepare.first_batch(splits, options.seed)
        tracing = explained("The training step can't be traced")
        with blaming_the_model(options, splits, batch), tracing:
            shared = shared_steps(options, splits.kept, feeder, batch)
            require_soundness(options, shared.steps, batch)
        steps, summary = shared.steps, ModelSummary.of_trace(shared.steps.traced)
        summary.require_range(splits, batch)
        reader = reader_of(options, splits)
        require_later_stages(options, steps, reader, prepare)
        if options.length_option != "steps":
            past = bookmarks_in(_record_at(folder, step), splits)
            options.steps = steps_within(options, reader, past, steps, batch)

        trained_on = TrainedOn.of(splits, before := TrainedOn.read(folder))
        if not has_begun or (before and before.identity != trained_on.identity):
            require_apart(splits)
        held_out, tests = _sets(options, splits, trained_on)
        for named in (x for x in (*held_out, *tests) if x.splits is not splits):
            first = named.first_batch(prepare)
            if len(first.inputs) != len(batch.inputs) or named.questions:
                ModelSummary.of(options, first.inputs)
            summary.require_range(named.splits, first)
        nontrainable = Nontrainable(options)
        _require_names(options, nontrainable, steps.traced.variables, held_out)

        given, origins = first_weights.load(steps) if first_weights else (Variables({}), [])
        return cls(
            shared=shared,
            nontrainable=nontrainable,
            prepare=prepare,
            splits=splits,
            reader=reader,
            batch=batch,
            given=given,
            origins=origins,
            held_out=held_out,
            tests=tests,
            trained_on=trained_on,
        )


class _FirstWeights:
    """What a new run takes from other runs and from pretrained models."""

    def __init__(self, options: Options, layout: Layout) -> None:
        self._own = Pretrained(options, layout) if options.init_from else None
        self._others = OtherWeights(options, layout)

    def artifacts(self) -> Artifacts:
        return {**self._others.artifacts(), **(self._own.vocabulary() if self._own else {})}

    def load(self, steps: CompiledSteps) -> tuple[Variables, list[str]]:
        given, origins = Variables({}), []
        if self._own:
            given, origin = self._own.load(without_companions(steps.traced.variables))
            origins.append(origin)
        return given, origins + self._others.load(steps, given)


def parent_of(options: Options) -> tuple[RunFolder, int | None]:
    """The run and the step that Trainer.branch_from names."""
    folder, step = run_and_step(options.branch_from)
    if folder.is_export or not folder.has_weights():
        raise UsageError(
            f"Trainer.branch_from is {options.branch_from}, which isn't a run's checkpoint. Name "
            "RUN/checkpoints/STEP, or take weights alone with Trainer.init_from."
        )
    return folder, step


def _record_at(folder: RunFolder, step: int | None) -> Record | None:
    if step is None:
        return folder.latest_record()
    return record_if_ours(folder.checkpoints / str(step))


def _require_sound_data(splits: Splits, folder: RunFolder) -> None:
    for fault in splits.faults:
        # Only a run that has already trained on this very data goes on with it.
        record = folder.latest_record()
        if not record or differ(record.fingerprint, splits.fingerprint):
            raise UsageError(fault)
        warn(fault)


def _sets(
    options: Options, splits: Splits, trained_on: TrainedOn
) -> tuple[list[HeldOut], list[HeldOut]]:
    """Those to evaluate on, and those to test on."""
    sets = [
        replace(x, limit=options.eval_examples, is_spread=options.eval_version > 1)
        for x in sets_of(options, splits, trained_on)
    ]
    if splits.test and options.best_metric.startswith(TEST):
        raise UsageError(
            f"Trainer.best_metric is '{options.best_metric}', but the test split chooses "
            f"nothing. To let it, set {type(options.data).__name__}.eval_split = 'test'."
        )
    return [x for x in sets if not x.is_test], [x for x in sets if x.is_test]


def _require_names(
    options: Options, nontrainable: Nontrainable, variables: Variables, held_out: list[HeldOut]
) -> None:
    """Each value in a row has its own name, and what refers to one finds it."""
    losses, metrics = (terms.names_of(variables.constants, kind) for kind in ("loss", "metric"))
    taken = {*ROW_NAMES, SUBSET, *options.metrics, *nontrainable.entries([], 1)}
    if twice := (taken & {*losses, *metrics}) | ({*losses} & {*metrics}):
        raise UsageError(f"The model reports '{min(twice)}', a name that is in use. Rename it.")
    usual = ["loss", *options.metrics, *losses, *metrics]
    names = [name for own in held_out for name in own.names(usual)] or usual
    # What callbacks add shows only at the first evaluation.
    if not options.callbacks:
        if options.best_metric != "loss":
            require_metric("Trainer.best_metric", options.best_metric, names)
        # A schedule that reads an evaluation fails now, if it ever will.
        nontrainable.entries([dict.fromkeys(["step", *names], 1.0)], 1)
