"""How large a run's model is, and what its steps add up to, by its log and its record."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ginrail.base.params import count_active
from ginrail.runs.record import Record

# For each quantity, the column that has its total and the one that has its rate.
COLUMNS = {
    "tokens": ("tokens_seen", "tokens_per_second"),
    "examples": ("examples_seen", "examples_per_second"),
    "flops": ("", "model_flops_per_second"),
    "time": ("", ""),
}


class Scale(NamedTuple):
    """Each is None if the run doesn't tell it."""

    parameters: int | None = None
    tokens: int | None = None
    flops: int | None = None

    @classmethod
    def of(cls, record: Record | None, rows: Sequence[Mapping[str, Any]], step: int) -> "Scale":
        """Up to a step. The parameters are the active ones, as FLOPs are, and no companion's."""
        shapes = {
            name.removeprefix("params/"): array["shape"]
            for name, array in (record.arrays if record else {}).items()
            if name.startswith("params/") and not name.startswith("params/_companions/")
        }
        totals = (totals_at(rows, quantity, [step]) for quantity in ("tokens", "flops"))
        # Their last digits come from dividing one timed rate by another.
        counts = (None if x is None else round(float(f"{x[0]:.12g}")) for x in totals)
        return cls(count_active(shapes, record.constants if record else {}) or None, *counts)


def totals_at(
    rows: Iterable[Mapping[str, Any]], quantity: str, steps: Iterable[int]
) -> list[float] | None:
    """The total of one of the `COLUMNS` at each step, or None if the training rows don't tell."""
    known, totals = [0], [0.0]
    for row in (row for row in rows if row["split"] == "train"):
        if (total := _total(row, quantity, row["step"] - known[-1], totals[-1])) is None:
            if row.get("steps_per_second"):
                return None
        elif row["step"] > known[-1]:
            known.append(row["step"])
            totals.append(total)
    if not 0 < totals[-1] < math.inf:
        return None

    def at(step: int) -> float:
        # A run that stopped at an evaluation may have taken steps since its last training row.
        n = bisect.bisect_left(known, step, 1, len(known) - 1)
        rate = (totals[n] - totals[n - 1]) / (known[n] - known[n - 1])
        return totals[n] + rate * (step - known[n])

    return list(map(at, steps))


def _total(row: Mapping[str, Any], quantity: str, steps: int, before: float) -> float | None:
    total, rate = COLUMNS[quantity]
    if row.get(total) is not None:
        return row[total]
    per_second = row.get(rate) if rate else 1
    if per_second is None or not row.get("steps_per_second"):
        return None
    return before + per_second * steps / row["steps_per_second"]
