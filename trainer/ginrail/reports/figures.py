"""A report's plots, each drawn into a Matplotlib figure or a part of one."""

import itertools
import math
import re
import statistics
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.lines import Line2D
from tabulate import tabulate

from ginrail.base.breakdowns import Breakdown, grid_of
from ginrail.base.errors import UsageError
from ginrail.reports.curves import Curve
from ginrail.reports.groups import Group
from ginrail.reports.legends import Legend
from ginrail.reports.metrics import Metric
from ginrail.reports.report import Report
from ginrail.reports.runs import Sweep
from ginrail.reports.table_formats import printable
from ginrail.reports.tables import Table, abbreviated
from ginrail.sweeps.results import keys_of

# In inches: a page on a screen, and a paper's column and its full width.
PAGE_WIDTH, _COLUMN_WIDTH, PAPER_WIDTH = 12, 3.25, 6.75
PAGE_FONT, PAPER_FONT = 9, 8
_COLUMNS, _MOST_PANELS = 3, 60
# With more settings than the first, only so many have a colour and a name.
_MOST_NAMED, _BEST_NAMED = 12, 6
_COLOURS = [x for x in matplotlib.color_sequences["tab10"] if len(set(x)) > 1]  # All but grey.
_OTHERS: dict[str, Any] = {"color": "0.8", "linewidth": 0.5, "zorder": 1}
# On a log axis whose ends are within a ratio, the first digits of the ticks that get a label.
_MINOR_LABELS = {"x": [(8, "25"), (100, "3")], "y": [(5, "23456789"), (100, "25")]}
_X_LABELS = {"steps": "step", "flops": "training FLOPs"}


def named(report: Report) -> list[Group]:
    drawn = sum(bool(group.runs) for group in report.groups)
    return report.best(drawn if drawn <= _MOST_NAMED else _BEST_NAMED)


def plots(report: Report, is_for_paper: bool = False) -> list[Any]:
    """The curves, and any breakdowns. --metrics may ask for those alone."""
    breakdowns = Breakdowns(report, is_for_paper)
    curves = [Curves(report, is_for_paper)] if report.plotted or not breakdowns.panels else []
    return [*curves, *[breakdowns] * bool(breakdowns.panels)]


def _styles(report: Report) -> dict[Group, dict[str, Any]]:
    dashes = itertools.product(["-", "--"], _COLOURS)
    return {
        group: {"color": colour, "linestyle": dash, "linewidth": 1.2, "zorder": 3 - n / 100}
        for n, (group, (dash, colour)) in enumerate(zip(named(report), dashes, strict=False))
    }


class Curves:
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
        self._columns, self.width, panel_height = _COLUMNS, float(PAGE_WIDTH), 2.9
        if is_for_paper:
            self._columns = 2 if count == 4 else max(1, min(count, _COLUMNS))
            self.width = PAPER_WIDTH if count > 1 else _COLUMN_WIDTH
            panel_height = 1.85 if self._columns == _COLUMNS else 2.2
        self._styles = _styles(report)
        self._unit, self._x_label = self._x_axis()
        self.font_size = PAPER_FONT if is_for_paper else PAGE_FONT
        self._legend = Legend(self._legend_items(), self.width, self.font_size)
        self.height = panel_height * _rows(count, self._columns) + self._legend.height

    def draw(self, figure: Any) -> None:
        rows = _rows(len(self._metrics), self._columns)
        for index, metric in enumerate(self._metrics, 1):
            self._draw_panel(figure.add_subplot(rows, self._columns, index), metric)
        self._legend.draw(figure)

    def _draw_panel(self, axes: Any, metric: Metric) -> None:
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

    def _legend_items(self) -> list[tuple[str, Line2D]]:
        items = [(x.label, Line2D([], [], **own)) for x, own in self._styles.items()]
        if others := sum(bool(x.runs) and x not in self._styles for x in self._report.groups):
            items.append((f"{others} other settings", Line2D([], [], color=_OTHERS["color"])))
        if any(
            curve.seeds[-1] < len(group.runs)
            for metric in self._metrics
            for group, curve in self._report.curves[metric].items()
            if group in self._styles
        ):
            items.append(("after a seed ended", Line2D([], [], color="grey", linestyle=":")))
        if self._marks_resumes and any(run.resumes for x in self._styles for run in x.runs):
            mark = Line2D([], [], color="grey", linestyle="", marker="|", markersize=8)
            items.append(("resumed", mark))
        return items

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


