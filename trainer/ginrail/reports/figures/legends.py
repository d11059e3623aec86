"""A legend above a figure's panels, laid out by its labels' measured widths."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from ginrail.reports.labels import printable

# In font sizes: an entry's line with the gaps around it, and the height of a line of text.
_HANDLE, _LINE = 4.2, 1.3
_MOST_LINES = 6

# The arguments of a Line2D.
Style = dict[str, Any]
Entry = tuple[str, Style]


class Legend:
    """`width` and `height` are in inches."""

    def __init__(self, items: Sequence[Entry], width: float, font_size: float) -> None:
        self._font, em = FontProperties(family=["DejaVu Sans"], size=font_size), font_size / 72
        room = 0.95 * width  # Another format's glyphs may be a little wider.
        self._handles = [Line2D([], [], **style) for _, style in items]
        self._labels = [self._wrapped(printable(x), room - _HANDLE * em) for x, _ in items]
        widest = max(map(self._width, self._labels), default=0) + _HANDLE * em
        rows = math.ceil(len(items) / max(1, int(room / widest)))
        self._columns = math.ceil(len(items) / max(1, rows))
        lines = sorted((label.count("\n") + 1 for label in self._labels), reverse=True)
        self.height = (
            em * (sum(_LINE * count + 0.4 for count in lines[:rows]) + 1.6) if items else 0
        )

    def draw(self, figure: Any) -> None:
        if self._labels:
            place = "outside upper center"
            figure.legend(self._handles, self._labels, loc=place, ncols=self._columns)

    def _wrapped(self, label: str, width: float) -> str:
        text, letters = label, min(len(label), 200)
        while self._width(text) > width and letters > 8:
            letters = int(0.9 * letters)
            text = textwrap.fill(label, letters, max_lines=_MOST_LINES, placeholder="…")
        return text

    def _width(self, text: str) -> float:
        measure = text_to_path.get_text_width_height_descent
        with warnings.catch_warnings(action="ignore"):  # Drawing tells of a missing glyph.
            return max(measure(line, self._font, False)[0] for line in text.split("\n")) / 72
