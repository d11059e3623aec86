"""Runs and sweeps as their files describe them. None of the user's code is imported."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ginrail.config.reading import read_files
from ginrail.config.statements import Binding
from ginrail.errors import UsageError
from ginrail.sweeps.results import SUMMARY, Result, read_results
from ginrail.training.run_folder import RunFolder
from ginrail.training.trackers import rows_in


@dataclass(frozen=True)
class Run:
    name: str
    rows: list[dict[str, Any]]
    bindings: dict[str, str]
    # The entries of run.json's `starts` that went on from a checkpoint.
    resumes: list[dict[str, Any]]
    sample: str | None

    def series(self, split: str, name: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.rows if row["split"] == split and row.get(name) is not None]
        return [row["step"] for row in rows], [row[name] for row in rows]

    def names(self, split: str) -> list[str]:
        found = dict.fromkeys(name for row in self.rows if row["split"] == split for name in row)
        return [name for name in found if name not in ("step", "split")]


@dataclass(frozen=True)
class Sweep:
    name: str
    metric: str
    results: list[Result]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for result in self.results for key in result.setting))


def read_all(paths: Sequence[str]) -> tuple[list[Run], list[Sweep]]:
    """The runs include the sweeps' trials."""
    folders = list({str(f.path): f for f in map(RunFolder, paths)}.values())
    top = os.path.commonpath(
        [str(folder.path.parent).replace("://", "/").lstrip("/") for folder in folders]
    )
    runs, sweeps = [], []
    for folder in folders:
        name = str(folder.path).replace("://", "/").lstrip("/").removeprefix(top).lstrip("/")
        if not (folder.path / SUMMARY).exists():
            if not folder.description():
                raise UsageError(
                    f"{folder.path} is neither a run nor a sweep. Name an --output_dir."
                )
            runs.append(_run(name, folder))
            continue
        results, metric = read_results(folder.path)
        sweeps.append(Sweep(name, metric, results))
        trials = {f"{name}/{x.trial}": RunFolder(folder.path / x.folder) for x in results}
        runs += [_run(name, trial) for name, trial in trials.items() if trial.description()]
    return runs, sweeps


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each binding that isn't the same in all, its value in each."""
    keys = sorted({key for run in runs for key in run.bindings})
    values = {key: [run.bindings.get(key, "unset") for run in runs] for key in keys}
    return {key: own for key, own in values.items() if len(set(own)) > 1}


def _run(name: str, folder: RunFolder) -> Run:
    def read(file: str) -> bytes:
        return (folder.path / file).read_bytes() if (folder.path / file).exists() else b""

    statements = read_files([str(folder.config)]) if folder.config.exists() else []
    return Run(
        name,
        rows_in(read("metrics.jsonl")),
        {s.key: repr(s.value) for s in statements if isinstance(s, Binding)},
        [start for start in folder.description().get("starts", []) if start["step"]],
        read("sample.txt").decode(errors="replace") or None,
    )
