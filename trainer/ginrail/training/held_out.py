"""The data that a run is evaluated on: its own held-out split, and `Trainer.eval_sets`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ginrail.core import Variables
from ginrail.data.interface import load, spec_of
from ginrail.data.loading.batches import Batch, evaluation_batches, prefetched
from ginrail.data.loading.sources import HostShard, Source, Splits
from ginrail.data.tokenizers import Artifacts
from ginrail.errors import UsageError
from ginrail.parallel.messages import warn
from ginrail.runs.record import Row
from ginrail.training.compiled import CompiledSteps
from ginrail.training.options import Options
from ginrail.user_code import explained

# In a row, the number of examples that its figures come from, if there are more.
SUBSET = "subset"

_MOST_NOTES = 3


@dataclass(frozen=True)
class HeldOut:
    # Before the names of its metrics, such as 'wiki/'.
    prefix: str
    source: Source
    splits: Splits
    limit: int | None = None

    def batches(self, shard: HostShard) -> Iterator[Batch]:
        return evaluation_batches(self.source, self.splits.input_name, shard, self.limit)

    @functools.cached_property
    def is_subset(self) -> bool:
        if self.limit is None:
            return False
        one_more = dataclasses.replace(self, limit=self.limit + 1).batches(HostShard(16))
        return sum(b.mask.reshape(len(b.mask), -1).any(1).sum() for b in one_more) > self.limit


def load_data(data: Any, kept: Artifacts) -> Splits:
    with explained("The data can't be loaded", always=False):
        splits = load(data, kept)
    for note in splits.notes[:_MOST_NOTES]:
        warn(note)
    if len(splits.notes) > _MOST_NOTES:
        warn(f"The data has {len(splits.notes) - _MOST_NOTES} more warnings: see `ginrail check`.")
    return splits


def named_sets(options: Options, kept: Artifacts, limit: int | None) -> list[HeldOut]:
    """Each is read with the run's tokenizer, and scored whole unless it has a held-out split."""
    tokenizer, found = spec_of(options.data).tokenizer, []
    for name, data in options.eval_sets.items():
        try:
            if (other := spec_of(data).tokenizer) != tokenizer:
                if None in (other, tokenizer) or "tokenizer" not in getattr(
                    data, "__dataclass_fields__", ()
                ):
                    raise UsageError(f"Its tokenizer is {other}. Give it the run's, {tokenizer}.")
                data = dataclasses.replace(data, tokenizer=tokenizer)  # type: ignore[type-var]
            splits = load_data(data, kept)
        except UsageError as error:
            raise UsageError(
                f"Trainer.eval_sets has '{name}', which can't be read. {error}"
            ) from None
        found.append(
            HeldOut(f"{name}/", splits.whole or splits.eval or splits.train, splits, limit)
        )
    return found


def evaluate(
    steps: CompiledSteps,
    variables: Variables,
    sets: Sequence[HeldOut],
    watch: Callable[[Iterator[Batch]], Iterator[Batch]] = iter,
) -> Row:
    row: Row = {}
    for held_out in sets:
        with prefetched(held_out.batches(steps.host_shard())) as batches:
            metrics = steps.evaluate(variables, watch(batches))
        metrics |= {SUBSET: held_out.limit or 0} if held_out.is_subset else {}
        row |= {held_out.prefix + name: value for name, value in metrics.items()}
    return row


def require_metric(option: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"{option} is '{name}'. Choose from {', '.join(known)}.")
