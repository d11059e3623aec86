"""The data that a run is evaluated on: its own held-out split, and `Trainer.eval_sets`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ginrail.base.direction import SOURCE, SUBSET
from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core import Variables
from ginrail.data.datasets.questions import Benchmark, Questions
from ginrail.data.formats import split_names
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch, Prefetched, evaluation_batches
from ginrail.data.loading.indexed import Indexed
from ginrail.data.loading.sources import HostShard, Side, Source, Splits
from ginrail.data.tokenizers import Artifacts, Tokenizer
from ginrail.parallel.messages import say, warn
from ginrail.runs.record import Row
from ginrail.training.benchmarks import benchmark_figures, for_run, losses_by_position
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.trained_on import TrainedOn

# Before the names of the test split's metrics.
TEST = "test/"

_MOST_NOTES = 3
_OF_SEQUENCES = "language modelling", "other"


@dataclass(frozen=True)
class HeldOut:
    # Before the names of its metrics, such as 'wiki/'.
    prefix: str
    source: Source
    splits: Splits
    limit: int | None = None
    # Whether the `limit` takes examples from all over the source, and not its first.
    is_spread: bool = True
    is_test: bool = False
    # How many examples it lacks because the run has trained on them, and a digest of those.
    left_out: int = 0
    omission: str = ""

    def batches(self, shard: HostShard, features: Sequence[str] = ()) -> Iterator[Batch]:
        return evaluation_batches(self._chosen, self.splits.input_name, shard, self.limit, features)

    def first_batch(self, prepare: Preparation) -> Batch:
        """For its shapes. The objective has no part in a benchmark."""
        if self.questions:
            return next(self.batches(prepare.shard))
        return prepare(next(self.batches(prepare.shard, prepare.features)))

    def names(self, usual: Sequence[str]) -> list[str]:
        """Of its figures, which are the `usual` ones unless it is a benchmark."""
        names = self.questions.names if self.questions else usual
        return [self.prefix + source + x for source in ["", *self.by_source] for x in names]

    @property
    def questions(self) -> Questions | None:
        """Those that are scored, if it is a benchmark."""
        if not isinstance(self.source, Questions):
            return None
        return self.source.spread(self.limit) if self.limit else self.source

    @functools.cached_property
    def _chosen(self) -> Source:
        return spread(self.source, self.limit) if self.limit and self.is_spread else self.source

    @property
    def by_source(self) -> dict[str, "HeldOut"]:
        """A Mixture's examples, under what stands before the names of each source's figures."""
        if not hasattr(self.source, "by_source"):
            return {}
        return {
            f"{SOURCE}{name}/": dataclasses.replace(self, source=source, limit=None)
            for name, source in self.source.by_source(self.limit, self.is_spread).items()
        }

    @property
    def count(self) -> int | None:
        """How many examples are scored, where that is known beforehand."""
        count = self.source.count(training=False) if isinstance(self.source, Indexed) else None
        return count and min(count, self.limit or count)

    @functools.cached_property
    def is_subset(self) -> bool:
        if self.limit is None:
            return False
        if isinstance(self.source, Indexed):
            return self.source.count(training=False) > self.limit
        name, limit = self.splits.input_name, self.limit + 1
        one_more = evaluation_batches(self.source, name, HostShard(16), limit)
        return sum(b.mask.reshape(len(b.mask), -1).any(1).sum() for b in one_more) > self.limit


def spread(source: Any, limit: int) -> Source:
    """One that can't be spread has only its first examples to give."""
    return source.spread(limit) if hasattr(source, "spread") else source


def sets_in(
    splits: Splits, trained: TrainedOn, prefix: str = "", whole: bool = False
) -> list[HeldOut]:
    """Its validation split or the `whole` of it, and its test split, less what was trained on."""
    found, left_out = [], 0
    for side in [None] if whole else [Side.VALIDATION, Side.TEST]:
        source, count = trained.unseen(splits, side)
        left_out, is_test = left_out + count, side == Side.TEST
        if source:
            name, omission = prefix + TEST * is_test, trained.overlap(splits) if count else ""
            found.append(
                HeldOut(name, source, splits, is_test=is_test, left_out=count, omission=omission)
            )
    if left_out and not found:
        raise UsageError(f"The run has trained on all {left_out:,} examples that it would score.")
    return found


def load_data(data: Any, kept: Artifacts) -> Splits:
    with explained("The data can't be loaded", always=False):
        splits = data.load(kept)
    for note in splits.notes[:_MOST_NOTES]:
        warn(note)
    if len(splits.notes) > _MOST_NOTES:
        warn(f"The data has {len(splits.notes) - _MOST_NOTES} more warnings: see `ginrail check`.")
    return splits


