"""Evaluation after training: which examples it scores, and saying so."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.data import Chat, Text
from ginrail.data.datasets.questions import Benchmark
from ginrail.data.formats.cache import progress
from ginrail.data.interface import Data, spec_of
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import Record, Row, differ
from ginrail.runs.state import COMPANIONS, without_companions
from ginrail.training.benchmarks import for_run
from ginrail.training.callbacks.base import Loop
from ginrail.training.held_out import (
    TEST,
    HeldOut,
    evaluate,
    is_unsplit,
    load_data,
    sets_in,
    sets_of,
    with_tokenizer,
)
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.sharing import shared_steps
from ginrail.training.startup.model_summary import ModelSummary, blaming_the_model
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.options import StepOptions
from ginrail.training.step.stacked import StackedState, layer_paths, stackable, unstacked
from ginrail.training.trained_on import TrainedOn, identity_of

_ANYWAY = "To score it all the same, pass --include_trained."


class Scope(NamedTuple):
    sets: list[HeldOut]
    # For the result's JSON.
    report: dict[str, Any]


class Scores(NamedTuple):
    row: Row
    report: dict[str, Any]


@dataclass
class Restored:
    state: StackedState
    record: Record


def scores_of(
    options: Options,
    feeder: Feeder,
    run: Loop | Restored,
    data: Data | None,
    include_trained: bool,
    own: Callable[[], Data],
) -> Scores:
    """`own` gives the data that the run was trained on."""
    folder, record = RunFolder(options.output_dir), run.record
    artifacts, stored = folder.artifacts_of(record), TrainedOn.read(folder)
    if isinstance(data, Benchmark):
        data, options = for_run(data, options), copy.copy(options)
        options.objective = None  # It may need features that only its own data has.
    tokenizer = spec_of(options.data).tokenizer
    # A run with no tokenizer file may have read token files, whose tokenizer only the caller knows.
    if data and spec_of(data).tokenizer and tokenizer and tokenizer.file_name:
        data = with_tokenizer(data, tokenizer)
    splits = load_data(data or options.data, artifacts)
    if data is None and not include_trained:
        scope = own_scope(options, splits, record, stored)
    elif isinstance(data, Benchmark) or (isinstance(data, Chat) and isinstance(options.data, Text)):
        # The run has no examples of that kind to compare them with.
        scope = _scope(_named_sets(splits, TrainedOn()), splits, _part_of(splits), "not checked")
    else:
        scope = other_scope(
            options, splits, record, stored, lambda: own().load(artifacts), include_trained
        )
    say(_described(scope.report))
    sets = _limited(scope.sets, options, record)

    prepare = Preparation(options, splits.kept, feeder.host_shard())
    first = sets[0].first_batch(prepare)
    steps = _steps_for(options, feeder, run, splits, first)
    with _shown(sets, prepare.shard.batch_size, options.loss_by_position) as watch:
        row = evaluate(steps, prepare, run.state.averaged(), sets, watch)
    if all(x.prefix == TEST for x in sets):  # Then those are the figures asked for.
        row = {name.removeprefix(TEST): x for name, x in row.items()} | row
    counts = {x.prefix.removesuffix("/") or "eval": x.count for x in sets if x.count is not None}
    averaged = {"averaged_steps": record.averaged_steps} if record.averaged_steps else {}
    return Scores({"step": record.step, **row}, scope.report | {"examples": counts} | averaged)


def row_losses(
    options: Options, devices: Sequence[Any], run: Loop | Restored, splits: Splits, batch: Batch
) -> list[float]:
    """Of each row of a global batch alone, so that any loss or objective will do."""
    options = copy.copy(options)
    options.microbatches = 1
    feeder = Feeder(StepOptions.of(options), devices)
    prepare = Preparation(options, splits.kept, feeder.host_shard(1))

    def alone(row: int) -> Batch:
        """Each device gets a copy."""
        return jax.tree.map(lambda x: x[[row] * len(prepare.shard.rows)], batch)

    steps = _steps_for(options, feeder, run, splits, prepare(alone(0)))
    weights, losses = run.state.averaged(), []
    with progress("Scoring", len(batch.target), " rows") as bar:
        for row in range(len(batch.target)):
            ready = prepare(alone(row), weights, index=row)
            losses.append(steps.evaluate(weights, prepare.seed, [ready])["loss"])
            bar.update(hosts.is_primary())
    return losses


def _steps_for(
    options: Options, feeder: Feeder, run: Loop | Restored, splits: Splits, first: Batch
) -> CompiledSteps:
    """It checks that the weights fit the model and the data, and stacks them."""
    with blaming_the_model(options, splits, first), explained("The model can't be evaluated"):
        steps = shared_steps(options, splits.kept, feeder, first).steps
    summary = ModelSummary.of_trace(traced := steps.traced)
    summary.require_weights(jax.eval_shape(unstacked, without_companions(run.state.variables)))
    summary.require_range(splits, first)
    paths = set(layer_paths(run.state.variables.params))
    if any(x.startswith(COMPANIONS) and x not in paths for x in traced.variables.params):
        raise UsageError(
            f"{options.output_dir} lacks the objective's companions, as any export does. Evaluate "
            "a run that has them, or pass --gin.Trainer.objective=None."
        )
    if isinstance(run, Restored) and not run.state.groups:
        groups = stackable(traced.structure.stacks, run.state.variables.params, traced.frozen)
        run.state = steps.stacked(run.state.rest, groups)
    return steps


def _limited(sets: list[HeldOut], options: Options, record: Record) -> list[HeldOut]:
    limit, is_old = options.eval_examples, options.eval_version == 1
    if is_old and record.settings.get("Trainer.eval_examples") == repr(limit):
        return sets  # Such a run's own limit was only for training.
    return [replace(x, limit=limit, is_spread=not is_old) for x in sets]


@contextlib.contextmanager
def _shown(
    sets: Sequence[HeldOut], batch_size: int, by_position: bool
) -> Iterator[Callable[[Any], Iterator[Batch]]]:
    """What to pass their batches through, for a progress bar."""

    def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            bar.update()

    passes = [x for held_out in sets for x in held_out.by_source.values() or [held_out]]
    counts = [math.ceil((x.count or 0) / batch_size) for x in passes]
    is_known = all(counts) and not by_position and not any(x.questions for x in sets)
    with progress("Scoring", sum(counts) if is_known else None, " batches") as bar:
        yield counted if hosts.is_primary() else iter


def own_scope(options: Options, splits: Splits, record: Record, stored: TrainedOn | None) -> Scope:
    """The run's own held-out examples."""
    if not _is_own(splits, record, stored):
        raise UsageError(
            f"The data has changed since step {record.step} was trained, in its files or in how "
            f"they are split, so the run's held-out examples are gone. It is now "
            f"{splits.description}.\nRestore it, or name it in --data to score what the run hasn't "
            "trained on."
        )
    sets = sets_of(options, splits, stored or TrainedOn.of(splits))
    return _scope(sets, splits, "the run's own held-out examples", "left out")


