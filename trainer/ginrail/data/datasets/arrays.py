"""Examples that are already in memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ginrail.data.interface import DataSpec
from ginrail.data.loading.indexed import Rows, fingerprint
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import Artifacts


@dataclass(frozen=True)
class Arrays:
    """Examples in memory.

    Args:
        train, eval: pairs of arrays (inputs, targets), with an example in each row.
    """

    train: tuple[Any, Any] = field(repr=False)
    eval: tuple[Any, Any] | None = field(default=None, repr=False)

    @property
    def spec(self) -> DataSpec:
        return DataSpec()

    def load(self, kept: Artifacts | None = None) -> Splits:
        train = Rows(*map(np.asarray, self.train))
        held_out = None if self.eval is None else Rows(*map(np.asarray, self.eval))
        contents = fingerprint([*self.train, *(self.eval or ())])
        return Splits(train, held_out, "input", contents, f"{len(train.inputs):,} examples")
