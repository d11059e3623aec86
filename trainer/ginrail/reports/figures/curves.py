"""Learning curves, and the colour that each setting has in them."""

import itertools
import math
import re
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker

from ginrail.base.errors import UsageError
from ginrail.reports.curves import Curve
from ginrail.reports.figures.layout import Panels, logarithmic, show_between
from ginrail.reports.figures.legends import Entry, Style
from ginrail.reports.groups import Group
from ginrail.reports.labels import printable
from ginrail.reports.metrics import Metric
from ginrail.reports.report import Report
from ginrail.reports.tables import abbreviated

_MOST_PANELS = 60
# With more settings than the first, only so many have a colour and a name.
_MOST_NAMED, _BEST_NAMED = 12, 6
_COLOURS = [x for x in matplotlib.color_sequences["tab10"] if len(set(x)) > 1]  # All but grey.
_OTHERS: Style = {"color": "0.8", "linewidth": 0.5, "zorder": 1}
_X_LABELS = {"steps": "step", "flops": "training FLOPs"}


def named(report: Report) -> list[Group]:
    drawn = sum(bool(group.runs) for group in report.groups)
    return report.best(drawn if drawn <= _MOST_NAMED else _BEST_NAMED)


def styles_of(report: Report) -> dict[Group, Style]:
    dashes = itertools.product(["-", "--"], _COLOURS)
    return {
        group: {"color": colour, "linestyle": dash, "linewidth": 1.2, "zorder": 3 - n / 100}
        for n, (group, (dash, colour)) in enumerate(zip(named(report), dashes, strict=False))
    }


