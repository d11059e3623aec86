"""Runs and sweeps as their files describe them. None of the user's code is imported."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ginrail.config.reading import read_files
from ginrail.config.statements import Binding
from ginrail.errors import UsageError
from ginrail.runs.checkpoints import storage
from ginrail.runs.checkpoints.checksums import Damaged
from ginrail.runs.folder import RunFolder
from ginrail.runs.metrics_log import rows_in
from ginrail.sweeps.results import SUMMARY, Result, read_results

SEED, BRANCH_FROM = "Trainer.seed", "Trainer.branch_from"
# They say where a run's files and rows go, so they are no part of its setting.
_DESTINATIONS = ("Trainer.output_dir", "Trainer.trackers", "imports.folders", "WandB.")

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: str
    rows: list[Row]
    # Each value as a config would write it. The seed is not among them.
    bindings: dict[str, str]
    seed: str
    fingerprint: str
    # The entries of run.json's `starts`.
    starts: list[dict[str, Any]]
    sample: str | None

    @property
    def resumes(self) -> list[dict[str, Any]]:
        """A branch's first start goes on from a checkpoint too, but is no resume."""
        return [start for start in self.starts[BRANCH_FROM in self.bindings :] if start["step"]]

    @property
    def parent(self) -> tuple[str, int] | None:
        """The folder and the step that a branch started from."""
        path = self.bindings.get(BRANCH_FROM, "").strip("'").rstrip("/")
        folder, _, step = path.rpartition("/checkpoints/")
        return (folder, int(step)) if step.isdecimal() else None

    @property
    def steps(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def rows_of(self, split: str) -> list[Row]:
        return [row for row in self.rows if row["split"] == split]

    def last_row(self, split: str, name: str) -> Row:
        return next((row for row in reversed(self.rows_of(split)) if name in row), {})

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """Of each split's metrics."""
        found: dict[str, Row] = {"train": {}, "eval": {}}
        for row in self.rows:
            found.get(row["split"], {}).update(row)
        return {
            split: [
                name
                for name, value in latest.items()
                if name != "step"
                and name.rpartition("/")[2] != "subset"
                and isinstance(value, int | float | None)
            ]
            for split, latest in found.items()
        }


@dataclass(frozen=True, eq=False)
class Sweep:
    name: str
    metric: str
    direction: str
    results: list[Result]
    # By trial. One that failed before its first step has none.
    runs: dict[int, Run]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for result in self.results for key in result.setting))


def read_all(paths: Sequence[str]) -> tuple[list[Run], list[Sweep]]:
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


def _sweep(name: str, folder: RunFolder) -> Sweep:
    results, metric = read_results(folder.path)
    direction = json.loads((folder.path / SUMMARY).read_bytes())["direction"]
    folders = {x.trial: RunFolder(folder.path / x.folder) for x in results}
    runs = {n: _run(f"{name}/{n}", own) for n, own in folders.items() if own.description()}
    if any(SEED in x.setting for x in results):  # Swept like any binding, and not under `seeds`.
        settings = [{k: v for k, v in x.setting.items() if k != SEED} for x in results]
        results = [
            replace(x, setting=setting, group=settings.index(setting))
            for x, setting in zip(results, settings, strict=True)
        ]
    return Sweep(name, metric, direction, results, runs)


def _run(name: str, folder: RunFolder) -> Run:
    def read(file: str) -> bytes:
        return (folder.path / file).read_bytes() if (folder.path / file).exists() else b""

    description, bindings = folder.description(), _bindings(folder)
    seed = bindings.pop(SEED, "0")
    if seed.startswith("%"):
        seed = bindings.pop(seed[1:], seed)
    return Run(
        name,
        str(folder.path),
        rows_in(read("metrics.jsonl")),
        {k: v for k, v in bindings.items() if not k.startswith(_DESTINATIONS)},
        seed,
        description.get("data_fingerprint", ""),
        description.get("starts", []),
        read("sample.txt").decode(errors="replace") or None,
    )


def _bindings(folder: RunFolder) -> dict[str, str]:
    statements = read_files([str(folder.config)]) if folder.config.exists() else []
    bindings = {s.key: repr(s.value) for s in statements if isinstance(s, Binding)}
    if "Trainer.model" not in bindings and folder.checkpoints.exists():
        # A run that was set up in Python has its settings only in its checkpoints.
        saved = [path for path in folder.checkpoints.iterdir() if path.name.isdecimal()]
        for path in sorted(saved, key=lambda path: -int(path.name)):
            with contextlib.suppress(Damaged):
                return dict(storage.read_record(path).settings)
    return bindings
