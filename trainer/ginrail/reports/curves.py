"""A metric along an axis, as the mean and spread over a group's seeds."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.reports.metrics import Metric
from ginrail.reports.runs import LoggedRun
from ginrail.runs.totals import COLUMNS, totals_at

AXES = ("steps", *COLUMNS)


class Curve(NamedTuple):
    steps: np.ndarray
    x: np.ndarray
    mean: np.ndarray
    # The standard deviation, which is NaN where there is one seed.
    spread: np.ndarray
    # How many seeds got this far.
    seeds: np.ndarray


def curve_of(
    runs: Sequence[LoggedRun], metric: Metric, axis: str, smoothing: float
) -> Curve | None:
    """It has the steps at which every seed that got so far has a value."""
    series = {}
    for run in runs:
        rows = [row for row in run.rows_of(metric.split) if row.get(metric.name) is not None]
        if rows:
            values = smoothed([row[metric.name] for row in rows], smoothing)
            series[run] = dict(zip((row["step"] for row in rows), values, strict=True))
    if not series:
        return None
    steps = np.array(sorted(set().union(*series.values())))
    table = np.array([[own.get(step, np.nan) for step in steps] for own in series.values()])
    reached = np.array([steps <= max(own) for own in series.values()])
    shared = (np.isnan(table) != reached).all(0)
    if not shared.any():
        return None
    steps, table, reached = steps[shared], table[:, shared], reached[:, shared]
    seeds = reached.sum(0)
    # From the mean advance, so that x doesn't fall back when a slow seed ends.
    advances = np.diff([_along(run, axis, steps) for run in series], prepend=0)
    x = np.cumsum((advances * reached).sum(0) / seeds)
    mean = np.nansum(table, 0) / seeds
    squares = np.nansum((table - mean) ** 2, 0)
    return Curve(steps, x, mean, np.sqrt(squares / np.where(seeds > 1, seeds - 1, np.nan)), seeds)


def smoothed(values: Sequence[float], weight: float) -> list[float]:
    """An exponential moving average, corrected for its start as Adam's moments are."""
    sums = itertools.accumulate(values, lambda total, value: weight * total + value)
    return [total * (1 - weight) / (1 - weight**n) for n, total in enumerate(sums, 1)]


def _along(run: LoggedRun, axis: str, steps: np.ndarray) -> np.ndarray:
    """Where these steps lie on the axis."""
    if axis == "steps":
        return steps
    if totals := totals_at(run.rows, axis, steps.tolist()):
        return np.array(totals)
    units = [unit for unit in ("tokens", "examples") if f"{unit}_per_second" in run.names["train"]]
    other = next((unit for unit in units if unit != axis), "steps")
    raise UsageError(f"The run {run.name} didn't log its {axis}. Use --x={other}, or leave it out.")
