"""A table, for a picture that has no page around it."""

import textwrap
from typing import Any

from tabulate import tabulate

from ginrail.reports.figures.layout import Plot
from ginrail.reports.labels import printable
from ginrail.reports.tables import Table


class TablePicture(Plot):
    def __init__(self, title: str, table: Table, most: int = 20) -> None:
        lines = table.lines[: most + 1] if table.rows else []
        cells = [[printable(str(x))[:40] for x in row] for row in lines]
        self._title = printable(title)
        self._lines = tabulate(cells, tablefmt="plain", disable_numparse=True).split("\n")
        self._lines += [f"and {len(table.rows) - most} more"] * (len(table.rows) > most)
        self._lines += [x for note in table.notes for x in textwrap.wrap(printable(note), 150)]
        super().__init__(0.5 + 0.16 * len(self._lines))

    def _draw(self, figure: Any) -> None:
        figure.text(0.02, 1 - 0.1 / self.height, self._title, weight="bold", va="top")
        size = min(9, 1380 / max(map(len, self._lines)))
        text = "\n".join(self._lines)
        figure.text(0.02, 1 - 0.35 / self.height, text, family="monospace", size=size, va="top")