class Breakdowns:
    """A panel for each loss by position, and one for each setting's recall by length and depth."""

    def __init__(self, report: Report, is_for_paper: bool = False) -> None:
        self._styles = _styles(report)
        self.panels: list[Callable[[Any], None]] = []
        lines: dict[Group, Line2D] = {}
        for figure, by_group in report.breakdowns.items():
            shown = {group: x for group, x in by_group.items() if group in self._styles}
            if any(len(place) == 1 for values in shown.values() for place in values):
                self.panels.append(partial(self._draw_lines, figure, shown))
                lines |= {group: Line2D([], [], **self._styles[group]) for group in shown}
            else:
                self.panels += [partial(_draw_grid, figure, *item) for item in shown.items()]
        count = len(self.panels)
        self._columns, self.width, height = _COLUMNS, float(PAGE_WIDTH), 2.9
        if is_for_paper:
            self._columns, height = min(count, 2) or 1, 2.2
            self.width = PAPER_WIDTH if count > 1 else _COLUMN_WIDTH
        self.font_size = PAPER_FONT if is_for_paper else PAGE_FONT
        self._legend = Legend([(x.label, lines[x]) for x in lines], self.width, self.font_size)
        self.height = height * _rows(count, self._columns) + self._legend.height

    def draw(self, figure: Any) -> None:
        for index, panel in enumerate(self.panels, 1):
            panel(figure.add_subplot(_rows(len(self.panels), self._columns), self._columns, index))
        self._legend.draw(figure)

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


class Effects:
    """A sweep's metric against each of its parameters, with a point for each trial."""

    width, font_size = PAGE_WIDTH, PAGE_FONT

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._keys = sweep, keys_of(sweep.results)
        self.height = 2.9 * _rows(len(self._keys), _COLUMNS)

    def draw(self, figure: Any) -> None:
        for index, key in enumerate(self._keys, 1):
            axes = figure.add_subplot(_rows(len(self._keys), _COLUMNS), _COLUMNS, index)
            axes.set(xlabel=printable(key), ylabel=printable(self._sweep.metric))
            shown = [x for x in self._sweep.results if x.value is not None and key in x.setting]
            places: list[Any] = [printable(x.setting[key]) for x in shown]
            try:
                places = list(map(float, places))
                if places and 0 < 8 * min(places) <= max(places):
                    logarithmic(axes, "x")
                if len(set(places)) <= 6:
                    axes.set_xticks(sorted(set(places)), [f"{x:.4g}" for x in sorted(set(places))])
                    axes.set_xticks([], minor=True)
            except ValueError:
                axes.margins(x=0.2)  # Categories, such as optimizers.
            for state, marker in {"complete": "o", "pruned": "x", "running": "+"}.items():
                points = [
                    (p, x.value) for p, x in zip(places, shown, strict=True) if x.state == state
                ]
                if points:
                    axes.plot(*zip(*points, strict=True), marker, label=state, alpha=0.7, ms=5)
            values = [x.value or 0 for x in shown]
            if self._sweep.direction == "minimize" and values and min(values) > 0:
                usual = [x for x in values if x <= 4 * statistics.median(values)]
                if beyond := len(values) - len(usual):
                    _show_between(axes, min(usual), max(usual))
                    axes.set_title(f"{beyond} trial(s) far above", loc="right")
            if index == 1 and shown:
                axes.legend(title=textwrap.fill(printable(self._sweep.name), 30), frameon=True)


class TablePicture:
    """A table, for a picture that has no page around it."""

    width, font_size = PAGE_WIDTH, PAGE_FONT

    def __init__(self, title: str, table: Table, most: int = 20) -> None:
        lines = table.lines[: most + 1] if table.rows else []
        cells = [[printable(str(x))[:40] for x in row] for row in lines]
        self._title = printable(title)
        self._lines = tabulate(cells, tablefmt="plain", disable_numparse=True).split("\n")
        self._lines += [f"and {len(table.rows) - most} more"] * (len(table.rows) > most)
        self._lines += [x for note in table.notes for x in textwrap.wrap(printable(note), 150)]
        self.height = 0.5 + 0.16 * len(self._lines)

    def draw(self, figure: Any) -> None:
        figure.text(0.02, 1 - 0.1 / self.height, self._title, weight="bold", va="top")
        size = min(9, 1380 / max(map(len, self._lines)))
        text = "\n".join(self._lines)
        figure.text(0.02, 1 - 0.35 / self.height, text, family="monospace", size=size, va="top")


def logarithmic(axes: Any, which: str) -> None:
    """With labels of our own, since Matplotlib's are mathtext, which is off."""

    def between_powers(x: float, _: int) -> str:
        low, high = axis.get_view_interval()
        digits = next((own for ratio, own in _MINOR_LABELS[which] if high < ratio * low), "")
        # Under a factor of 2 the ticks may be finer than one digit, and are few.
        return abbreviated(x, 4) if f"{x:e}"[0] in digits or high < 2 * low else ""

    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_formatter(lambda x, _: abbreviated(x, 4))
    axis.set_minor_formatter(between_powers)


def _leave_out_divergence(axes: Any, curves: Sequence[Curve]) -> None:
    """One exploding loss would flatten all the others."""
    limit = 4 * statistics.median_low([curve.mean.max() for curve in curves] or [0])
    usual = [x.mean for x in curves if x.mean.max() <= max(limit, x.mean[0])]
    if limit > 0 and len(usual) < len(curves):
        _show_between(axes, min(x.mean.min() for x in curves), max(map(np.max, usual)))


def _show_between(axes: Any, low: float, high: float) -> None:
    margin = 0.1 * (high - low or high)
    axes.set_ylim(low - margin, high + margin)


def _rows(panels: int, columns: int) -> int:
    return max(1, math.ceil(panels / columns))
