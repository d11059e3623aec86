"""What a report says, whatever it is written as."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ginrail.base.breakdowns import Breakdown, breakdowns_in, is_of_breakdown
from ginrail.base.direction import agreed_direction, subset_in
from ginrail.base.errors import UsageError
from ginrail.reports.curves import AXES, Curve, curve_of
from ginrail.reports.groups import Group, groups_of
from ginrail.reports.metrics import Metric, chosen, logged, usual
from ginrail.reports.runs import LoggedRun, read_all
from ginrail.runs.basis import difference_among, stated_directions


@dataclass(frozen=True)
class View:
    """The flags."""

    metrics: Sequence[str] = ()
    x: str = "steps"
    log_x: bool = False
    log_y: bool = False
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        if self.x not in AXES:
            raise UsageError(f"--x is '{self.x}'. Choose from {', '.join(AXES)}.")
        if not 0 <= self.smoothing < 1:
            raise UsageError(
                f"--smoothing is {self.smoothing}. Give a weight from 0 to below 1, such as 0.9."
            )


class Report:
    def __init__(self, paths: Sequence[str], view: View) -> None:
        plain, self.sweeps = read_all(paths)
        self.view, self.groups = view, groups_of(plain, self.sweeps)
        self.runs: list[LoggedRun] = [run for group in self.groups for run in group.runs]
        known = logged(self.runs)
        self._asked = chosen(view.metrics, known)
        self.logged = [x for x in known if not is_of_breakdown(x.name)]
        shown = self._asked or usual(self.logged, [sweep.metric for sweep in self.sweeps])
        self.plotted = [x for x in shown if x in self.logged]
        self._broken_down = [x for x in self._asked or known if x not in self.logged]

    @cached_property
    def tabulated(self) -> list[Metric]:
        if self.view.metrics:
            return self._asked
        ranked = [Metric("eval", sweep.metric) for sweep in self.sweeps]
        evaluated = [x for x in [*self.plotted, *self.logged] if x.split == "eval"]
        return list(dict.fromkeys([*ranked, *evaluated])) or self.plotted[:1]

    @cached_property
    def curves(self) -> dict[Metric, dict[Group, Curve]]:
        return {
            metric: {
                group: curve
                for group in self.groups
                if (curve := curve_of(group.runs, metric, self.view.x, self.smoothing(metric)))
            }
            for metric in self.plotted
        }

    @cached_property
    def breakdowns(self) -> dict[str, dict[Group, Breakdown]]:
        """For each figure that has one, each setting's mean over its seeds' results."""
        found: dict[str, dict[Group, Breakdown]] = defaultdict(dict)
        for group in self.groups:
            means = {x.name: score.mean for x in self._broken_down if (score := group.score(x))}
            for figure, values in breakdowns_in(means).items():
                found[figure][group] = values
        return found

    def smoothing(self, metric: Metric) -> float:
        """Only training batches are noisy."""
        is_exact = metric.name == "learning_rate" or metric.name.endswith("_seen")
        return 0 if metric.split == "eval" or is_exact else self.view.smoothing

    def subsets(self, metric: Metric) -> list[float]:
        """The sizes of the subsets that any of a metric's values came from."""
        rows = (row for run in self.runs for row in run.rows_of(metric.split) if metric.name in row)
        return sorted({size for row in rows if (size := subset_in(row, metric.name))})

    def sign(self, metric: Metric) -> int | None:
        """Multiplied by this, a lower value is a better one. None if that would be a guess."""
        stated = {x.direction == "maximize" for x in self.sweeps if x.metric == metric.name} or {
            x for run in self.runs for x in stated_directions(metric.name, run.bindings)
        }
        is_rising = agreed_direction(metric.name, stated)
        return None if is_rising is None else -1 if is_rising else 1

    def rivals(self, metric: Metric) -> dict[Group, float]:
        """The finished settings that have a figure, if it is one to choose by."""
        is_asked = metric.name in [*self.view.metrics, *(sweep.metric for sweep in self.sweeps)]
        if metric.split != "eval" or (metric.is_of_test and not is_asked):
            return {}
        scores = {group: group.score(metric) for group in self.groups if not group.note}
        return {group: score.mean for group, score in scores.items() if score}

    def obstacle(self, metric: Metric) -> str:
        """Why the rivals can't be ranked, if they can't."""
        rivals = self.rivals(metric)
        if len(rivals) < 2:
            return ""
        if self.sign(metric) is None:
            return "no known direction"
        if all(x.rank and x.sweep and x.sweep.metric == metric.name for x in rivals) and (
            len({x.sweep for x in rivals}) == 1
        ):
            return ""  # The sweep has compared the held-out examples themselves.
        difference = difference_among([run.basis(metric.name) for x in rivals for run in x.runs])
        return f"different {difference}" if difference else ""

    def costs(self, metric: Metric) -> dict[Group, float]:
        """Of the settings that can be ranked by a metric. Lower is better."""
        sign = None if self.obstacle(metric) else self.sign(metric)
        return {group: sign * mean for group, mean in self.rivals(metric).items()} if sign else {}

    def best(self, count: int) -> list[Group]:
        """The best of each sweep and of the other runs, taken in turn, in the report's order."""
        costs = next(filter(None, map(self.costs, self.tabulated)), {})
        drawn = [group for group in self.groups if group.runs]
        sources = [[x for x in drawn if x.sweep is sweep] for sweep in self.sweeps]
        sources.append(
            sorted((x for x in drawn if x.sweep is None), key=lambda x: costs.get(x, math.inf))
        )
        places = {group: place for source in sources for place, group in enumerate(source)}
        return sorted(sorted(drawn, key=places.__getitem__)[:count], key=drawn.index)

    def numbers(self) -> dict[str, Any]:
        """For JSON."""
        view = {"x": self.view.x, "smoothing": self.view.smoothing}
        unranked = {x.heading: why for x in self.tabulated if (why := self.obstacle(x))}
        return view | {"settings": list(map(self._numbers_of, self.groups)), "unranked": unranked}

    def _numbers_of(self, group: Group) -> dict[str, Any]:
        scores = {x.heading: group.score(x) for x in [*self.tabulated, *self._broken_down]}
        curves = {x.heading: own[group] for x, own in self.curves.items() if group in own}
        return {
            "label": group.label,
            "bindings": {key: group.bindings.get(key) for key in group.setting or {}},
            "sweep": group.sweep and group.sweep.name,
            "rank": group.rank,
            "note": group.note,
            "runs": [run.path for run in group.runs],
            "steps": [run.steps for run in group.runs],
            **group.scale._asdict(),
            "metrics": {name: score._asdict() for name, score in scores.items() if score},
            "curves": {
                name: {
                    field: [x if math.isfinite(x) else None for x in values.tolist()]
                    for field, values in curve._asdict().items()
                }
                for name, curve in curves.items()
            },
        }
