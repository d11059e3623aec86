"""A sweep's metric against each of its parameters, with a point for each trial."""

import statistics
import textwrap
from functools import partial
from typing import Any

from ginrail.reports.figures.layout import Panels, logarithmic, show_between
from ginrail.reports.labels import printable
from ginrail.reports.runs import Sweep
from ginrail.sweeps.results import keys_of

_MARKERS = {"complete": "o", "pruned": "x", "running": "+"}


class Effects(Panels):
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self._keys = sweep, keys_of(sweep.results)
        super().__init__([partial(self._draw_panel, key) for key in self._keys])

    def _draw_panel(self, key: str, axes: Any) -> None:
        sweep = self.sweep
        axes.set(xlabel=printable(key), ylabel=printable(sweep.metric))
        shown = [x for x in sweep.results if x.value is not None and key in x.setting]
        places = _places(axes, [printable(x.setting[key]) for x in shown])
        for state, marker in _MARKERS.items():
            points = [(p, x.value) for p, x in zip(places, shown, strict=True) if x.state == state]
            if points:
                axes.plot(*zip(*points, strict=True), marker, label=state, alpha=0.7, ms=5)
        values = [x.value or 0 for x in shown]
        if sweep.direction == "minimize" and values and min(values) > 0:
            usual = [x for x in values if x <= 4 * statistics.median(values)]
            if beyond := len(values) - len(usual):
                show_between(axes, min(usual), max(usual))
                axes.set_title(f"{beyond} trial(s) far above", loc="right")
        if key == self._keys[0] and shown:
            axes.legend(title=textwrap.fill(printable(sweep.name), 30), frameon=True)


def _places(axes: Any, values: list[str]) -> list[float] | list[str]:
    """On an x axis that it sets up for them."""
    try:
        numbers = list(map(float, values))
    except ValueError:  # Categories, such as optimizers.
        axes.margins(x=0.2)
        return values
    if numbers and 0 < 8 * min(numbers) <= max(numbers):
        logarithmic(axes, "x")
    if len(ticks := sorted(set(numbers))) <= 6:
        axes.set_xticks(ticks, [f"{x:.4g}" for x in ticks])
        axes.set_xticks([], minor=True)
    return numbers
