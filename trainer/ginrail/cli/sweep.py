"""`ginrail sweep`."""

import contextlib
import dataclasses
import gc
import json
import os
import shlex
from pathlib import PurePath
from typing import Any

from absl.flags import EnumParser, IntegerParser

from ginrail.base.errors import UsageError
from ginrail.base.signals import stop_requests
from ginrail.cli.arguments import CONFIG, HOSTS, JSON, Flag
from ginrail.cli.train import profiled_steps
from ginrail.parallel.cloud import cluster_in
from ginrail.sweeps.local import LocalExecutor
from ginrail.sweeps.workers.interface import Executor
from ginrail.sweeps.workers.messages import Setup
from ginrail.sweeps.workers.pod import Pod

USAGE = "ginrail sweep --config=FILE --sweep=FILE [--output_dir=DIR] [--workers=N] [--trials=N]"
FLAGS = [
    *CONFIG,
    Flag("sweep=FILE", "A YAML file, or a shipped one such as grid.yaml."),
    Flag("output_dir=DIR", "By default sweeps/<study>. A sweep there resumes."),
    Flag("workers=N", "How many trials run at once.", 1, IntegerParser(1, 10_000)),
    Flag("trials=N", "How many settings in all, each with every seed.", None, IntegerParser(1)),
    Flag("storage=URL", "A postgresql:// URL, to share the study."),
    Flag("study=NAME", "Its name there, by default <config>-<sweep>."),
    Flag("executor=local|slurm", "Where trials run.", "local", EnumParser(["local", "slurm"])),
    Flag("accept_changes", "Resume even if the space, config or code changed."),
    Flag("profile=FIRST:LAST", "The steps that each trial traces."),
    JSON,
    *HOSTS,
]


def _command(flags: Any, folder: str) -> list[str]:
    names = "sweep", "data", "trials", "study", "workers", "executor"
    return [
        "ginrail",
        "sweep",
        *(f"--config={name}" for name in flags.config),
        *(f"--{name}={flags[name].value}" for name in names if flags[name].present),
        *(["--storage=URL"] if flags.storage else []),  # It may have a password.
        f"--output_dir={folder}",
        *(f"--gin.{binding}" for binding in flags.gin_param),
    ]


def _is_pod(flags: Any) -> bool:
    """In a cluster, each of the other ways to spread trials keeps a trial on one host."""
    is_spread = flags.workers > 1 or flags.executor == "slurm"
    if flags.coordinator or flags.process_id or flags.num_processes not in (None, 1):
        if is_spread:
            raise UsageError("Joined hosts run one trial at a time. Drop --workers and --executor.")
        return True
    return not (flags.num_processes or is_spread or flags.storage) and bool(cluster_in(os.environ))


def run(flags: Any) -> None:
    name = flags.study or f"{PurePath(flags.config[-1]).stem}-{PurePath(flags.sweep).stem}"
    folder = flags.output_dir or f"sweeps/{name}"
    with stop_requests() as stop, contextlib.ExitStack() as stack:
        executor: Executor | None = None
        if _is_pod(flags):
            hosts = flags.coordinator, flags.num_processes, flags.process_id
            setup = Setup(flags.config, *hosts, shlex.join(_command(flags, folder)))
            executor = stack.enter_context(Pod(setup, stop))
        elif flags.executor == "local":
            executor = stack.enter_context(LocalExecutor(flags.workers, flags.config))
        _sweep(flags, name, folder, executor)


def _sweep(flags: Any, name: str, folder: str, executor: Executor | None) -> None:
    gc.disable()  # As `train` does, since what is imported lives to the end.
    import jax

    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the trials.

    from ginrail.parallel.messages import warn
    from ginrail.parallel.plugins import idle_accelerator
    from ginrail.sweeps.display import describe_ranking
    from ginrail.sweeps.experiment import Experiment
    from ginrail.sweeps.search.reading import read_space
    from ginrail.sweeps.sweep import sweep
    from ginrail.sweeps.workers.slurm import SlurmExecutor

    gc.freeze()
    gc.enable()

    space, profile = read_space(flags.sweep), profiled_steps(flags.profile)
    if flags.executor == "local" and (warning := idle_accelerator(os.environ)):
        warn(warning)
    if isinstance(executor, Pod) and not executor.leads():
        return
    results, ranks = sweep(
        Experiment(space, flags.config, flags.gin_param, flags.data),
        folder,
        executor or SlurmExecutor(folder, space.slurm),
        workers=flags.workers,
        trials=flags.trials,
        storage_url=flags.storage,
        study_name=name,
        # With PostgreSQL, sweeps on several machines may share the folder; but not Slurm's lease.
        is_shared=bool(flags.storage) and flags.executor == "local",
        accept_changes=flags.accept_changes,
        profile=profile,
        command=_command(flags, folder),
    )
    states = [result.state for result in results]
    cut = "paused" if space.population else "pruned"
    counts = {state: states.count(state) for state in ("complete", cut, "failed")}
    steps = sum(max(0, result.steps - result.after) for result in results)
    if flags.json:
        result = {space.metric: ranks[0].mean, **counts, "steps": steps}
        print(json.dumps(result | {"ranking": list(map(dataclasses.asdict, ranks))}))
        return
    counted = ", ".join(f"{n} {state}" for state, n in counts.items())
    print(f"{describe_ranking(ranks, space.metric)}\n\nTrials: {counted}, in {steps:,} steps.")
    print(f"To train the best: train --config={shlex.quote(f'{folder}/best.gin')}")
