"""Each trial on all hosts. Their workers join as `train` does, and host 0's sweep leads them.

The sweeps themselves aren't joined, so they outlive a crash, and start workers that join anew.
"""

import math
import threading
import time
from typing import Any, Self

from ginrail.base.errors import Interrupted, RunFailure, Stop, UsageError
from ginrail.sweeps.workers.interface import Job
from ginrail.sweeps.workers.messages import STOPPED, End, Ready, Request, Setup, blamed
from ginrail.sweeps.workers.process import LocalJob, Worker

# Twice what JAX takes to notice a lost host.
REJOIN_SECONDS = 60
POLL_SECONDS = 0.1


class Pod:
    def __init__(self, setup: Setup, stop: threading.Event) -> None:
        self._setup, self._stop = setup, stop

    def __enter__(self) -> Self:
        self._worker = Worker(self._setup)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        status = error.exit_status if isinstance(error, Stop) else int(error is not None)
        Worker.close_all([self._worker], status)

    def leads(self) -> bool:
        """Joins the hosts. On any but host 0, it returns only when the sweep has finished."""
        ready, is_stopping = self._joined(), False
        while not ready.is_primary:
            if self._stop.is_set() and not is_stopping:
                self._worker.terminate()
                is_stopping = True
            if not (end := self._worker.end()):
                time.sleep(POLL_SECONDS)
            elif end.ends_pod and end.status == 0:
                return False
            else:
                self._settled(end)
        return True

    def start(self, request: Request, worker: int) -> Job:
        return LocalJob(self._worker, request, self._settled)

    def wait(self, seconds: float) -> None:
        Worker.wait_for([self._worker], seconds)

    def _settled(self, end: End) -> End:
        if end.ends_pod:
            raise _error_for(end)
        if not end.is_last:
            return end
        self._worker = Worker(self._setup._replace(last=end))
        ends = self._joined(end).ends
        return blamed(ends) if end.is_crash else end

    def _joined(self, last: End | None = None) -> Ready:
        """After the `last` worker's end, a new one may first meet the remains of the others."""
        deadline = time.monotonic() + REJOIN_SECONDS if last else math.inf
        while not self._stop.is_set():
            end = self._worker.end()
            if self._worker.ready:
                return self._worker.ready
            if end and not last:
                raise _error_for(end)
            if time.monotonic() > deadline:
                raise RunFailure(
                    "Lost contact with another host. Its output may say why. To resume, run the "
                    "same command on all hosts."
                )
            if end:
                self._worker = Worker(self._setup._replace(last=last))
            self._worker.set_up()
            time.sleep(POLL_SECONDS)
        raise Interrupted(STOPPED)


def _error_for(end: End) -> Stop:
    if end.status == Interrupted.exit_status:
        return Interrupted(STOPPED)
    kind = UsageError if end.status == UsageError.exit_status else RunFailure
    return kind(end.cause or "Host 0 stopped the sweep. Its output says why.")
