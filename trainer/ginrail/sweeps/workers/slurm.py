"""Trials as Slurm jobs, each on one node or several."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.base.paths import as_path, is_remote
from ginrail.base.slurm import FAILED, Lease, Slurm, SlurmJob, fewest_cores, warnings
from ginrail.sweeps.workers.interface import Job
from ginrail.sweeps.workers.messages import (
    AGAIN,
    OUT_OF_MEMORY,
    TRIAL_CONFIG,
    End,
    Request,
    Setup,
    blamed,
)
from ginrail.sweeps.workers.process import LocalJob, Worker

# For a task, or for each of its GPUs, unless the sweep file says. Slurm's own default is one.
CORES = 4


class SlurmExecutor(Slurm):
    def __init__(self, folder: str, options: Mapping[str, Any]) -> None:
        if is_remote(folder):
            raise UsageError("With --executor=slurm, --output_dir must be on a shared disk.")
        super().__init__(Path(as_path(folder)), _with_cores(options))

    def start(self, request: Request, worker: int) -> Job:
        return _Trial(self.submit(Path(request.folder, "slurm_job"), run_trial, request))

    def wait(self, seconds: float) -> None:
        self.keep_alive()
        time.sleep(seconds)


def _with_cores(options: Mapping[str, Any]) -> Mapping[str, Any]:
    given = {**options, **(options.get("additional_parameters") or {})}
    given = {name.replace("-", "_"): x for name, x in given.items()}
    if given.keys() & {"cpus_per_task", "cpus_per_gpu", "exclusive"}:
        return options

    def count(name: str) -> int:
        """As in 2, 'a100:2' and 'gpu:a100:2'."""
        found = re.search(r"(?:^|:)(\d+)$", str(given.get(name, "")))
        return int(found[1]) if found else 0

    tasks = count("ntasks_per_node") or 1
    gpus = count("gpus_per_task") or (count("gpus_per_node") or count("gres")) // tasks
    cores = max(1, min(CORES * max(1, gpus), fewest_cores(given.get("partition")) // tasks))
    # In some versions, srun doesn't inherit it.
    for_srun = [f"--cpus-per-task={cores}", *(options.get("srun_args") or ())]
    return {**options, "cpus_per_task": cores, "srun_args": for_srun}


class _Trial:
    def __init__(self, job: SlurmJob) -> None:
        self._job = job

    def end(self) -> End | None:
        if (state := self._job.end()) is None:
            return None
        if ends := self._job.results():
            return blamed(ends)
        failed = f"Slurm job {self._job.number} ended as FAILED."
        return End(1, failed if state == "FAILED" else OUT_OF_MEMORY) if state in FAILED else AGAIN

    def stop(self) -> None:
        self._job.stop()


def run_trial(request: Request, lease: Lease) -> End:
    """In each task of the job. Their workers join as under `srun train`, and save at a signal."""
    is_alone = int(os.environ.get("SLURM_NTASKS", 1)) == 1
    setup = Setup([f"{request.folder}/{TRIAL_CONFIG}"], num_processes=1 if is_alone else None)
    with warnings() as signalled:
        job = LocalJob(worker := Worker(setup), request)
        try:
            while not (end := job.end()) and lease.holds():
                if signalled.is_set():
                    job.stop()
                Worker.wait_for([worker], 0.5)
        finally:
            Worker.close_all([worker])
        # A trial that was still starting, or was killed at the limit, isn't to blame.
        return AGAIN if not end or (signalled.is_set() and end.status < 0) else end
