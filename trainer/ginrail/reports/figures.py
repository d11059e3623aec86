"""A report's plots, each drawn into a Matplotlib figure or a part of one."""

from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.lines import Line2D

from ginrail.reports.runs import Run, Sweep
from ginrail.reports.tables import Table

WIDTH = 12
_COLUMNS, _PANEL_HEIGHT, _LINE_HEIGHT = 3, 2.9, 0.22


class Curves:
    """The runs overlaid, with a panel for each metric, the learning rate and the speed."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        evaluated = dict.fromkeys(name for run in runs for name in run.names("eval"))
        trained = dict.fromkeys(name for run in runs for name in run.names("train"))
        speeds = [name for name in trained if name.endswith("_per_second")]
        # Tokens or examples where all runs count the same, and otherwise steps.
        shown = [name for name in ["learning_rate"] if name in trained] + speeds[
            -1 if len(speeds) == 2 else 0 :
        ][:1]
        self._panels = [
            ("train", "loss"),
            *(("eval", x) for x in evaluated),
            *(("train", x) for x in shown),
        ]
        self._across = max(1, 150 // (8 + max((len(run.name) for run in runs), default=0)))
        legend = _LINE_HEIGHT * (2 + len(runs) // self._across)
        self.height = _PANEL_HEIGHT * _rows(len(self._panels)) + legend

    def draw(self, figure: Any) -> None:
        colours = matplotlib.color_sequences["tab10" if len(self._runs) <= 10 else "tab20"]
        styles: list[dict[str, Any]] = [
            {"color": colours[n % len(colours)], "linestyle": ["-", "--", "-."][n // 20 % 3]}
            for n in range(len(self._runs))
        ]
        for index, (split, name) in enumerate(self._panels, 1):
            title = (
                f"{'held-out' if split == 'eval' else 'training'} {name}"
                if name == "loss" or split == "eval"
                else name
            )
            axes = _panel(figure, len(self._panels), index, title.replace("_", " "), "step")
            for run, style in zip(self._runs, styles, strict=True):
                steps, values = run.series(split, name)
                marker = "." if split == "eval" or len(steps) == 1 else ""
                axes.plot(steps, values, linewidth=1.2, marker=marker, **style)
                for start in run.resumes:
                    axes.axvline(start["step"], color=style["color"], linestyle=":", linewidth=1)
            if name.endswith("_per_second"):
                axes.set_ylim(bottom=0)
        handles = [Line2D([], [], **style) for style in styles]
        names = [run.name for run in self._runs]
        if any(run.resumes for run in self._runs):
            handles, names = (
                [*handles, Line2D([], [], color="grey", linestyle=":")],
                [*names, "resumed"],
            )
        figure.legend(handles, names, loc="outside upper center", ncols=self._across, frameon=False)


class Effects:
    """A sweep's metric against each of its parameters."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._keys = sweep, sweep.keys()
        self.height = _PANEL_HEIGHT * max(1, _rows(len(self._keys)))

    def draw(self, figure: Any) -> None:
        for index, key in enumerate(self._keys, 1):
            axes = _panel(figure, len(self._keys), index, self._sweep.name, key)
            axes.set_ylabel(self._sweep.metric)
            shown = [x for x in self._sweep.results if x.value is not None and key in x.setting]
            places: list[Any] = [x.setting[key] for x in shown]
            try:
                places = list(map(float, places))
                if places and 0 < 8 * min(places) <= max(places):
                    axes.set_xscale("log")
                    axes.xaxis.set_major_formatter("{x:g}")
                    axes.tick_params("x", which="minor", labelbottom=False)
                if len(set(places)) <= 6:
                    axes.set_xticks(sorted(set(places)))
            except ValueError:
                pass  # Categories, such as optimizers.
            for state, marker in {"complete": "o", "pruned": "x", "running": "+"}.items():
                points = [
                    (p, x.value) for p, x in zip(places, shown, strict=True) if x.state == state
                ]
                if points:
                    axes.plot(*zip(*points, strict=True), marker, label=state, alpha=0.7)
            if index == 1 and shown:
                axes.legend()


class Text:
    """A table, for a picture that has no page around it."""

    def __init__(self, title: str, table: Table) -> None:
        table = [[cell[:40] for cell in row] for row in table[:41]]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        self._title, self._lines = title, ["  ".join(map(str.ljust, row, widths)) for row in table]
        self.height = 0.5 + 0.16 * len(self._lines)

    def draw(self, figure: Any) -> None:
        figure.text(0.02, 1 - 0.1 / self.height, self._title, weight="bold", va="top")
        size = min(9, 1380 / max(map(len, self._lines)))
        figure.text(
            0.02,
            1 - 0.35 / self.height,
            "\n".join(self._lines),
            family="monospace",
            size=size,
            va="top",
        )


def _rows(panels: int) -> int:
    return -(-panels // _COLUMNS)


def _panel(figure: Any, count: int, index: int, title: str, label: str) -> Any:
    axes = figure.add_subplot(_rows(count), _COLUMNS, index, title=title, xlabel=label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes
