"""The figure of `--scaling`."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm

from ginrail.reports.figures.layout import Plot, logarithmic
from ginrail.reports.figures.legends import Style
from ginrail.reports.labels import printable
from ginrail.reports.laws import levels
from ginrail.reports.scaling import Scaling
from ginrail.reports.tables import abbreviated

# Its yellow end is too faint on white.
_COLOURS = ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.85, 256)))
_MOST_LABELLED = 8
_PARABOLA: Style = {"linewidth": 1.2}
_MINIMUM: Style = {"marker": "*", "markersize": 9, "color": "tab:red", "linestyle": ""}
_LAW: Style = {"color": "0.4", "linestyle": "--", "linewidth": 0.9}


class ScalingPlot(Plot):
    """IsoFLOP curves, their minima against the budget, and the law against the tokens."""

    def __init__(self, scaling: Scaling, is_for_paper: bool = False) -> None:
        self._scaling, self._points = scaling, scaling.points
        self._sound = [curve for curve in scaling.curves if not curve.flaw]
        self._norm = LogNorm(self._points.flops.min() / 1.2, self._points.flops.max() * 1.2)
        entries = [
            ("parabola", {"color": _COLOURS(0.5), **_PARABOLA}, scaling.curves),
            ("its minimum", _MINIMUM, self._sound),
            ("the law", _LAW, scaling.law),
        ]
        legend = [(label, style) for label, style, shown in entries if shown]
        super().__init__(2.2 if is_for_paper else 3.3, legend, is_for_paper)

    def _draw(self, figure: Any) -> None:
        by_size, best, by_tokens = figure.subplots(1, 3)
        for axes, name in [(by_size, "parameters"), (by_tokens, "tokens")]:
            colours = _COLOURS(self._norm(self._points.flops))
            axes.scatter(getattr(self._points, name), self._points.loss, 14, colours, zorder=3)
            axes.set(xlabel=name, ylabel=printable(self._scaling.metric.title))
            logarithmic(axes, "x")
        self._draw_curves(by_size)
        self._draw_best_sizes(best)
        self._draw_law(by_tokens)
        bar = figure.colorbar(ScalarMappable(self._norm, _COLOURS), ax=by_tokens, label="FLOPs")
        logarithmic(bar.ax, "y")

    def _draw_curves(self, axes: Any) -> None:
        axes.set_title("IsoFLOP curves" if self._scaling.curves else "No budget has enough sizes")
        for curve in self._scaling.curves:
            x = np.geomspace(curve.points.parameters.min(), curve.points.parameters.max())
            colour = _COLOURS(self._norm(curve.flops))
            axes.plot(x, np.polyval(curve.parabola, np.log(x)), color=colour, **_PARABOLA)
        for curve in self._sound:
            axes.plot(
                curve.best_size.value, np.polyval(curve.parabola, curve.minima[0]), **_MINIMUM
            )

    def _draw_best_sizes(self, axes: Any) -> None:
        exponent, law = self._scaling.exponent, self._scaling.law
        ends = np.array([self._points.flops.min(), self._points.flops.max()])
        for curve in self._sound:
            size, low, high = curve.best_size
            bars = np.abs([[size - low], [high - size]])
            axes.errorbar(curve.flops, size, bars, elinewidth=1, **_MINIMUM)
        if exponent:
            flops, size = np.exp(np.mean([(np.log(x.flops), x.minima[0]) for x in self._sound], 0))
            line = size * (ends / flops) ** exponent.value
            axes.plot(ends, line, color=_MINIMUM["color"], linewidth=0.9)
        if law:
            axes.plot(ends, law.best_size.value * (ends / ends[1]) ** law.exponent.value, **_LAW)
        slope = exponent and "Exponent {:.2f} ({:.2f} to {:.2f})".format(*exponent)
        axes.set(title=slope or "No IsoFLOP exponent", xlabel="FLOPs", ylabel="best size")
        sizes = self._points.parameters
        axes.update_datalim(
            [(ends[0] / 1.2, sizes.min() / 1.2), (ends[1] * 1.2, sizes.max() * 1.2)]
        )
        logarithmic(axes, "x")
        logarithmic(axes, "y")

    def _draw_law(self, axes: Any) -> None:
        law, sizes = self._scaling.law, levels(self._points.parameters)
        axes.set_title("The law, by parameters" if law else "No law is supported")
        if not law:
            return
        axes.margins(x=0.15)
        for level in np.unique(sizes):
            own = self._points.at(sizes == level)
            tokens = np.geomspace(own.tokens.min() / 1.15, own.tokens.max() * 1.15)
            loss = law.loss(size := own.parameters.mean(), tokens)
            axes.plot(tokens, loss, **_LAW)
            if sizes.max() < _MOST_LABELLED:
                axes.text(tokens[0], loss[0], abbreviated(size, 2), size="x-small", va="bottom")
