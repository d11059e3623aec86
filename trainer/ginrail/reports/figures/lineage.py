"""The figure of a population: who took whose state, and the values that each member had."""

import math
import statistics
from typing import Any

from ginrail.reports.figures.layout import COLUMNS, Plot, logarithmic
from ginrail.reports.figures.legends import Style
from ginrail.reports.labels import printable
from ginrail.reports.runs import Sweep
from ginrail.sweeps.results import Result, keys_of, lineage

_BEST: Style = {"color": "tab:red", "linewidth": 2, "zorder": 3}
_OTHERS: Style = {"color": "0.7", "linewidth": 0.9}
_ADOPTION: Style = {"color": "tab:blue", "linewidth": 0.9, "linestyle": "--"}
_FAILURE: Style = {"color": "black", "marker": "x", "markersize": 5, "linestyle": ""}


class Lineage(Plot):
    def __init__(self, sweep: Sweep, is_for_paper: bool = False) -> None:
        self._sweep, self._keys = sweep, keys_of(sweep.results)
        self._trials = [x for x in sweep.generations if x.state != "running"]
        sign = -1 if sweep.direction == "maximize" else 1
        scored = [x for x in self._trials if x.value is not None]
        best = min(scored, key=lambda x: (-x.steps, sign * (x.value or 0)), default=None)
        self._best = lineage(sweep.generations, best.trial) if best else []
        who = "the winner" if best and best.state == "complete" else "the best so far"
        entries = {f"{who}, and its ancestors": _BEST, "other members": _OTHERS}
        entries["takes another's state"] = _ADOPTION
        if len(scored) < len(self._trials):
            entries["failed"] = _FAILURE
        self._rows = 1 + math.ceil(len(self._keys) / COLUMNS)
        row_height = 1.6 if is_for_paper else 2.4
        super().__init__(row_height * self._rows, list(entries.items()), is_for_paper)

    def _draw(self, figure: Any) -> None:
        columns = min(COLUMNS, len(self._keys))
        grid = figure.add_gridspec(self._rows, columns)
        self._draw_descent(figure.add_subplot(grid[0, :]))
        for index, key in enumerate(self._keys):
            self._draw_values(figure.add_subplot(grid[columns + index]), key)

    def _draw_descent(self, axes: Any) -> None:
        size = self._sweep.population
        for x in self._trials:
            member, end = x.trial % size, max(x.steps, x.after)
            origin = member if x.parent is None else x.parent % size
            style = _OTHERS if origin == member else _ADOPTION
            style = style | _BEST if x in self._best else style
            axes.plot([x.after, end], [origin, member], marker="o", **style)
            if x.state == "failed":
                axes.plot(end, member, **_FAILURE)
        axes.set(title=printable(f"Lineage of {self._sweep.name}"), xlabel="step", ylabel="member")
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.grid(False)

    def _draw_values(self, axes: Any, key: str) -> None:
        def corners(trials: list[Result]) -> tuple[list[int], list[float]]:
            steps = [step for x in trials for step in (x.after, max(x.steps, x.after))]
            return steps, [float(x.setting[key]) for x in trials for _ in range(2)]

        for trial in self._trials:
            axes.plot(*corners([trial]), **_OTHERS)
        axes.plot(*corners(self._best), **_BEST)
        axes.set(title=printable(key), xlabel="step")
        values = corners(self._trials)[1] or [0]
        if min(values) > 0 and 3 * statistics.median(values) < max(values):
            logarithmic(axes, "y")
