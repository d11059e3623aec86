"""What `--scaling` makes of a report: which runs count, and what they support."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from tabulate import tabulate

from ginrail.base.errors import UsageError
from ginrail.reports import laws
from ginrail.reports.groups import Group
from ginrail.reports.laws import Estimate, Points, Unsupported
from ginrail.reports.metrics import Metric
from ginrail.reports.report import Report
from ginrail.reports.tables import Cell, Number, Table, abbreviated

T = TypeVar("T")


class Scaling:
    TITLE = "Scaling laws"

    def __init__(self, report: Report) -> None:
        names = [sweep.metric for sweep in report.sweeps] or ["loss"]
        self.metric = report.tabulated[0] if report.view.metrics else Metric("eval", names[0])
        self.notes: list[str] = []
        self.points = self._points(report)
        self.curves = laws.isoflops(self.points)
        self.notes += [
            f"At {abbreviated(x.flops, 2)} FLOPs, {x.flaw}." for x in self.curves if x.flaw
        ]
        self.exponent = self._tried("IsoFLOP exponent", laws.line_through, self.curves)
        self.law = self._tried("law of size and tokens", laws.law_of, self.points)

    def table(self) -> Table:
        found = {
            f"best size at {abbreviated(x.flops, 2)} FLOPs": x.best_size
            for x in self.curves
            if not x.flaw
        }
        notes = []
        if self.exponent:
            found["exponent, by IsoFLOP curves"] = self.exponent
        if law := self.law:
            found["exponent, by the law"] = law.exponent
            most = abbreviated(self.points.flops.max(), 2)
            found[f"best size at {most} FLOPs, by the law"] = law.best_size
            found |= law.coefficients
            notes.append(
                f"The law is {self.metric.name} = E + A / parameters^alpha + B / tokens^beta. Its "
                f"typical error on {len(self.points.loss)} points is {law.error:.2%}."
            )
        if self.exponent or law:
            notes.append("The best size, in parameters, grows as FLOPs to the exponent.")
        rows: list[list[Cell]] = [
            [name, Number(abbreviated(x.value)), " to ".join(map(abbreviated, x[1:]))]
            for name, x in found.items()
        ]
        return Table(["estimate", "value", "95% interval"], rows, [*notes, *self.notes])

    def __str__(self) -> str:
        table = self.table()
        cells = [list(map(str, row)) for row in table.lines]
        figures = [tabulate(cells, tablefmt="plain", disable_numparse=True)] if table.rows else []
        return "\n".join([*figures, *table.notes])

    def numbers(self) -> dict[str, Any]:
        """For JSON."""

        def plain(estimate: Estimate | None) -> Any:
            fields = estimate._asdict().items() if estimate else ()
            return {name: x if np.isfinite(x) else None for name, x in fields} or None

        law = self.law
        found = law and law.coefficients | {"exponent": law.exponent, "best_size": law.best_size}
        return {
            "metric": self.metric.name,
            "points": {name: x.tolist() for name, x in self.points._asdict().items()},
            "isoflops": [
                {"flops": x.flops, "best_size": None if x.flaw else plain(x.best_size)}
                for x in self.curves
            ],
            "exponent": plain(self.exponent),
            "law": found and {name: plain(x) for name, x in found.items()},
            "notes": self.notes,
        }

    def _points(self, report: Report) -> Points:
        name = self.metric.heading
        if self.metric.split != "eval" or report.sign(self.metric) != 1:
            raise UsageError(f"--scaling fits a held-out loss, not {name}. Name one in --metrics.")
        flaws = {group: self._flaw(group) for group in report.groups}
        counts = Counter(filter(None, flaws.values()))
        self.notes += [f"Left out {count} setting(s) that {why}." for why, count in counts.items()]
        groups = [group for group, flaw in flaws.items() if not flaw]
        if not groups:
            raise UsageError(f"--scaling has no run to fit. {' '.join(self.notes)}".strip())
        # Bits per byte can be ranked whatever the tokenizer, but tokens can't be counted together.
        tokenizers = {run.basis("loss").tokenizer for group in groups for run in group.runs}
        if why := "different tokenizers" if len(tokenizers) > 1 else report.obstacle(self.metric):
            raise UsageError(f"--scaling can't fit one law to runs with {why}. Report them apart.")

        rows = [(*x.scale, score.mean) for x in groups if (score := x.score(self.metric))]
        points = Points(*np.array(sorted(rows, key=lambda row: row[-1]), float).T)
        pairs = np.column_stack([laws.levels(points.parameters), laws.levels(points.tokens)])
        points = points.at(np.unique(pairs, axis=0, return_index=True)[1])
        if beaten := len(rows) - len(points.loss):
            self.notes.append(
                f"Left out {beaten} setting(s) that a better one of that size and length beat."
            )
        return points

    def _flaw(self, group: Group) -> str:
        """A loss from the middle of a schedule is higher than a run of that length would have."""
        if group.note or any(run.steps < (run.planned_steps or 0) for run in group.runs):
            return "didn't finish"
        if any(run.best_step not in (None, run.steps) for run in group.runs):
            return "were best before their end"
        if not (score := group.score(self.metric)) or score.mean <= 0:
            return f"have no {self.metric.name} above 0"
        lacking = [name for name, x in group.scale._asdict().items() if not x]
        return f"don't tell their {' or '.join(lacking)}" if lacking else ""

    def _tried(self, name: str, fit: Callable[[Any], T], data: Any) -> T | None:
        try:
            return fit(data)
        except Unsupported as why:
            self.notes.append(f"The data supports no {name}: {why}.")
            return None