class Curves(Panels):
    """A panel for each metric, in which a setting is its seeds' mean and a band."""

    def __init__(self, report: Report, is_for_paper: bool = False) -> None:
        self._report, self._marks_resumes = report, not is_for_paper
        is_trimmed = is_for_paper and not report.view.metrics
        self._metrics = [x for x in report.plotted if not (is_trimmed and x.is_about_the_run)]
        count = len(self._metrics)
        if count > _MOST_PANELS:
            raise UsageError(
                f"--metrics matches {count} metrics, and a figure holds {_MOST_PANELS}. Narrow it."
            )
        self._styles = styles_of(report)
        self._unit, self._x_label = self._x_axis()
        panels = [partial(self._draw_panel, metric) for metric in self._metrics]
        super().__init__(panels, self._legend_entries(), is_for_paper)

    def _draw_panel(self, metric: Metric, axes: Any) -> None:
        report, view = self._report, self._report.view
        curves = {x: self._own_part(x, curve) for x, curve in report.curves[metric].items()}
        remarks = [f"smoothed, {view.smoothing:g}"] if report.smoothing(metric) else []
        if sizes := report.subsets(metric):
            remarks.append(f"subset of {' or '.join(f'{size:,}' for size in sizes[:3])} examples")
        # A layer's path breaks after a slash.
        lines = re.findall(r".{1,26}$|.{1,26}[/ ]|.{26}", printable(metric.title))
        axes.set(xlabel=self._x_label, ylabel="\n".join([*lines, *(f"({x})" for x in remarks)]))
        if view.log_x:
            logarithmic(axes, "x")
        elif view.x != "time":
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
            axes.xaxis.set_major_formatter(lambda x, _: self._count(x))
        if view.log_y and any((curve.mean > 0).any() for curve in curves.values()):
            logarithmic(axes, "y")
        shown = {group: curve for group, curve in curves.items() if group in self._styles}
        for group, curve in shown.items():
            self._draw_curve(axes, group, curve, is_dotted=metric.split == "eval")
        if metric.name.endswith("loss") and not view.log_y:
            _leave_out_divergence(axes, list(shown.values()))
        if metric.name.endswith("_per_second") and not view.log_y:
            axes.set_ylim(bottom=0, top=1.1 * max(axes.dataLim.y1, 1e-9))
        if shown and not metric.is_about_the_run:
            axes.set_ylim(axes.get_ylim())  # The others may run off the panel.
        for curve in (curve for group, curve in curves.items() if group not in shown):
            few = self._thinned(curve, 100)
            axes.plot(few.x / self._unit, few.mean, marker="." * (len(few.x) == 1), **_OTHERS)

    def _draw_curve(self, axes: Any, group: Group, full: Curve, is_dotted: bool) -> None:
        style, curve = self._styles[group], self._thinned(full, 2000)
        x, count = curve.x / self._unit, (curve.seeds == len(group.runs)).sum()
        marker = "o" if len(x) == 1 or (is_dotted and len(x) <= 12) else ""
        axes.plot(x[:count], curve.mean[:count], marker=marker, **style)
        if count < len(x):
            rest = slice(max(0, count - 1), None)
            axes.plot(x[rest], curve.mean[rest], marker=marker, **style | {"linestyle": ":"})
        if len(x) == 1 and curve.seeds[0] > 1:
            axes.errorbar(x, curve.mean, curve.spread, color=style["color"], linewidth=1)
        elif curve.seeds.max() > 1:
            low, high = curve.mean - curve.spread, curve.mean + curve.spread
            axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0, zorder=2)
        steps = [start.step for run in group.runs for start in run.resumes]
        for step in steps if self._marks_resumes else ():
            place = np.interp(step, [0, *curve.steps], [0, *x])
            axes.axvline(place, 0, 0.05, color=style["color"], linewidth=1.5)

    def _own_part(self, group: Group, curve: Curve) -> Curve:
        """A branch starts where it leaves its parent, if that is drawn too."""
        parent = group.runs[0].parent
        if parent is None or parent[0] not in {run.path for run in self._report.runs}:
            return curve
        first = max(0, np.searchsorted(curve.steps, parent[1], "right") - 1)
        return Curve(*(values[first:] for values in curve))

    def _thinned(self, curve: Curve, most: int) -> Curve:
        """More points than a panel can show would only swell the file."""
        if len(curve.x) <= most:
            return curve
        spaced = np.geomspace if self._report.view.log_x else np.linspace
        chosen = np.unique(spaced(1, len(curve.x), most).round().astype(int)) - 1
        return Curve(*(values[chosen] for values in curve))

    def _legend_entries(self) -> list[Entry]:
        entries = [(group.label, style) for group, style in self._styles.items()]
        if others := sum(bool(x.runs) and x not in self._styles for x in self._report.groups):
            entries.append((f"{others} other settings", {"color": _OTHERS["color"]}))
        if any(
            curve.seeds[-1] < len(group.runs)
            for metric in self._metrics
            for group, curve in self._report.curves[metric].items()
            if group in self._styles
        ):
            entries.append(("after a seed ended", {"color": "grey", "linestyle": ":"}))
        if self._marks_resumes and any(run.resumes for x in self._styles for run in x.runs):
            mark = {"color": "grey", "linestyle": "", "marker": "|", "markersize": 8}
            entries.append(("resumed", mark))
        return entries

    def _x_axis(self) -> tuple[float, str]:
        """Its unit and its label."""
        axis = self._report.view.x
        if axis != "time":
            return 1, _X_LABELS.get(axis, axis)
        ends = [curve.x[-1] for own in self._report.curves.values() for curve in own.values()]
        units = [(3600, "hours"), (60, "minutes")]
        unit, name = next((x for x in units if max(ends, default=0) >= 3 * x[0]), (1, "seconds"))
        return unit, f"training time ({name})"

    def _count(self, x: float) -> str:
        """As in 20k and 1.5B. FLOPs go by powers of ten."""
        if self._report.view.x == "flops":
            return abbreviated(x, 4)
        power = min(4, int(math.log10(max(abs(x), 1)) // 3))
        return f"{x / 1000**power:g}{' kMBT'[power]}".strip()


def _leave_out_divergence(axes: Any, curves: Sequence[Curve]) -> None:
    """One exploding loss would flatten all the others."""
    limit = 4 * statistics.median_low([curve.mean.max() for curve in curves] or [0])
    usual = [x.mean for x in curves if x.mean.max() <= max(limit, x.mean[0])]
    if limit > 0 and len(usual) < len(curves):
        show_between(axes, min(x.mean.min() for x in curves), max(map(np.max, usual)))
