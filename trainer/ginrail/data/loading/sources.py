"""A loaded data set: its splits, and how a host reads its rows of their batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ginrail.data.loading.stream import InputName
from ginrail.data.tokenizers import Artifacts


class HostShard(NamedTuple):
    """One host's part of every global batch.

    Args:
        batch_size: of the global batch.
        host, hosts: this host's index, and how many there are.
        chosen: the rows themselves, where a mesh gives this host others than an equal slice.
    """

    batch_size: int
    host: int = 0
    hosts: int = 1
    chosen: tuple[int, ...] | None = None

    @property
    def rows(self) -> np.ndarray:
        """The indices of this host's rows in the global batch."""
        if self.chosen is not None:
            return np.array(self.chosen, int)
        size = self.batch_size // self.hosts
        return np.arange(self.host * size, (self.host + 1) * size)


class Source(Protocol):
    """Examples, as a host's rows of batches of (features, target).

    The global batches never depend on the number of hosts, and all hosts get as many.
    """

    def shuffled(self, shard: HostShard, seed: int, epoch: int, skip: int) -> Iterable[Any]:
        """One epoch of full batches, after its first `skip` examples."""

    def in_order(self, shard: HostShard, limit: int | None) -> Iterable[Any]:
        """The first `limit` examples, once each. The feature 'mask' is 0 on filler rows."""


class ValueRange(NamedTuple):
    """The range of some tokens or labels, to compare with the model's."""

    kind: Literal["token", "label"]
    lowest: int
    highest: int
    # For a limit: the place and the value of the first that isn't from 0 to below it.
    find: Callable[[int], tuple[str, int] | None]


@dataclass(frozen=True)
class Splits:
    """What a data set's `load` returns.

    Args:
        train, eval: the examples to train on, and those held out, or None.
        input_name: the features that the model takes, in order.
        fingerprint: changes when the examples do, and not when they only move.
        description: a line for the run's header.
        whole: both splits as one, where the held-out one was cut from the same files.
        unit: what one target is, for the progress display.
        kept: files that were learnt from the data, such as a vocabulary, for the run folder to
            keep.
        extents: the ranges of its tokens and labels, which are checked against the model.
        notes: what was guessed about the files or looks wrong in them, for the user to see.
        details: more for `ginrail check` to show, by heading: class counts, lengths and the like.
    """

    train: Source
    eval: Source | None
    input_name: InputName
    fingerprint: str
    description: str
    whole: Source | None = None
    unit: str = "examples"
    kept: Artifacts = field(default_factory=dict)
    extents: Sequence[ValueRange] = ()
    notes: Sequence[str] = ()
    details: Mapping[str, str] = field(default_factory=dict)
