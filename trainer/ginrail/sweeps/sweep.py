"""A whole sweep, from its checks to its best config."""

import contextlib
from functools import partial

import optuna

from ginrail.base.errors import RunFailure, UsageError
from ginrail.base.paths import as_path, write_whole
from ginrail.base.signals import abandonable, stop_requests
from ginrail.parallel.messages import say
from ginrail.sweeps import folder, results
from ginrail.sweeps.consistency import Consistency
from ginrail.sweeps.display import Display
from ginrail.sweeps.experiment import Experiment
from ginrail.sweeps.population.histories import Histories
from ginrail.sweeps.population.runner import PopulationRunner
from ginrail.sweeps.results import Rank, Result
from ginrail.sweeps.runner import Runner
from ginrail.sweeps.storage import Storage
from ginrail.sweeps.study import Study
from ginrail.sweeps.survey import surveyed
from ginrail.sweeps.workers.interface import Executor
from ginrail.sweeps.workers.messages import Request


def sweep(
    experiment: Experiment,
    output_dir: str,
    executor: Executor,
    *,
    workers: int,
    trials: int | None,
    storage_url: str | None,
    study_name: str,
    is_shared: bool,
    accept_changes: bool,
    profile: tuple[int, int] | None,
    command: list[str],
) -> tuple[list[Result], list[Rank]]:
    """`command` is this one's command line, without any secret. If it `is_shared`, other sweeps
    may be using the folder too."""
    space, limit = experiment.space, trials or experiment.space.trials
    if space.population and limit:
        raise UsageError("`population` says how many members there are. Drop --trials.")
    if space.sampler in ("random", "tpe") and limit is None:
        raise UsageError(f"The {space.sampler} sampler never stops by itself. Give --trials=N.")
    path = as_path(output_dir)
    with abandonable():
        experiment = surveyed(experiment, accept_changes)
        space, definition = experiment.space, experiment.definition()
        runner_of = (
            partial(PopulationRunner, histories=Histories(experiment))
            if space.population
            else Runner
        )
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(stop_requests())
        lock = stack.enter_context(folder.claimed(path, not is_shared))
        storage = Storage(path, storage_url, study_name if storage_url else "sweep")
        stack.enter_context(storage.guarded())
        display = stack.enter_context(contextlib.closing(Display(space.metric)))
        study = Study(storage, space, limit)
        with storage.exclusive():
            folder.require_trials_of(study, path)
        for line in study.agree_on(definition, accept_changes, command):
            say(f"Continuing with a change. {line}")
        consistency = Consistency(experiment, definition, study, path, accept_changes)
        consistency.require_same_code()

        def publish(live: list[Result], has_changed: bool) -> None:
            lock.check()
            display.show(live)
            if has_changed:
                with storage.exclusive():
                    results.write_results(path, study.summary())

        request = Request("", accept_changes, profile)
        runner = runner_of(study, consistency, executor, workers, request, stop.is_set, publish)
        runner.run()
        found = study.results()
        if not (ranks := results.ranking(found, space.direction, len(space.seeds))):
            causes = (f"\nTrial {x.trial}: {x.cause}" for x in found if x.state == "failed")
            table = path / "results.csv"
            raise RunFailure(f"No setting completed. {table} has each cause.{next(causes, '')}")
        consistency.require_same_config()
        best = runner.final_config(next(x for x in found if x.trial == ranks[0].trials[0]))
        with storage.exclusive():
            write_whole(path / "best.gin", best.encode())
    return found, ranks
