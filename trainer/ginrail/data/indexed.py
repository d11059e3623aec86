"""Sources that can read any example by its index, so that resuming costs nothing."""

import abc
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ginrail.data.sources import Share, Splits
from ginrail.errors import UsageError

Examples = tuple[dict[str, np.ndarray], np.ndarray]


class Indexed(abc.ABC):
    @abc.abstractmethod
    def count(self, training: bool) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        """Any randomness may depend on the index and (seed, epoch) alone; None turns it off."""

    def order(self, seed: int, epoch: int) -> np.ndarray:
        count = self.count(training=True)
        order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
        np.random.default_rng([seed, epoch]).shuffle(order)
        return order

    def shuffled(self, share: Share, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        order = self.order(seed, epoch)
        for start in range(skip, len(order), share.batch_size):
            # The last batch is filled up from the start of its epoch.
            yield self.read(order.take(start + share.rows, mode="wrap"), (seed, epoch))

    def in_order(self, share: Share, limit: int | None) -> Iterator[Examples]:
        count = self.count(training=False)
        count = min(count, limit or count)
        for start in range(0, count, share.batch_size):
            indices = start + share.rows
            features, target = self.read(np.minimum(indices, count - 1), None)
            # Transposed, a mask of any rank has its rows last, where they broadcast.
            mask = (np.transpose(features.get("mask", 1)) * (indices < count)).T
            yield features | {"mask": mask}, target


@dataclass(frozen=True)
class Rows(Indexed):
    inputs: np.ndarray
    targets: np.ndarray

    def __post_init__(self) -> None:
        if not 0 < len(self.inputs) == len(self.targets):
            raise UsageError(
                f"The data has {len(self.inputs)} inputs and {len(self.targets)} targets. "
                "It needs as many of one as of the other, and at least one."
            )

    def count(self, training: bool) -> int:
        return len(self.inputs)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        return {"input": self.inputs[indices]}, self.targets[indices]


@dataclass(frozen=True)
class Arrays:
    """Examples in memory, as pairs of (inputs, targets) with an example in each row."""

    train: tuple[Any, Any] = field(repr=False)
    eval: tuple[Any, Any] | None = field(default=None, repr=False)

    def load(self) -> Splits:
        train = Rows(*map(np.asarray, self.train))
        held_out = None if self.eval is None else Rows(*map(np.asarray, self.eval))
        contents = fingerprint([*self.train, *(self.eval or ())])
        return Splits(train, held_out, "input", contents, f"{len(train.inputs):,} examples")


def fingerprint(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()[:16]
