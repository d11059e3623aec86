"""The streams that training and evaluation read."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.data.loading.sources import HostShard, Source, Splits
from ginrail.data.loading.stream import InputName, dataset_to_stream

T = TypeVar("T")

_PREFETCHED = 2


class Batch(NamedTuple):
    """What one training step is given.

    Args:
        inputs: the model's arguments, each [batch, ...].
        target: what the loss compares the output with.
        mask: float32 weights, for the leading axes of the target.
        features: by name, the data's other features that an `Objective` has asked for.
    """

    inputs: tuple[Any, ...]
    target: Any
    mask: Any
    features: dict[str, Any] = {}  # noqa: RUF012


class Position(NamedTuple):
    """How far training has read: `offset` examples into `epoch`."""

    epoch: int = 0
    offset: int = 0


def blank_tokens(length: int, inputs: int) -> Batch:
    """One example of the shapes that a language model takes."""
    tokens = np.zeros((1, length), np.int32)
    return Batch((tokens,) * inputs, tokens, tokens.astype(np.float32))


def with_length(batch: Batch, length: int) -> Batch:
    """Zeros, in the shapes that a batch of windows has at another length."""

    def resized(x: np.ndarray) -> np.ndarray:
        axes = [length if size == batch.target.shape[-1] else size for size in x.shape[1:]]
        return np.zeros((len(x), *axes), x.dtype)

    features = {name: resized(x) for name, x in batch.features.items()}
    inputs = tuple(map(resized, batch.inputs))
    return Batch(inputs, resized(batch.target), resized(batch.mask), features)


def training_batches(
    splits: Splits, shard: HostShard, seed: int, start: Position, features: Sequence[str] = ()
) -> Iterator[tuple[Batch, Position]]:
    """Endless batches of the first stage, each with the position from which to resume after it."""
    offset = start.offset
    for epoch in itertools.count(start.epoch):
        dataset = splits.train.shuffled(shard, seed, epoch, offset)
        for batch in batches_of(dataset, splits.input_name, features):
            offset += shard.batch_size
            yield batch, Position(epoch, offset)
        if offset == 0:
            raise too_few(shard.batch_size)
        offset = 0


def too_few(batch_size: int) -> UsageError:
    return UsageError(
        f"The training data has fewer than {batch_size} examples, which is one batch. Lower "
        "Trainer.batch_size, or use more data."
    )


def evaluation_batches(
    source: Source,
    input_name: InputName,
    shard: HostShard,
    limit: int | None,
    features: Sequence[str] = (),
) -> Iterator[Batch]:
    return batches_of(source.in_order(shard, limit), input_name, features)


class Prefetched(Iterator[T]):
    """The same items, prepared ahead on a thread, which ends when this is closed."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._pool = ThreadPoolExecutor(1, "prefetch")
        self._ahead: deque[Future[T | None]] = deque()

    def __next__(self) -> T:
        while len(self._ahead) <= _PREFETCHED:
            self._ahead.append(self._pool.submit(next, self._items, None))
        if (item := self._ahead.popleft().result()) is None:
            raise StopIteration
        return item

    def wait(self) -> None:
        """Until the thread is idle."""
        wait(self._ahead)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def checked_batch(
    inputs: Any, target: np.ndarray, mask: np.ndarray | None, features: dict[str, Any]
) -> Batch:
    mask = np.ones(len(target), np.float32) if mask is None else mask.astype(np.float32)
    if mask.shape != target.shape[: mask.ndim]:
        raise UsageError(
            f"The mask has shape {list(mask.shape)} and the target {list(target.shape)}. "
            "Give the mask the target's leading axes."
        )
    return Batch(inputs if isinstance(inputs, tuple) else (inputs,), target, mask, features)


def batches_of(dataset: Iterable[Any], name: InputName, wanted: Sequence[str]) -> Iterator[Batch]:
    for item in dataset:
        ((inputs, target, *mask),) = dataset_to_stream([item], name)
        given = item[0] if isinstance(item[0], Mapping) else {}
        if absent := [x for x in wanted if x not in given]:
            raise UsageError(
                f"The objective reads the feature '{absent[0]}', but the data has "
                f"{', '.join(given) or 'no named features'}. Add it to the data."
            )
        features = {x: np.asarray(given[x]) for x in wanted}
        yield checked_batch(inputs, target, mask[0] if mask else None, features)
