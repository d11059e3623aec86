"""A worker's process and its present trial, as the sweep sees them."""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ginrail.base.paths import as_path, is_remote, write_whole
from ginrail.sweeps.workers.messages import AGAIN, LOG, STOP, End, Ready, Request, Setup

EXIT_SECONDS = 30


class Share(NamedTuple):
    cores: Sequence[int] = ()
    environment: Mapping[str, str] = {}


class Worker:
    """The process of `cli/worker.py`. It ends with this one, which holds its pipe open."""

    def __init__(self, setup: Setup, share: Share | None = None) -> None:
        share, (self._pipe, theirs) = share or Share(), multiprocessing.Pipe()
        arguments = str(theirs.fileno()), json.dumps(share.cores)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "ginrail.cli.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=os.environ | dict(share.environment),
                # Ctrl-C is for the sweep, which passes it on.
                start_new_session=True,
            )
        self._setup: Setup | None = setup
        self._end: End | None = None
        self._log: str | None = None
        self._killed_at: float | None = None
        self._is_busy = False
        self.ready: Ready | None = None
        self.trials = 0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def set_up(self, log: str | None = None) -> None:
        """Until then it only imports, and leaves the accelerators alone."""
        if self._setup:
            self.send(self._setup._replace(log=log))
        self._setup = None

    def begin(self, request: Request) -> None:
        self.set_up(request.log)
        self.send(request)
        self._log, self._is_busy = request.log, True
        self.trials += 1

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `end` tells of its death.
            self._pipe.send(message)

    def terminate(self) -> None:
        self._process.terminate()

    def end(self) -> End | None:
        """That of its trial, once; or its own, when it has exited."""
        status = self._process.poll()
        self._receive()
        if (end := self._end) and not end.is_last:
            self._end, self._is_busy = None, False
            return end
        if status is None:
            return None
        if end:
            return end
        if status == -signal.SIGKILL:
            # If all of the sweep is being killed, the trial isn't to blame.
            self._killed_at = self._killed_at or time.monotonic()
            if time.monotonic() - self._killed_at < 2:
                return None
        return End.of_death(status, Path(self._log).read_bytes() if self._log else b"")

    def _receive(self) -> None:
        try:
            while not self._end and not self._pipe.closed and self._pipe.poll():
                if isinstance(message := self._pipe.recv(), Ready):
                    self.ready = message
                else:
                    self._end = message
        except (EOFError, OSError):
            self._pipe.close()

    @staticmethod
    def wait_for(workers: Iterable["Worker"], seconds: float) -> None:
        pipes = [x._pipe for x in workers if x._is_busy and not x._end and not x._pipe.closed]
        multiprocessing.connection.wait(pipes, seconds)

    @staticmethod
    def close_all(workers: Sequence["Worker"], status: int = 0) -> None:
        """Those that are idle end in good order, and tell other hosts the sweep's `status`."""
        idle = [x for x in workers if x.ready and not x._is_busy]
        try:
            for worker in idle:
                worker.send(status)
            for worker in idle:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker._process.wait(EXIT_SECONDS)
        finally:
            for worker in workers:
                worker._process.kill()
                worker._process.wait()
                worker._pipe.close()


class LocalJob:
    """`settled` has the last word on how the trial has ended."""

    def __init__(
        self, worker: Worker, request: Request, settled: Callable[[End], End] = lambda end: end
    ) -> None:
        self._worker, self._settled = worker, settled
        self._end: End | None = None
        self._stored = self._log = as_path(request.folder) / LOG
        if is_remote(self._stored):  # An object can't be appended to.
            self._scratch = tempfile.TemporaryDirectory()
            self._log = as_path(self._scratch.name) / LOG
            if self._stored.exists():
                self._log.write_bytes(self._stored.read_bytes())
        Path(self._log).touch()
        worker.begin(request._replace(log=str(self._log)))

    def end(self) -> End | None:
        if self._end is None and (end := self._worker.end()):
            self._end = end
            if is_remote(self._stored):
                with self._scratch:
                    write_whole(self._stored, self._log.read_bytes())
            end = self._settled(end)
            # An earlier trial may have left the cause behind, so only a new worker's word counts.
            self._end = AGAIN if end.is_crash and self._worker.trials > 1 else end
        return self._end

    def stop(self) -> None:
        self._worker.send(STOP)
