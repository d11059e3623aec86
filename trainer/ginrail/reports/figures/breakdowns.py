"""Plots of the figures that are logged by position, or by length and depth."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ginrail.base.breakdowns import Breakdown, grid_of
from ginrail.reports.figures.curves import styles_of
from ginrail.reports.figures.layout import Panels
from ginrail.reports.figures.legends import Style
from ginrail.reports.groups import Group
from ginrail.reports.labels import printable
from ginrail.reports.metrics import Metric
from ginrail.reports.report import Report


class Breakdowns(Panels):
    """A panel for each loss by position, and one for each setting's recall by length and depth."""

    def __init__(self, report: Report, is_for_paper: bool = False) -> None:
        self._styles = styles_of(report)
        panels: list[Callable[[Any], None]] = []
        lines: dict[Group, Style] = {}
        for figure, by_group in report.breakdowns.items():
            shown = {group: x for group, x in by_group.items() if group in self._styles}
            if any(len(place) == 1 for values in shown.values() for place in values):
                panels.append(partial(self._draw_lines, figure, shown))
                lines |= {group: self._styles[group] for group in shown}
            else:
                panels += [partial(_draw_grid, figure, *item) for item in shown.items()]
        legend = [(group.label, style) for group, style in lines.items()]
        super().__init__(panels, legend, is_for_paper, most_columns_on_paper=2)

    def _draw_lines(self, figure: str, by_group: Mapping[Group, Breakdown], axes: Any) -> None:
        axes.set(
            xlabel="tokens of context, at most", ylabel=printable(Metric("eval", figure).title)
        )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}")
        for group, values in by_group.items():
            style = self._styles[group] | {"marker": "o"}
            axes.plot([x for (x,) in values], list(values.values()), **style)


def _draw_grid(figure: str, group: Group, cells: Breakdown, axes: Any) -> None:
    lengths, depths, grid = grid_of(cells)
    axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="length in tokens", ylabel="depth of the fact")
    axes.set_title(printable(f"{figure}: {group.label}")[:48])
    axes.set_xticks(range(len(lengths)), [f"{x:,}" for x in lengths])
    axes.set_yticks(range(len(depths)), [f"{x}%" for x in depths])
    axes.grid(False)
    for (row, column), x in np.ndenumerate(grid):
        text, colour = "" if math.isnan(x) else f"{x:.2f}", "white" if x > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, size="small")
