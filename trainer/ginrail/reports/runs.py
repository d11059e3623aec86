"""Runs and sweeps as their files describe them. None of the user's code is imported."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ginrail.base.direction import SUBSET, subset_in
from ginrail.base.errors import UsageError
from ginrail.config.reading import read_files
from ginrail.config.statements import Binding, Default
from ginrail.parallel.messages import describe_devices
from ginrail.runs.basis import Basis, Difference, difference_among, named_set, written_out
from ginrail.runs.folder import RunFolder
from ginrail.runs.metrics_log import numbers_in, rows_in
from ginrail.runs.record import WITHOUT, Record
from ginrail.runs.status import RunStatus
from ginrail.sweeps.results import SUMMARY, Result, read_results

SEED, BRANCH_FROM = "Trainer.seed", "Trainer.branch_from"
# They say where a run's files and rows go, so they are no part of its setting.
_DESTINATIONS = ("Trainer.output_dir", "Trainer.trackers", "imports.folders", "WandB.")

LoggedRow = dict[str, Any]


class Start(NamedTuple):
    step: int
    time: str
    devices: str


@dataclass(frozen=True, eq=False)
class LoggedRun:
    name: str
    path: str
    rows: list[LoggedRow]
    # Each value as a config would write it. The seed is not among them.
    bindings: dict[str, str]
    # Those of the day that it began.
    defaults: dict[str, str]
    seed: str
    fingerprint: str
    starts: list[Start]
    sample: str | None
    # That of its latest checkpoint which can be read.
    record: Record | None
    # The step whose evaluation stands for it, if that isn't its last.
    best_step: int | None
    planned_steps: int | None
    is_finished: bool

    @property
    def resumes(self) -> list[Start]:
        """A branch's first start goes on from a checkpoint too, but is no resume."""
        return [start for start in self.starts[BRANCH_FROM in self.bindings :] if start.step]

    @property
    def parent(self) -> tuple[str, int] | None:
        """The folder and the step that a branch started from."""
        path = self.bindings.get(BRANCH_FROM, "").strip("'").rstrip("/")
        folder, _, step = path.rpartition("/checkpoints/")
        return (folder, int(step)) if step.isdecimal() else None

    @property
    def steps(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def rows_of(self, split: str) -> list[LoggedRow]:
        return [row for row in self.rows if row["split"] == split]

    def result_row(self, split: str, name: str) -> LoggedRow:
        """The test split is scored only at the last step."""
        rows = [row for row in self.rows_of(split) if name in row] or [{}]
        return next((row for row in rows if row.get("step") == self.best_step), rows[-1])

    def basis(self, metric: str) -> Basis:
        files = (self.record and self.record.artifacts) or {}
        named = written_out(named_set(metric, self.bindings), self.bindings)
        sets = self.record.set_fingerprints if named and self.record else {}
        stored, _, omission = sets.get(metric.partition("/")[0] + "/", "").partition(WITHOUT)
        subset = subset_in(self.result_row("eval", metric), metric)
        examples = named + stored + self.fingerprint
        return Basis.of(metric, self.bindings, examples, subset, files, omission)

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """Of each split's metrics."""
        found: dict[str, LoggedRow] = {"train": {}, "eval": {}}
        for row in self.rows:
            found.get(row["split"], {}).update(row)
        others = "step", "split", SUBSET
        return {
            split: [name for name in latest if name.rpartition("/")[2] not in others]
            for split, latest in found.items()
        }


@dataclass(frozen=True, eq=False)
class Sweep:
    name: str
    metric: str
    direction: str
    results: list[Result]
    # What keeps its trials from being ranked, if anything.
    difference: Difference | None
    # By trial. One that failed before its first step has none.
    runs: dict[int, LoggedRun]
    # Of a population: its size, and all its trials. `results` has only each member's latest.
    population: int = 0
    generations: Sequence[Result] = ()


def read_all(paths: Sequence[str]) -> tuple[list[LoggedRun], list[Sweep]]:
    """The runs that are no trial of one of the sweeps, and the sweeps."""
    folders = list({str(f.path): f for f in map(RunFolder, paths)}.values())
    top = os.path.commonpath(
        [str(folder.path.parent).replace("://", "/").lstrip("/") for folder in folders]
    )
    runs, sweeps = [], []
    for folder in folders:
        name = str(folder.path).replace("://", "/").lstrip("/").removeprefix(top).lstrip("/")
        if (folder.path / SUMMARY).exists():
            sweeps.append(_sweep(name, folder))
        elif folder.description():
            runs.append(_run(name, folder))
        else:
            raise UsageError(f"{folder.path} is neither a run nor a sweep. Name an --output_dir.")
    trials = {run.path for sweep in sweeps for run in sweep.runs.values()}
    return [run for run in runs if run.path not in trials], sweeps


def changed_defaults(runs: Sequence[LoggedRun]) -> set[str]:
    """The options whose default wasn't the same when each of these began."""
    pairs = {pair for run in runs for pair in run.defaults.items() if pair[0] not in run.bindings}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def _sweep(name: str, folder: RunFolder) -> Sweep:
    summary = read_results(folder.path)
    results, metric = summary.trials[-summary.population :], summary.metric
    folders = {x.trial: RunFolder(folder.path / x.folder) for x in results}
    runs = {n: _run(f"{name}/{n}", own) for n, own in folders.items() if own.description()}
    for x in results:
        if x.parent is not None and (run := runs.get(x.trial)):  # Its past is its own.
            bindings = {key: value for key, value in run.bindings.items() if key != BRANCH_FROM}
            runs[x.trial] = replace(run, bindings=bindings, starts=run.starts[1:])
    if any(SEED in x.setting for x in results):  # Swept like any binding, and not under `seeds`.
        settings = [{k: v for k, v in x.setting.items() if k != SEED} for x in results]
        results = [
            replace(x, setting=setting, group=settings.index(setting))
            for x, setting in zip(results, settings, strict=True)
        ]
    done = {x.trial: x.value for x in results if x.state == "complete" and x.trial in runs}
    for trial, value in done.items():
        steps = [row["step"] for row in runs[trial].rows_of("eval") if row.get(metric) == value]
        runs[trial] = replace(runs[trial], best_step=max(steps, default=None))
    bases = [] if summary.is_checked else [runs[trial].basis(metric) for trial in done]
    sweep = Sweep(name, metric, summary.direction, results, difference_among(bases), runs)
    return replace(sweep, population=summary.population, generations=summary.trials)


def _run(name: str, folder: RunFolder) -> LoggedRun:
    def read(file: str) -> bytes:
        return (folder.path / file).read_bytes() if (folder.path / file).exists() else b""

    status = RunStatus(folder)
    description, record = folder.description(), status.record
    statements = read_files([str(folder.config)]) if folder.config.exists() else []
    bindings = {s.key: repr(s.value) for s in statements if isinstance(s, Binding)}
    defaults = {s.binding.key: repr(s.binding.value) for s in statements if isinstance(s, Default)}
    if record and "Trainer.model" not in bindings:
        # A run that was set up in Python has its settings only in its checkpoints.
        bindings = {k: x for k, x in record.settings.items() if x != record.defaults.get(k)}
    seed = bindings.pop(SEED, "0")
    if seed.startswith("%"):
        seed = bindings.pop(seed[1:], seed)
    # It was stopped for having got worse, so its last evaluation isn't its result.
    best = record.best_evaluation if record and record.finished_by else None
    return LoggedRun(
        name=name,
        path=str(folder.path),
        rows=list(map(_as_reported, rows_in(read("metrics.jsonl")))),
        bindings={k: v for k, v in bindings.items() if not k.startswith(_DESTINATIONS)},
        defaults=defaults,
        seed=seed,
        fingerprint=str(description.get("data_fingerprint", "")),
        starts=_starts(description, folder),
        sample=read("sample.txt").decode(errors="replace") or None,
        record=record,
        best_step=int(best["step"]) if best else None,
        planned_steps=status.planned_steps,
        is_finished=status.is_finished,
    )


def _as_reported(row: LoggedRow) -> LoggedRow:
    """The test's row is an evaluation."""
    return numbers_in(row | {"split": "eval"} if row["split"] == "test" else row)


def _starts(description: dict[str, Any], folder: RunFolder) -> list[Start]:
    try:
        return [
            Start(int(x["step"]), str(x["time"]), describe_devices(x["devices"]))
            for x in description.get("starts", [])
        ]
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"{folder.path / 'run.json'} is damaged. Move it away, and `train` writes a new one."
        ) from None
