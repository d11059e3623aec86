"""Functions as Slurm jobs, through submitit."""

import contextlib
import math
import re
import shutil
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit
import yaml

from ginrail.base.errors import RunFailure, UsageError, first_line
from ginrail.base.paths import as_path, write_whole
from ginrail.base.signals import abandon_if_asked, stop_requests

# A job ends once its command's lease hasn't changed for so long. NFS can cache a file for a minute.
LEASE_SECONDS = 90
POLL_SECONDS = 3
# The most that a job is warned before its time limit, which is the time that it has to save.
WARNING_SECONDS = 120

# The ends that are the job's own fault.
FAILED = {"FAILED", "OUT_OF_MEMORY"}
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}
_ENDED |= {*FAILED, ""}


class OptionsLoader(yaml.SafeLoader):
    """It leaves 4:00:00 as written. To YAML that is 14,400, which Slurm would take for minutes."""

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        return node.value if ":" in node.value else super().construct_yaml_int(node)


OptionsLoader.add_constructor("tag:yaml.org,2002:int", OptionsLoader.construct_yaml_int)


class Slurm:
    """It keeps its files in `slurm` within the folder."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        if not shutil.which("sbatch"):
            raise UsageError("--executor=slurm needs sbatch. Run the command on a login node.")
        if {"%", "\\", "\n"} & set(str(folder)):
            raise UsageError(
                f"Slurm would take {folder} for a pattern of file names. Work in a folder "
                "with no %, backslash or line break."
            )
        self.folder = folder / "slurm"
        self._lease, self._owner = self.folder / "lease", uuid.uuid4().hex
        self._renewed, self._queue = -float("inf"), _Queue()
        self._executor = submitit.SlurmExecutor(self.folder, max_pickle_size_gb=math.inf)
        options = {"job_name": "ginrail", "time": 60, **options}
        warning = _warning_seconds(options["time"])
        try:
            self._executor.update_parameters(**{"signal_delay_s": warning, **options})
        except ValueError as error:
            raise UsageError(f"The options in `slurm` are wrong: {first_line(error)}.") from None

    def submit(self, noted: Path, function: Callable[..., Any], *arguments: Any) -> "SlurmJob":
        """The function's last argument is a `Lease`. The job's number is `noted` in that file."""
        self.keep_alive()
        if noted.exists():
            # A killed command may have left it.
            _cancel_and_wait(noted.read_text(), self.folder.resolve())
        try:
            job = self._executor.submit(function, *arguments, Lease(self._lease, self._owner))
        except RuntimeError as error:
            raise RunFailure(f"Slurm refused a job: {first_line(error)}. Check `slurm`.") from None
        write_whole(as_path(noted), job.job_id.encode())
        return SlurmJob(job, self._queue)

    def keep_alive(self) -> None:
        if time.monotonic() - self._renewed > POLL_SECONDS:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(as_path(self._lease), f"{self._owner} {time.time()}".encode())
            self._renewed = time.monotonic()


class _Queue:
    """The jobs' states, from one squeue for all. submitit's sacct needs an accounting database."""

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._asked = time.monotonic()

    def add(self, job: str) -> None:
        self._states[job] = "PENDING"

    def state_of(self, job: str) -> str:
        if self._states[job] not in _ENDED and time.monotonic() - self._asked >= POLL_SECONDS:
            self._states |= _states_of([k for k, x in self._states.items() if x not in _ENDED])
            self._asked = time.monotonic()
        return self._states[job]


class SlurmJob:
    def __init__(self, job: Any, queue: _Queue) -> None:
        self._job, self._queue, self.number = job, queue, job.job_id
        queue.add(job.job_id)

    @property
    def log(self) -> Path:
        return self._job.paths.stderr

    def end(self) -> str | None:
        """Its state, once it has ended."""
        state = self._queue.state_of(self.number)
        return state if state in _ENDED else None

    def results(self) -> list[Any]:
        """What its function returned in each task, if it has in all."""
        if self.end() in ("COMPLETED", ""):
            tasks = [self._job.task(number) for number in range(self._job.num_tasks)]
            if all(task.paths.result_pickle.exists() for task in tasks):
                with contextlib.suppress(RuntimeError):
                    return [task.result() for task in tasks]
        return []

    def stop(self) -> None:
        _ask("scancel", self.number)


class Lease:
    """Tells a job whether the command that submitted it is still there."""

    def __init__(self, file: Path, owner: str) -> None:
        self._file, self._owner, self._seen, self._seen_at = file, owner, "", -math.inf

    def holds(self) -> bool:
        with contextlib.suppress(OSError):
            if (now := self._file.read_text()) != self._seen:
                self._seen, self._seen_at = now, time.monotonic()
        is_fresh = time.monotonic() - self._seen_at <= LEASE_SECONDS
        return is_fresh and self._seen.startswith(self._owner)


@contextlib.contextmanager
def warnings() -> Iterator[threading.Event]:
    """On the node: `stop_requests`, with the SIGUSR2 before the time limit among them.

    submitit's own handler would end the process at once.
    """

    def heed(*_: Any) -> None:
        signalled.set()
        abandon_if_asked()

    with stop_requests() as signalled, contextlib.ExitStack() as stack:
        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        stack.callback(signal.signal, warning, signal.signal(warning, heed))
        yield signalled


def fewest_cores(partition: str | None) -> int:
    """That a node has. Without an answer it is one, which any can give."""
    command = ["sinfo", "-h", "-e", "-o", "%c", *(["-p", str(partition)] if partition else [])]
    listed = _ask(*command).stdout if shutil.which("sinfo") else ""
    return min(map(int, re.findall(r"\d+", listed)), default=1)


def _warning_seconds(limit: int | str) -> int:
    """A quarter of a short limit, or the warning would come before the first step."""
    short = re.fullmatch(r"(?:0+:(?=\d+:))?(\d+)(?::(\d+))?", str(limit))  # M, M:S or 0:M:S.
    seconds = 60 * int(short[1]) + int(short[2] or 0) if short else 0
    return min(WARNING_SECONDS, seconds // 4) or WARNING_SECONDS


def _states_of(jobs: Sequence[str]) -> dict[str, str]:
    """A job's is empty once Slurm has forgotten it."""
    asked = _ask("squeue", "-h", "-t", "all", "-o", "%i %T", "-j", ",".join(jobs))
    is_unknown = asked.returncode and "Invalid job id" not in asked.stderr
    listed = dict(re.findall(r"(\S+) (\S+)", asked.stdout))
    return {job: "UNKNOWN" if is_unknown else listed.get(job, "") for job in jobs}


def _cancel_and_wait(job: str, logs: Path) -> None:
    """Only if it writes to this command's folder, since Slurm reuses its numbers."""
    if f"={logs}/" in _ask("scontrol", "show", "job", job).stdout:
        _ask("scancel", job)
        while _states_of([job])[job] not in _ENDED:
            time.sleep(1)


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)
