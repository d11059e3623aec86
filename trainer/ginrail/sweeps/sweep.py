"""A whole sweep, from its checks to its best config."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from ginrail.errors import RunFailure, UsageError, first_line
from ginrail.paths import as_path, is_remote, write_whole
from ginrail.sweeps import results
from ginrail.sweeps.display import Display
from ginrail.sweeps.experiment import Experiment
from ginrail.sweeps.local import LocalExecutor
from ginrail.sweeps.results import Rank, Result
from ginrail.sweeps.runner import Runner
from ginrail.sweeps.slurm import SlurmExecutor
from ginrail.sweeps.storage import Storage
from ginrail.sweeps.study import Study
from ginrail.training.console import say
from ginrail.training.lock import Lock
from ginrail.training.signals import stop_requests


@dataclass(frozen=True)
class Options:
    output_dir: str
    workers: int
    trials: int | None
    storage: str | None = dataclasses.field(repr=False)
    study: str
    executor: str
    accept_changes: bool
    train_flags: list[str]


def sweep(experiment: Experiment, options: Options) -> tuple[list[Result], list[Rank]]:
    space, limit = experiment.space, options.trials or experiment.space.trials
    if space.sampler != "grid" and limit is None:
        raise UsageError(f"The {space.sampler} sampler has no end of its own. Give --trials=N.")
    if is_remote(options.output_dir):
        raise UsageError("A sweep's --output_dir must be on a disk, which may be a shared one.")
    path = as_path(options.output_dir)
    is_slurm = options.executor == "slurm"
    executor = (
        SlurmExecutor(Path(path), space.slurm) if is_slurm else LocalExecutor(options.workers)
    )
    definition, display = experiment.checked_definition(), Display(space.metric)
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def publish(found: list[Result], has_changed: bool) -> None:
        display.show(found)
        if has_changed:
            with storage.exclusive():
                results.write_results(path, study.results(), space.metric, space.direction)

    with contextlib.ExitStack() as stack:
        _claim(path, options, stack)
        storage = Storage(
            Path(path), options.storage, options.study if options.storage else "sweep"
        )
        stack.enter_context(storage.guarded())
        stack.callback(display.close)
        study = Study(storage, space, limit)
        _require_same_study(path, study)
        for line in study.agree_on(definition, options.accept_changes):
            say(f"Going on with a change. {line}")
        runner = Runner(
            experiment, study, executor, Path(path), options.workers, options.train_flags, publish
        )
        with stop_requests() as stop:
            runner.run(stop.is_set)
        found = study.results()
        ranks = results.ranking(found, space.direction, len(space.seeds))
        if not ranks:
            causes = [f"Trial {x.trial}: {x.cause}" for x in found if x.state == "failed"][:1]
            raise RunFailure(
                "\n".join(
                    [f"No setting ran to its end. {path / 'results.csv'} has each cause.", *causes]
                )
            )
        with storage.exclusive():
            write_whole(
                path / "best.gin", experiment.config_text(ranks[0].setting, space.seeds[0]).encode()
            )
    return found, ranks


def _claim(path: Any, options: Options, stack: contextlib.ExitStack) -> None:
    if (path / "run.json").exists():
        raise UsageError(f"{path} is a run folder. Give the sweep another --output_dir.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        # With PostgreSQL, sweeps on several machines may share the folder; but not Slurm's lease.
        if options.storage is None or options.executor == "slurm":
            stack.enter_context(Lock(path).held())
    except OSError as error:
        raise UsageError(
            f"Can't use {path}: {first_line(error)}. Choose another --output_dir."
        ) from None


def _require_same_study(path: Any, study: Study) -> None:
    """Otherwise new trials would resume the folders of old ones that had their numbers."""
    if (path / results.SUMMARY).exists():
        noted = {x.trial: x.setting for x in results.read_results(path)[0]}
        known = {x.trial: x.setting for x in study.results()}
        if any(known.get(trial) != setting for trial, setting in noted.items()):
            raise UsageError(
                f"{path} has the trials of another study. Give the same --storage and --study as "
                "before, or another --output_dir."
            )
