"""What a sweep and its workers tell each other. It imports little, so that they can start early."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from ginrail.base.errors import (
    Diverged,
    Interrupted,
    Stop,
    first_line,
    is_lost_connection,
    is_out_of_memory,
    is_outage,
)

OUT_OF_MEMORY = "out of memory"
# Kept, so that a trial goes on with the config that it began with.
TRIAL_CONFIG, LOG = "trial.gin", "output.log"
# Has the trial save and end. A number has the worker end, and is the sweep's exit status.
STOP = "stop"
STOPPED = "Stopped by a signal, with the trials saved. Run the same command to resume."


class End(NamedTuple):
    """Of a trial, or of a worker."""

    # As `train` exits, with a signal as a negative number.
    status: int
    cause: str = ""
    # Whether the worker exits after it, and whether a pod's sweep does too.
    is_last: bool = False
    ends_pod: bool = False
    # Whether it only follows from the end of another host.
    is_echo: bool = False
    # Whether a disk or a server failed, which may pass.
    is_outage: bool = False

    @property
    def is_crash(self) -> bool:
        return self.status not in (0, Diverged.exit_status, Interrupted.exit_status)

    @classmethod
    def of_error(cls, status: int, error: Exception) -> "End":
        cause = str(error).partition("\n")[0]
        if is_out_of_memory(error):
            cause = OUT_OF_MEMORY
        elif isinstance(error, Diverged):
            cause = f"diverged: {cause.partition(': ')[2] or cause}"
        elif not isinstance(error, Stop):
            cause = f"{type(error).__name__}: {first_line(error)}"
        return cls(
            status, cause[:300], is_echo=is_lost_connection(error), is_outage=is_outage(error)
        )

    @classmethod
    def of_death(cls, status: int, log: bytes) -> "End":
        """A process that died with no word of why has the last line of its log."""
        if status == -signal.SIGTERM:
            return AGAIN._replace(is_last=True)
        if status < 0:
            perhaps = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            cause = f"killed by {signal.Signals(-status).name}{perhaps}"
        else:
            lines = log[-20_000:].decode(errors="replace").strip().splitlines()
            cause = lines[-1][:300] if lines else f"exit status {status}"
        # JAX aborts a host that has lost the others.
        return cls(status, cause, is_last=True, is_echo=status == -signal.SIGABRT)


# The trial is not to blame, and is to be started again.
AGAIN = End(Interrupted.exit_status)


def blamed(ends: Sequence[End | None]) -> End:
    """Of all hosts' ends, the one that caused the others. A host that has none was lost."""
    if len(ends) == 1:
        return ends[0] or AGAIN
    if not all(ends) or any(x and x.status == AGAIN.status for x in ends):
        return AGAIN
    own = [x for x in ends if x and not x.is_echo]
    return max(own, key=lambda x: x.is_crash, default=AGAIN)


class Setup(NamedTuple):
    """A worker's first message."""

    # It imports their modules before it starts JAX, as `train` does.
    configs: Sequence[str]
    # As the flags of these names.
    coordinator: str | None = None
    num_processes: int | None = 1
    process_id: int | None = None
    # What all hosts must have alike.
    command: str = ""
    # How the worker before it ended.
    last: End | None = None
    log: str | None = None


class Ready(NamedTuple):
    is_primary: bool
    # Each host's `Setup.last`.
    ends: list[End | None]


class Request(NamedTuple):
    """To train the config in a trial's folder."""

    folder: str
    accept_changes: bool = False
    profile: tuple[int, int] | None = None
    # On the worker's disk.
    log: str | None = None
    # In a population: the checkpoint that it branches from, and the step at which it pauses.
    origin: str | None = None
    until: int | None = None
