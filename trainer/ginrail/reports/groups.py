"""Runs that differ only in their seeds, as one labelled group."""

import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ginrail.base.direction import subset_in
from ginrail.reports.labels import differences, independent, label_of, readable
from ginrail.reports.metrics import Metric
from ginrail.reports.runs import BRANCH_FROM, LoggedRun, Sweep, changed_defaults
from ginrail.runs.basis import Texts
from ginrail.runs.totals import Scale
from ginrail.sweeps.results import Result, grouped, ranking

# Runs that differ in more are better known by their folders' names.
_MOST_KEYS, _MOST_LETTERS = 4, 80


class Score(NamedTuple):
    """A metric's result over seeds. `spread` is their standard deviation."""

    mean: float
    spread: float | None
    values: list[float]
    # The number of examples, if they were not all.
    subset: float | None


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[LoggedRun]
    # The sweep's name, or the folders'.
    name: str
    label: str = ""
    # The bindings that tell it from the others, with readable values.
    setting: Texts | None = None
    sweep: Sweep | None = None
    trials: Sequence[Result] = ()
    rank: int | None = None

    @property
    def bindings(self) -> Texts:
        own = self.runs[0].bindings if self.runs else {}
        return own | (self.trials[0].setting if self.trials else {})

    @property
    def seeds(self) -> int:
        return len(self.trials or self.runs)

    @cached_property
    def scale(self) -> Scale:
        """At the last step, as the mean over seeds."""
        scales: list[Any] = [Scale.of(run.record, run.rows, run.steps) for run in self.runs]
        columns = zip(*scales, strict=True)
        return Scale(*(round(statistics.mean(x)) if all(x) else None for x in columns))

    @property
    def note(self) -> str:
        """Why it isn't ranked with the others, if the reason is its own."""
        if not self.sweep:
            cut = [run for run in self.runs if not run.is_finished]
            first = min(cut, key=lambda run: run.steps, default=None)
            return f"unfinished: step {first.steps:,} of {first.planned_steps:,}" if first else ""
        if self.rank:
            return ""
        states = Counter(x.state for x in self.trials if x.state != "complete")
        counted = [f"{n} {state}" if n < self.seeds else state for state, n in states.items()]
        return ", ".join(counted) or ("" if self.sweep.difference else "incomplete")

    def score(self, metric: Metric) -> Score | None:
        """None unless every seed has a value: the survivors of a divergence would flatter."""
        rows = [run.result_row(*metric) for run in self.runs]
        values = [row[metric.name] for row in rows if row.get(metric.name) is not None]
        if self.rank and self.sweep and metric == Metric("eval", self.sweep.metric):
            values = [x.value for x in self.trials]
        if len(values) < self.seeds:
            return None
        subsets = [size for row in rows if (size := subset_in(row, metric.name))]
        spread = statistics.stdev(values) if len(values) > 1 else None
        return Score(statistics.fmean(values), spread, values, min(subsets, default=None))


def groups_of(runs: Sequence[LoggedRun], sweeps: Sequence[Sweep]) -> list[Group]:
    """Each sweep's settings from the best down, then the other runs in the order given."""
    is_alone = len(sweeps) == 1
    groups = [group for sweep in sweeps for group in _of_sweep(sweep, is_alone)] + _of_runs(runs)
    counts = Counter(group.label for group in groups)
    return [
        replace(x, label=f"{x.label} ({x.runs[0].name})") if counts[x.label] > 1 and x.runs else x
        for x in groups
    ]


def _of_sweep(sweep: Sweep, is_alone: bool) -> list[Group]:
    ranks = ranking(sweep.results, sweep.direction, len({x.seed for x in sweep.results}))
    ranks = [] if sweep.difference else ranks
    places = {trial: place for place, rank in enumerate(ranks, 1) for trial in rank.trials}
    members = grouped(sweep.results)
    groups = []
    for trials, setting in zip(members, _settings([x[0].setting for x in members]), strict=True):
        runs = [sweep.runs[x.trial] for x in trials if x.trial in sweep.runs]
        label = label_of(setting)
        label = label if label and is_alone else f"{sweep.name}: {label}".removesuffix(": ")
        rank = places.get(trials[0].trial)
        groups.append(Group(runs, sweep.name, label, setting, sweep, trials, rank))
    return sorted(groups, key=lambda x: (x.rank is None, x.rank, -max(t.steps for t in x.trials)))


def _of_runs(runs: Sequence[LoggedRun]) -> list[Group]:
    members: list[list[LoggedRun]] = []
    for run in runs:
        if own := next((others for others in members if _is_another_seed(run, others)), None):
            own.append(run)
        else:
            members.append([run])
    # A macro or an option of the Trainer is more likely to lead than to follow.
    ordered = [
        dict(sorted(own[0].bindings.items(), key=lambda x: ("." in x[0], "Trainer." not in x[0])))
        for own in members
    ]
    settings = _settings(ordered)
    names = list(map(_common_name, members))
    if any(
        len(x) > _MOST_KEYS or len(label_of(x)) > _MOST_LETTERS or BRANCH_FROM in x
        for x in settings
    ):
        return [Group(own, name, name) for own, name in zip(members, names, strict=True)]
    return [
        Group(own, name, label_of(setting) or name, setting)
        for own, name, setting in zip(members, names, settings, strict=True)
    ]


def _is_another_seed(run: LoggedRun, others: Sequence[LoggedRun]) -> bool:
    first = others[0]
    return (
        (run.bindings, run.fingerprint) == (first.bindings, first.fingerprint)
        and run.seed not in {other.seed for other in others}
        and not changed_defaults([run, first])
    )


def _settings(bindings: Sequence[Texts]) -> list[Texts]:
    columns = {key: readable(x) for key, x in independent(differences(bindings)).items()}
    return [{key: values[n] for key, values in columns.items()} for n in range(len(bindings))]


def _common_name(runs: Sequence[LoggedRun]) -> str:
    """Such as 'base_seed*' for base_seed0 and base_seed1."""
    names = [run.name for run in runs]
    start = os.path.commonprefix(names)  # noqa: RUF071
    return f"{start}*" if len(names) > 1 and start else ", ".join(names)
