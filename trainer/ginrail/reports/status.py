"""The runs and sweeps under a folder, a line for each. Nothing here may import JAX."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from etils import epath
from tabulate import tabulate

from ginrail.base.direction import SUBSET
from ginrail.base.errors import Interrupted, UsageError, first_line, is_outage
from ginrail.base.paths import as_path, is_remote
from ginrail.runs.folder import RunFolder
from ginrail.runs.lock import Lock
from ginrail.runs.status import RunStatus, State
from ginrail.sweeps.results import SUMMARY, grouped, ranking, read_results

Kind = Literal["run", "sweep"]

# One name proves nothing, since a user's own file might have it.
_PROOFS: list[tuple[Kind, set[str]]] = [
    ("sweep", {SUMMARY, "results.csv"}),
    ("run", {"run.json", "config.gin"}),
    ("run", {"config.gin", "checkpoints"}),
]
# A run's own folders, which may hold thousands of files.
_OF_A_RUN = {"checkpoints", "tensorboard", "tokenizer", "samples", "profile", "wandb", "earlier"}
_MOST_FIGURES = 3


@dataclass
class Listed:
    name: str
    path: str
    kind: Kind
    state: State | Literal["unreadable"] = "unreadable"
    step: int | None = None
    steps: int | None = None
    seconds_left: float | None = None
    # A run's last row of each split. A sweep's `eval` has the figure of its best setting.
    train: Mapping[str, Any] = field(default_factory=dict)
    eval: Mapping[str, Any] = field(default_factory=dict)
    test: Mapping[str, Any] = field(default_factory=dict)
    # How many of a sweep's trials are in each state.
    trials: Mapping[str, int] = field(default_factory=dict)
    note: str = ""


def listed_under(folder: str) -> list[Listed]:
    """By name. A sweep's trials are runs, and follow it."""
    top = as_path(folder)
    if not top.is_dir():
        raise UsageError(f"{top} isn't a folder. Name a run, or a folder that has runs.")
    found = []
    for path, kind in _folders_under(top):
        name = str(path).removeprefix(str(top)).strip("/") or top.name
        found.append(Listed(name, str(path), kind))
    # In a bucket, each run takes several requests.
    with ThreadPoolExecutor(32 if is_remote(top) else 1) as pool:
        runs = {x.path: x for x in found if x.kind == "run"}
        list(pool.map(lambda x: _fill(x, runs), runs.values()))
    for sweep in (x for x in found if x.kind == "sweep"):
        _fill(sweep, runs)
    return found


def describe(found: Sequence[Listed]) -> str:
    def cells(x: Listed) -> list[str]:
        step = "/".join(f"{n:,}" for n in (x.step, x.steps) if n is not None)
        loss = _figure(x.train["loss"]) if "loss" in x.train else ""
        names = [k for k in x.eval if k.rpartition("/")[2] not in ("step", "split", SUBSET)]
        figures = ", ".join(f"{name} {_figure(x.eval[name])}" for name in names[:_MOST_FIGURES])
        return [x.name, x.state, step, _duration(x.seconds_left), loss, figures, x.note]

    headings = "name", "state", "step", "left", "loss", "held out", ""
    return tabulate([headings, *map(cells, found)], tablefmt="plain", disable_numparse=True)


def _folders_under(top: epath.Path) -> Iterator[tuple[epath.Path, Kind]]:
    """It follows links, since runs often lie on another disk, and passes over hidden folders."""
    if is_remote(top):
        import fsspec

        system, start = fsspec.url_to_fs(str(top))
        levels = system.walk(start, on_error="raise")
    else:
        start = str(top)
        levels = os.walk(start, followlinks=True)
    seen = set()
    for place, folders, files in levels:
        real = place if is_remote(top) else os.path.realpath(place)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        names = {*folders, *files}
        kind = next((kind for kind, proof in _PROOFS if proof <= names), None)
        skipped = _OF_A_RUN if kind == "run" else set()
        folders[:] = sorted(x for x in folders if x not in skipped and not x.startswith("."))
        if kind:
            yield top / place.removeprefix(start).strip("/"), kind


def _fill(listed: Listed, runs: Mapping[str, Listed]) -> None:
    """One that can't be read hides none of the others."""
    try:
        if listed.kind == "run":
            _fill_run(listed)
        else:
            _fill_sweep(listed, runs)
    except (UsageError, OSError) as error:
        if is_outage(error):
            raise
        listed.state, listed.note = "unreadable", first_line(error)


def _fill_run(run: Listed) -> None:
    status = RunStatus(RunFolder(run.path))
    run.state, run.step, run.steps = status.state, status.step, status.planned_steps
    run.train, run.eval, run.test = status.training, status.evaluation, status.test
    run.seconds_left = status.seconds_left
    if run.state == "finished" and run.step < (run.steps or 0) and status.record:
        run.note = status.record.finished_by
    elif run.state == "stopped" and status.exit_status not in (None, 0, Interrupted.exit_status):
        run.note = f"failed with status {status.exit_status}"


def _fill_sweep(sweep: Listed, runs: Mapping[str, Listed]) -> None:
    """Its summary has a trial as running until the sweep has seen that end."""
    path = as_path(sweep.path)
    summary, is_held = read_results(path), Lock(path).is_held()
    states = []
    for trial in summary.trials:
        run = runs.get(str(path / trial.folder))
        if run and trial.state in ("pruned", "paused", "failed"):
            run.note, run.seconds_left = trial.cause or trial.state, None
        # Sweeps that share a database hold no lock.
        is_attended = is_held or (run and run.state == "running")
        states.append("stopped" if trial.state == "running" and not is_attended else trial.state)
    sweep.trials = Counter(states)
    sweep.note = "trials: " + ", ".join(f"{n} {state}" for state, n in sweep.trials.items())
    if is_held or "running" in states:
        sweep.state = "running"
    else:
        sweep.state = "stopped" if "stopped" in states or not states else "finished"
    seeds = max(map(len, grouped(summary.trials)), default=1)
    ranks = ranking(summary.trials, summary.direction, seeds)
    if len(ranks) == 1 or (ranks and summary.is_checked):
        sweep.eval = {summary.metric: ranks[0].mean}


def _figure(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    units = ("d", 86400), ("h", 3600), ("min", 60)
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{int(size > 60)}f} {unit}"