def other_scope(
    options: Options,
    splits: Splits,
    record: Record,
    stored: TrainedOn | None,
    own: Callable[[], Splits],
    include_trained: bool,
) -> Scope:
    """Of data that the user has named. `own` loads the run's, for want of a `stored` list."""
    part = _part_of(splits)
    if include_trained or not record.fingerprint:
        sets = _named_sets(splits, TrainedOn())
        return _scope(sets, splits, part, "included" if record.fingerprint else "not checked")
    if splits.fingerprint == record.fingerprint or _is_listed(splits, stored):
        return own_scope(options, splits, record, stored)
    if stored is None:
        with contextlib.suppress(UsageError):
            stored = TrainedOn.of(found) if _is_own(found := own(), record, None) else None
    # A stream can't be compared with any list, and is scored as its maker split it.
    is_comparable = splits.whole or splits.inventory
    if stored is None or (is_comparable and not stored.can_check(splits)):
        raise UsageError(
            "This run has no list of what it trained on, and its own data can't tell, so these "
            f"files may hold some of that: {splits.description}. {_ANYWAY}"
        )
    try:
        sets = _named_sets(splits, stored)
    except UsageError as error:
        raise UsageError(f"{error} Give --data other files. {_ANYWAY}") from None
    return _scope(sets, splits, part, "left out" if stored.can_check(splits) else "not checked")


def _part_of(splits: Splits) -> str:
    return "all examples" if is_unsplit(splits) else "the held-out examples"


def _described(report: dict[str, Any]) -> str:
    count = report["left_out"]
    caveats = {
        "left out": f" Left out {count:,} that the run has trained on." * bool(count),
        "included": " That includes any that the run has trained on.",
        "not checked": " Whether the model has trained on them can't be told.",
    }
    return f"Scoring {report['part']}: {report['data']}.{caveats[report['trained_on']]}"


def _named_sets(splits: Splits, trained: TrainedOn) -> list[HeldOut]:
    """The splits that the files name as held out, or else all of them."""
    named = replace(splits, eval=None) if splits.is_carved and splits.test else splits
    return sets_in(named, trained, whole=is_unsplit(splits))


def _is_own(splits: Splits, record: Record, stored: TrainedOn | None) -> bool:
    """For the data that the run's config names, whose fingerprint may be of a later version."""
    is_changed = record.fingerprint and differ(record.fingerprint, splits.fingerprint)
    return _is_listed(splits, stored) or not is_changed


def _is_listed(splits: Splits, stored: TrainedOn | None) -> bool:
    return stored is not None and stored.identity == identity_of(splits)


def _scope(sets: list[HeldOut], splits: Splits, part: str, trained_on: str) -> Scope:
    if not sets:
        raise UsageError("The data has no held-out split to evaluate. Give it one.")
    left_out = sum(x.left_out for x in sets)
    report = {"data": splits.description, "part": part}
    return Scope(sets, report | {"trained_on": trained_on, "left_out": left_out})
