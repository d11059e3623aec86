"""How many steps a run has, if it is given epochs, tokens or FLOPs."""

import bisect
import itertools
import math
from collections.abc import Callable
from fractions import Fraction

from ginrail.base.bookmarks import Bookmark
from ginrail.base.errors import UsageError
from ginrail.data.datasets.reader import Bookmarks, Reader
from ginrail.data.loading.batches import Batch, with_length
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps

_NEVER = 2**50


def steps_within(
    options: Options, reader: Reader, past: Bookmarks, steps: CompiledSteps, batch: Batch
) -> int:
    """The first step that reaches the budget. What a run or its parent has done counts as it was.

    `batch` is the first one.
    """
    if options.epochs:
        return _for_epochs(options.epochs, reader, past)
    width = math.prod(batch.target.shape[1:2] or batch.inputs[-1].shape[1:2])

    def tokens(stage: Bookmark) -> Fraction:
        if not (length := reader.mean_length(stage) or (reader.unit == "tokens" and width)):
            raise UsageError("Trainer.tokens needs data of tokens. Set Trainer.epochs instead.")
        return Fraction(length)

    def flops(stage: Bookmark) -> Fraction:
        own = with_length(batch, stage.length) if stage.length else batch
        each = Fraction(steps.model_flops(own), steps.options.batch_size)
        if not each:
            raise UsageError("Trainer.flops counts matrix products, and the model has none.")
        return each if stage.length else each * Fraction(reader.mean_length(stage) or width) / width

    amount, cost = (options.tokens, tokens) if options.tokens else (options.flops or 0, flops)
    return _for_amount(amount, cost, reader, past)


def _for_amount(
    amount: float, cost: Callable[[Bookmark], Fraction], reader: Reader, past: Bookmarks
) -> int:
    """`cost` is that of one example."""
    now = past[-1].step if past else 1
    stages = [*past[:-1]] or [x._replace(step=1) for x in past]
    stages += [reader.stage(x) for x in [now, *reader.boundaries] if x >= now]
    firsts = [1, *(x.step for x in stages[1:]), _NEVER]
    left = Fraction(amount)
    for stage, (first, end) in zip(stages, itertools.pairwise(firsts), strict=True):
        each = stage.batch_size * cost(stage) if end > first else 0
        if left <= each * (end - first):
            return first - 1 + math.ceil(left / each)
        left -= each * (end - first)
    return _NEVER


def _for_epochs(epochs: float, reader: Reader, past: Bookmarks) -> int:
    """A Mixture's epoch has as many examples as all its sources together."""
    now = reader.turned(past[-1] if past else None)
    if not reader.progress(now):
        raise UsageError(
            "Trainer.epochs needs data whose size is known, and this is streamed or endless. "
            "Unset it, and set Trainer.steps."
        )

    def is_reached(steps: int) -> bool:
        read = reader.progress(reader.moved(now, steps)).values()
        return sum((own - epochs + 1e-12) * size for own, size in read) >= 0

    for end in [*(x for x in reader.boundaries if x > now.step), _NEVER]:
        if is_reached(end - now.step):
            break
        now = reader.ahead(now, end)
    return now.step - 1 + bisect.bisect_left(range(end - now.step), True, key=is_reached)
