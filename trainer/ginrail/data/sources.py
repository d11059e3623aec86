"""What the Trainer asks of a data set."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ginrail.data.stream import InputName
from ginrail.data.tokenizers import Kept


class Share(NamedTuple):
    """One host's part of every global batch."""

    batch_size: int
    host: int = 0
    hosts: int = 1

    @property
    def rows(self) -> np.ndarray:
        size = self.batch_size // self.hosts
        return np.arange(self.host * size, (self.host + 1) * size)


class Source(Protocol):
    """Examples, as a host's rows of batches of (features, target).

    The global batches never depend on the number of hosts, and all hosts get as many.
    """

    def shuffled(self, share: Share, seed: int, epoch: int, skip: int) -> Iterable[Any]:
        """One epoch of full batches, after its first `skip` examples."""

    def in_order(self, share: Share, limit: int | None) -> Iterable[Any]:
        """The first `limit` examples, once each. The feature 'mask' is 0 on filler rows."""


class Extent(NamedTuple):
    """The range of some tokens or labels, to compare with the model's."""

    kind: Literal["token", "label"]
    lowest: int
    highest: int
    # For a limit: the place and the value of the first that isn't from 0 to below it.
    find: Callable[[int], tuple[str, int] | None]


@dataclass(frozen=True)
class Splits:
    train: Source
    eval: Source | None
    input_name: InputName
    # Changes when the examples do, and not when they only move.
    fingerprint: str
    description: str
    # Both splits as one, where the held-out one was cut from the same files.
    whole: Source | None = None
    # What one target is, for the progress display.
    unit: str = "examples"
    # What was learnt from the data, such as a vocabulary, for the run folder to keep.
    kept: Kept = field(default_factory=dict)
    extents: Sequence[Extent] = ()
    # What was guessed about the files, for the user to see.
    notes: Sequence[str] = ()


@runtime_checkable
class Data(Protocol):
    """A description of a data set. Nothing is read before `load`.

    One that learns from its data takes the files that its run has kept, as `load(kept)`.
    """

    def load(self) -> Splits: ...


def load(data: Any, kept: Kept) -> Splits:
    return data.load(kept) if inspect.signature(data.load).parameters else data.load()
