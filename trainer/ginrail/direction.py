"""Which way a metric improves: one rule for checkpoints, schedules, sweeps and reports."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_RISING = ("accuracy", "bleu", "exact_match")


def is_higher_better(metric: str, stated: bool | None = None) -> bool:
    """What the user `stated` wins over the name, in which the part after the last slash counts."""
    name = metric.rpartition("/")[2].lower()
    return any(word in name for word in _RISING) if stated is None else stated


class Goal(NamedTuple):
    metric: str
    higher_is_better: bool

    @classmethod
    def of(cls, metric: str, stated: bool | None = None) -> "Goal":
        return cls(metric, is_higher_better(metric, stated))

    def cost(self, row: Mapping[str, float]) -> float:
        """Lower is better. It is infinite if the row has no finite value."""
        value = row.get(self.metric, math.nan)
        return (-value if self.higher_is_better else value) if math.isfinite(value) else math.inf

    def best(self, rows: Iterable[dict[str, float]]) -> dict[str, float] | None:
        """The first of equals."""
        return min((row for row in rows if self.cost(row) < math.inf), key=self.cost, default=None)