def sets_of(options: Options, splits: Splits, trained: TrainedOn) -> list[HeldOut]:
    """All that a run is scored on. `splits` are those of its own data."""
    spec = spec_of(options.data)
    if options.loss_by_position and not (spec.length and spec.task in _OF_SEQUENCES):
        raise UsageError("Trainer.loss_by_position needs a language model. Unset it.")
    try:
        found = sets_in(splits, trained.before_now())
    except UsageError as error:
        raise UsageError(f"{error} Hold out other data, or use another --output_dir.") from None
    for name, data in options.eval_sets.items():
        if splits.test and f"{name}/" == TEST:
            raise UsageError("Trainer.eval_sets has 'test', and so has the data. Rename the set.")
        other = _loaded(name, data, options, splits.kept)
        found += _named_sets(name, other, trained, is_checked=options.eval_version > 1)
    return found


def _named_sets(name: str, splits: Splits, trained: TrainedOn, is_checked: bool) -> list[HeldOut]:
    """One that is named for training is meant to hold what was trained on."""
    as_given = sets_in(splits, TrainedOn(), f"{name}/", is_unsplit(splits))
    if split_names.read(name).split == "train":
        return as_given
    problem = f"Trainer.eval_sets has '{name}', which isn't held out."
    try:
        found = sets_in(splits, trained, f"{name}/", is_unsplit(splits))
    except UsageError as error:
        if is_checked:
            raise UsageError(
                f"{problem} {error} Give it other data, or name it 'train_{name}'."
            ) from None
        warn(f"{problem} {error}")
        return as_given
    if (count := sum(x.left_out for x in found)) and not is_checked:
        warn(f"{problem} The run has trained on {count:,} of its examples.")
        return as_given
    if count:
        say(f"'{name}' is scored without {count:,} examples that the run trains on.")
    return found


def is_unsplit(splits: Splits) -> bool:
    """Whether another run scores all of it, since none of it is named as held out."""
    return bool(splits.whole) or not (splits.eval or splits.test)


def with_tokenizer(data: Any, tokenizer: Tokenizer | None) -> Any:
    """Other data, to be read with the run's tokenizer."""
    if (other := spec_of(data).tokenizer) == tokenizer:
        return data
    if None in (other, tokenizer) or "tokenizer" not in getattr(data, "__dataclass_fields__", ()):
        raise UsageError(f"Its tokenizer is {other}. Give it the run's, {tokenizer}.")
    return dataclasses.replace(data, tokenizer=tokenizer)


def _loaded(name: str, data: Any, options: Options, kept: Artifacts) -> Splits:
    try:
        data = for_run(data, options) if isinstance(data, Benchmark) else data
        return load_data(with_tokenizer(data, spec_of(options.data).tokenizer), kept)
    except UsageError as error:
        raise UsageError(f"Trainer.eval_sets has '{name}', which can't be read. {error}") from None


def evaluate(
    steps: CompiledSteps,
    prepare: Preparation,
    variables: Variables,
    sets: Sequence[HeldOut],
    watch: Callable[[Iterator[Batch]], Iterator[Batch]] = iter,
) -> Row:
    def totals_of(held_out: HeldOut) -> dict[str, Any]:
        unprepared = held_out.batches(prepare.shard, prepare.features)
        with contextlib.closing(Prefetched(unprepared)) as batches:
            ready = (prepare(x, variables, index=n) for n, x in enumerate(watch(batches)))
            return steps.totals(variables, prepare.seed, ready)

    def usual_figures(held_out: HeldOut) -> Row:
        """A Mixture's sources are scored in turn, so that no example is scored twice."""
        each = {prefix: totals_of(x) for prefix, x in held_out.by_source.items()}
        figures = steps.means(*each.values() or [totals_of(held_out)])
        for prefix, totals in each.items():
            figures |= {prefix + name: x for name, x in steps.means(totals).items()}
        return figures

    row: Row = {}
    for held_out in sets:
        if questions := held_out.questions:
            metrics = benchmark_figures(steps, variables, prepare.seed, questions, watch)
        else:
            metrics = usual_figures(held_out)
        if steps.options.loss_by_position and not questions:
            batches = watch(held_out.batches(prepare.shard))
            metrics |= losses_by_position(steps, variables, prepare.seed, batches)
        metrics |= {SUBSET: held_out.limit or 0} if held_out.is_subset else {}
        row |= {held_out.prefix + name: value for name, value in metrics.items()}
    return row


def require_metric(option: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"{option} is '{name}'. Choose from {', '.join(known)}.")
