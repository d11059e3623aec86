"""The tasks of `ginrail prepare` as Slurm jobs, each of which uses all its cores."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ginrail.base import signals
from ginrail.base.errors import Interrupted, RunFailure
from ginrail.base.slurm import FAILED, Lease, Slurm, SlurmJob, warnings
from ginrail.data.formats.workspace import Task, on_this_machine

# A job that is ended early is submitted again, until it has so often finished nothing.
_MOST_IN_VAIN = 3


@dataclass(frozen=True)
class OnSlurm:
    """An `Executor`, with at most so many jobs at once."""

    slurm: Slurm
    workers: int

    def __call__(self, tasks: Sequence[Task], size: int) -> Iterator[Any]:
        def submitted(worker: int) -> SlurmJob:
            own = [tasks[n] for n in shares[worker]]
            noted = self.slurm.folder / f"job-{worker}"
            return self.slurm.submit(noted, work_on, own, size * len(own) // len(tasks))

        count = min(self.workers, len(tasks))
        shares = [range(worker, len(tasks), count) for worker in range(count)]
        jobs, results, in_vain = dict[int, SlurmJob](), dict[int, Any](), Counter[int]()
        try:
            jobs.update((worker, submitted(worker)) for worker in range(count))
            for number in range(len(tasks)):
                while number not in results:
                    worker = self._next_to_end(jobs)
                    done = _results_of(job := jobs.pop(worker))
                    results |= zip(shares[worker], done, strict=False)
                    shares[worker] = shares[worker][len(done) :]
                    in_vain[worker] += not done
                    if in_vain[worker] == _MOST_IN_VAIN:
                        raise RunFailure(
                            f"{_MOST_IN_VAIN} Slurm jobs were ended before they had finished "
                            f"anything, the last being {job.number}. Raise the `time` in --slurm."
                        )
                    if shares[worker]:
                        jobs[worker] = submitted(worker)
                yield results.pop(number)
        finally:
            for job in jobs.values():
                job.stop()

    def _next_to_end(self, jobs: dict[int, SlurmJob]) -> int:
        while not (ended := [worker for worker, job in jobs.items() if job.end() is not None]):
            self.slurm.keep_alive()
            time.sleep(0.2)
        return ended[0]


def work_on(tasks: Sequence[Task], size: int, lease: Lease) -> list[Any] | Exception:
    """On the node. The results of those that it finishes before it must stop, or an error."""
    done: list[Any] = []
    try:
        with warnings(), contextlib.suppress(Interrupted), signals.abandonable():
            for result in on_this_machine(tasks, size) if lease.holds() else ():
                done.append(result)
                if not lease.holds():
                    break
    except Exception as error:
        return error
    return done


def _results_of(job: SlurmJob) -> list[Any]:
    if isinstance(result := next(iter(job.results()), None), Exception):
        raise result
    if result is None and job.end() in FAILED:
        raise RunFailure(
            f"Slurm job {job.number} ended as {job.end()}: see {job.log}. Run the same command to "
            "go on, if need be with more `mem` in --slurm."
        )
    return result or []
