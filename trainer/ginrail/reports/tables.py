"""A report's tables, before they are put in any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ginrail.reports.groups import Group, Score
from ginrail.reports.labels import differences, readable, short_keys, value_of
from ginrail.reports.metrics import Metric
from ginrail.reports.report import Report
from ginrail.reports.runs import Sweep, changed_defaults
from ginrail.runs.totals import Scale
from ginrail.sweeps.display import brief
from ginrail.sweeps.results import keys_of


class Number(NamedTuple):
    mean: str
    spread: str = ""
    is_best: bool = False
    is_of_subset: bool = False

    def __str__(self) -> str:
        return self.mean + (self.spread and f" ± {self.spread}") + "†" * self.is_of_subset


Cell = str | Number


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_columns(cls, columns: Sequence[tuple[str, Sequence[Cell]]], notes: list[str]) -> "Table":
        """Without the columns that are empty."""
        filled = [(name, cells) for name, cells in columns if any(cells)]
        rows = zip(*(cells for _, cells in filled), strict=True)
        return cls([name for name, _ in filled], list(map(list, rows)), notes)

    @property
    def lines(self) -> list[Sequence[Cell]]:
        return [self.header, *self.rows]

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)


def results(report: Report, lists_trials: bool = False) -> Table:
    """A row for each setting, with each metric's result."""
    groups, bound = report.groups, setting_columns(report.groups)
    scores = {metric: [group.score(metric) for group in groups] for metric in report.tabulated}
    # A name is needed only where the bindings don't say which setting a row is.
    distinct = len(set(zip(*bound.values(), strict=True)))
    is_named = distinct < len(groups) or len({group.sweep for group in groups}) > 1
    seeds = [str(group.seeds) for group in groups]
    steps = [_range([run.steps for run in group.runs] or [0]) for group in groups]
    best_steps = list(map(_best_steps, groups))
    scales = _scale_columns([group.scale for group in groups])
    columns: list[tuple[str, Sequence[Cell]]] = [
        ("rank", [Number(str(x.rank)) if x.rank else "" for x in groups]),
        ("run", [x.name for x in groups if is_named]),
        *((short, bound[key]) for key, short in short_keys(bound).items()),
        # What is the same in every row goes in a note.
        ("seeds", [Number(x) for x in seeds if len(set(seeds)) > 1]),
        ("last step", [Number(x) for x in steps if len(set(steps)) > 1]),
        ("best step", [Number(x) if x else "" for x in best_steps]),
        *((name, cells) for name, cells in scales if len(set(cells)) > 1),
        *((x.heading, _numbers(report, x, own)) for x, own in scores.items()),
        ("note", [x.note for x in groups]),
        ("trials", [", ".join(str(t.trial) for t in x.trials) for x in groups if lists_trials]),
    ]
    notes = [f"After {steps[0]} steps."] if len(set(steps)) == 1 else []
    if shared := [f"{x[0]} {name}" for name, x in scales if len(set(x)) == 1 and x[0]]:
        notes.append(f"With {', '.join(shared)}.")
    if set(seeds) - {"1"}:
        count = f"{seeds[0]} " if len(set(seeds)) == 1 else ""
        notes.append(f"Mean ± standard deviation over {count}seeds.")
    if any(best_steps):
        notes.append("A run with a best step has the validation figures of that step.")
    subsets: dict[str, list[str]] = {}
    for metric, own in scores.items():
        if sizes := [score.subset for score in own if score and score.subset]:
            subsets.setdefault(_range(sizes), []).append(metric.heading)
    notes += [f"† On a subset of {size} examples: {', '.join(x)}." for size, x in subsets.items()]
    unranked: dict[str, list[str]] = {}
    for metric in scores:
        if why := report.obstacle(metric):
            unranked.setdefault(why, []).append(metric.heading)
    notes += [f"Not ranked, with {why}: {', '.join(x)}." for why, x in unranked.items()]
    return Table.of_columns(columns, notes)


def setting_columns(groups: Sequence[Group]) -> dict[str, list[str]]:
    """The bindings in any group's label, with their value in every group."""
    keys = dict.fromkeys(key for group in groups for key in group.setting or {})
    return {
        key: readable([value_of(key, x.bindings, (x.setting or {}).get(key, "")) for x in groups])
        for key in keys
    }


def all_differences(report: Report) -> Table:
    """With the longer side down the page."""
    groups = [group for group in report.groups if group.runs]
    changed = changed_defaults([group.runs[0] for group in groups])
    settings = [
        {**{k: x for k, x in group.runs[0].defaults.items() if k in changed}, **group.bindings}
        for group in groups
    ]
    columns = differences([dict(sorted(setting.items())) for setting in settings])
    names = [x.runs[0].name if len(x.runs) == 1 else x.label for x in groups]
    table = [["", *names], *([key, *map(brief, values)] for key, values in columns.items())]
    if 1 < len(table) <= len(groups):
        table = list(map(list, zip(*table, strict=True)))
    return Table(table[0], [list(row) for row in table[1:]])


def resumes(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [run.name, str(start.step), start.time, start.devices]
        for run in report.runs
        for start in run.resumes
    ]
    return Table(["run", "from step", "time", "devices"], rows)


def trials(sweep: Sweep) -> Table:
    found = sweep.results
    columns: list[tuple[str, Sequence[Cell]]] = [
        ("trial", [str(x.trial) for x in found]),
        *((key, [brief(x.setting.get(key, "")) for x in found]) for key in keys_of(found)),
        ("seed", ["" if x.seed is None else str(x.seed) for x in found]),
        ("state", [x.state for x in found]),
        ("steps", [Number(str(x.steps)) for x in found]),
        *_scale_columns([Scale(x.parameters, x.tokens, x.flops) for x in found]),
        (sweep.metric, ["" if x.value is None else Number(f"{x.value:#.5g}") for x in found]),
        ("cause", [x.cause for x in found]),
    ]
    return Table.of_columns(columns, [])


def abbreviated(x: float, digits: int = 3) -> str:
    """As in 1.25e9."""
    mantissa, _, power = f"{x:.{digits}g}".partition("e")
    return f"{mantissa}e{int(power)}" if power else mantissa


def _scale_columns(scales: Sequence[Scale]) -> list[tuple[str, list[Cell]]]:
    return [
        ("parameters", [Number(f"{x.parameters:,}") if x.parameters else "" for x in scales]),
        ("tokens", [Number(f"{x.tokens:,}") if x.tokens else "" for x in scales]),
        ("FLOPs", [Number(f"{x.flops:.2e}") if x.flops else "" for x in scales]),
    ]


def _numbers(report: Report, metric: Metric, scores: Sequence[Score | None]) -> list[Cell]:
    """All with the same decimals, which give the smallest four significant digits."""
    smallest = min((abs(x.mean) for x in scores if x and x.mean), default=1)
    decimals = max(0, 3 - math.floor(math.log10(smallest)))

    def written(value: float) -> str:
        return f"{value:.{decimals}f}" if decimals <= 7 and abs(value) < 1e7 else f"{value:.3e}"

    costs = report.costs(metric)
    best = [group for group, cost in costs.items() if cost == min(costs.values())]
    return [
        Number(
            written(x.mean),
            "" if x.spread is None else written(x.spread),
            len(costs) > 1 and group in best,
            x.subset is not None,
        )
        if x
        else ""
        for x, group in zip(scores, report.groups, strict=True)
    ]


def _best_steps(group: Group) -> str:
    steps = [run.best_step or run.steps for run in group.runs]
    return "" if steps == [run.steps for run in group.runs] else _range(steps)


def _range(values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
