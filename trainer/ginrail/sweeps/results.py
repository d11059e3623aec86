"""What a sweep found: the ranking, and the files that hold it."""

import contextlib
import csv
import dataclasses
import io
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pydantic
from etils import epath

from ginrail.base.errors import UsageError
from ginrail.base.paths import write_whole
from ginrail.runs.folder import LOG, RunFolder
from ginrail.runs.metrics_log import numbers_in, rows_in
from ginrail.runs.record import require_known_format
from ginrail.runs.totals import Scale

# Of a sweep's folder and its study.
FORMAT_VERSION = 1
SUMMARY = "sweep.json"


@dataclass(frozen=True)
class Result:
    """One trial. Its `value` is that of its last evaluation, or with early stopping its best."""

    trial: int
    state: str
    value: float | None
    # The trials of a group differ only in their seeds.
    group: int
    seed: int | None
    setting: dict[str, str]
    steps: int
    cause: str
    # Once it has ended.
    parameters: int | None = None
    tokens: int | None = None
    flops: int | None = None
    # In a population: the trial whose state it began with, and that state's step.
    parent: int | None = None
    after: int = 0

    @property
    def folder(self) -> str:
        return folder_of(self.trial)


@dataclass(frozen=True)
class Rank:
    """One setting. `spread` is the standard deviation over its seeds."""

    setting: dict[str, str]
    mean: float
    spread: float | None
    trials: list[int]


@dataclass(frozen=True)
class Summary:
    trials: list[Result]
    metric: str
    direction: Literal["minimize", "maximize"]
    # Whether the sweep made sure that its trials' figures are comparable.
    is_checked: bool = False
    # How many trials make a generation, if they are a population's.
    population: int = 0


def folder_of(trial: int) -> str:
    return f"trials/{trial:03}"


def keys_of(results: Iterable[Result | Rank]) -> list[str]:
    return list(dict.fromkeys(key for result in results for key in result.setting))


def grouped(results: Iterable[Result]) -> list[list[Result]]:
    groups: dict[int, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return list(groups.values())


def lineage(results: Sequence[Result], trial: int) -> list[Result]:
    """A trial's ancestors from the first on, and then itself."""
    by_number = {x.trial: x for x in results}
    found = [by_number[trial]]
    while (parent := found[-1].parent) is not None:
        found.append(by_number[parent])
    return found[::-1]


def ranking(results: Sequence[Result], direction: str, seeds: int) -> list[Rank]:
    """Only a setting whose seeds all ran to the end: the survivors of the others would flatter."""
    ranks = []
    for group in grouped(results):
        values = [x.value for x in group if x.state == "complete" and x.value is not None]
        if len(values) == len(group) >= seeds:
            spread = statistics.stdev(values) if len(values) > 1 else None
            trials = [x.trial for x in group]
            ranks.append(Rank(group[0].setting, statistics.mean(values), spread, trials))
    return sorted(ranks, key=lambda rank: rank.mean, reverse=direction == "maximize")


def write_results(folder: epath.Path, summary: Summary) -> None:
    summary = dataclasses.replace(summary, trials=_with_scales(summary.trials, folder))
    keys = keys_of(summary.trials)
    names = ["seed", "state", "value", "steps", "cause", "folder", *Scale._fields]
    names += ["parent"] if summary.population else []
    rows: list[list[Any]] = [["trial", *keys, *names]]
    for x in summary.trials:
        cells = [x.setting.get(key, "").removeprefix("'").removesuffix("'") for key in keys]
        rows.append([x.trial, *cells, *(getattr(x, name) for name in names)])
    write_whole(folder / "results.csv", csv_of(rows).encode())
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(summary)}
    write_whole(folder / SUMMARY, json.dumps(stored, indent=1).encode() + b"\n")


def scale_in(folder: epath.Path, steps: int) -> Scale:
    """Of a trial that has ended."""
    if not steps or not (folder / LOG).exists():
        return Scale()
    rows = list(map(numbers_in, rows_in((folder / LOG).read_bytes())))
    return Scale.of(RunFolder(folder).latest_record(), rows, steps)


def _with_scales(results: Sequence[Result], folder: epath.Path) -> list[Result]:
    """An earlier release's study has none. Its trials' files are read once, for the summary."""
    noted = {}
    with contextlib.suppress(FileNotFoundError, UsageError):
        noted = {(x.trial, x.steps): x for x in read_results(folder).trials}

    def scale_of(result: Result) -> Scale:
        for x in (result, noted.get((result.trial, result.steps), result)):
            if any(scale := Scale(x.parameters, x.tokens, x.flops)):
                return scale
        is_running = result.state == "running"
        return Scale() if is_running else scale_in(folder / result.folder, result.steps)

    return [dataclasses.replace(x, **scale_of(x)._asdict()) for x in results]


def read_results(folder: epath.Path) -> Summary:
    try:
        stored = json.loads((folder / SUMMARY).read_bytes())
        require_known_format(stored["format_version"], f"The sweep {folder}", FORMAT_VERSION)
        return pydantic.TypeAdapter(Summary).validate_python(stored)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder / SUMMARY} is damaged. Remove it, and run the sweep again."
        ) from None


def csv_of(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a text such as @SM3 as a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(tuple("=+-@\t\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell
