"""Tasks whose examples are made up as they are needed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, MultipleOf

from ginrail.data.indexed import Examples, Indexed
from ginrail.data.sources import Share, Splits
from ginrail.ranges import Count

EVAL_EXAMPLES = 512


@dataclass(frozen=True)
class Duplication:
    """The sequence 0w0w, where w is random symbols from 1 up. Only the second w is scored."""

    length: Annotated[int, Ge(4), MultipleOf(2)] = 256
    vocab_size: Annotated[int, Ge(2)] = 128

    def load(self) -> Splits:
        return _splits(self._make, f"duplication at length {self.length}", "tokens")

    def _make(self, rng: np.random.Generator, count: int, training: bool) -> Examples:
        word = rng.integers(1, self.vocab_size, (count, self.length // 2), np.int32)
        word[:, 0] = 0
        target = np.tile(word, 2)
        mask = np.broadcast_to(np.arange(self.length) > self.length // 2, target.shape)
        return {"input": np.pad(target[:, :-1], [(0, 0), (1, 0)]), "mask": mask}, target


@dataclass(frozen=True)
class Copy:
    """Vectors of random bits, a mark in one more channel, then blanks in which to repeat them.

    Training has lengths from 1 to `max_length`, and evaluation `eval_length` alone.
    """

    bits: Count = 8
    max_length: Count = 20
    eval_length: Count = 40

    def load(self) -> Splits:
        description = f"copying up to {self.max_length} vectors, evaluated on {self.eval_length}"
        return _splits(self._make, description, "bits")

    def _make(self, rng: np.random.Generator, count: int, training: bool) -> Examples:
        longest = self.max_length if training else self.eval_length
        lengths = rng.integers(1 if training else longest, longest + 1, (count, 1))
        time = np.arange(2 * longest + 1)
        vectors = rng.integers(2, size=(count, len(time), self.bits)) * (time < lengths)[..., None]
        inputs = np.concatenate([vectors, (time == lengths)[..., None]], -1).astype(np.float32)
        target = np.take_along_axis(vectors, (time - lengths - 1)[..., None], 1).astype(np.float32)
        return {"input": inputs, "mask": (lengths < time) & (time <= 2 * lengths)}, target


class MadeUp(Indexed):
    """One endless epoch for training, and a fixed set for evaluation."""

    def __init__(self, make: Callable[[np.random.Generator, int, bool], Examples]) -> None:
        self._make = make
        self._fixed = make(np.random.default_rng(0), EVAL_EXAMPLES, False)

    def count(self, training: bool) -> int:
        return EVAL_EXAMPLES

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        return _rows(self._fixed, indices)

    def shuffled(self, share: Share, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        for start in itertools.count(skip, share.batch_size):
            rng = np.random.default_rng([seed, start, 1])
            yield _rows(self._make(rng, share.batch_size, True), share.rows)


def _rows(examples: Examples, indices: np.ndarray) -> Examples:
    return {name: x[indices] for name, x in examples[0].items()}, examples[1][indices]


def _splits(make: Callable[..., Examples], description: str, unit: str) -> Splits:
    source = MadeUp(make)
    return Splits(source, source, "input", "synthetic", description, unit=unit)
