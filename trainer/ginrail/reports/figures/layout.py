"""The size of a plot on a page or in a paper, and what several do to their axes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ginrail.reports.figures.legends import Entry, Legend
from ginrail.reports.tables import abbreviated

# In inches: a page on a screen, and a paper's column and its full width.
_PAGE_WIDTH, _COLUMN_WIDTH, _PAPER_WIDTH = 12, 3.25, 6.75
_PAGE_FONT, _PAPER_FONT = 9, 8
COLUMNS = 3
# On a log axis whose ends are within a ratio, the first digits of the ticks that get a label.
_MINOR_LABELS = {"x": [(8, "25"), (100, "3")], "y": [(5, "23456789"), (100, "25")]}


class Plot(ABC):
    """A part of a figure, with its legend above it. Sizes are in inches."""

    def __init__(
        self,
        height: float,
        legend: Sequence[Entry] = (),
        is_for_paper: bool = False,
        fits_a_column: bool = False,
    ) -> None:
        paper_width = _COLUMN_WIDTH if fits_a_column else _PAPER_WIDTH
        self.width = paper_width if is_for_paper else _PAGE_WIDTH
        self.font_size = _PAPER_FONT if is_for_paper else _PAGE_FONT
        self._legend = Legend(legend, self.width, self.font_size)
        self.height = height + self._legend.height

    def draw(self, figure: Any) -> None:
        self._draw(figure)
        self._legend.draw(figure)

    @abstractmethod
    def _draw(self, figure: Any) -> None: ...


class Panels(Plot):
    """A grid of panels, each a function that draws on Matplotlib's axes."""

    def __init__(
        self,
        panels: Sequence[Callable[[Any], None]],
        legend: Sequence[Entry] = (),
        is_for_paper: bool = False,
        most_columns_on_paper: int = COLUMNS,
    ) -> None:
        self.panels, count = panels, len(panels)
        self._columns, row_height = COLUMNS, 2.9
        if is_for_paper:
            self._columns = 2 if count == 4 else max(1, min(count, most_columns_on_paper))
            row_height = 1.85 if self._columns == COLUMNS else 2.2
        self._rows = max(1, math.ceil(count / self._columns))
        super().__init__(row_height * self._rows, legend, is_for_paper, fits_a_column=count <= 1)

    def _draw(self, figure: Any) -> None:
        for index, panel in enumerate(self.panels, 1):
            panel(figure.add_subplot(self._rows, self._columns, index))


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


def show_between(axes: Any, low: float, high: float) -> None:
    margin = 0.1 * (high - low or high)
    axes.set_ylim(low - margin, high + margin)
