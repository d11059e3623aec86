"""One run in a folder at a time. A killed run holds nothing."""

import contextlib
import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from ginrail.base.errors import RunFailure, UsageError
from ginrail.base.paths import is_remote, write_whole

BEAT_SECONDS = 3.0
MISSED_BEATS = 5
# `is_held` takes the kernel's lock for a moment, so a newcomer tries again after this long.
RETRY_SECONDS = 0.2


class Lock:
    """A lease that is rewritten every few seconds. A newcomer watches it, so no clocks need agree.

    On one machine the kernel's lock spares that wait. It may not reach others, on NFS or Lustre.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._machine = f" on {socket.gethostname()}\n"
        self._owner = f"process {os.getpid()}{self._machine}{uuid.uuid4().hex}\n"
        self._file: int | None = None
        self._lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not _may_be_lease(self.holder()):
                raise UsageError(f"{self._path} isn't ginrail's. Choose another --output_dir.")
            has_kernel_lock = not is_remote(self._path) and self._lock_file(stack)
            seen = self.holder()
            if seen and not (has_kernel_lock and self._machine in seen):
                self._wait_for_lapse(seen)
            self._renew()
            if not has_kernel_lock:
                time.sleep(BEAT_SECONDS / 2)  # Of two that came at once, the later writer stays.
                if not self.is_ours():
                    raise self._refusal()
            stack.enter_context(self._beating())
            yield

    def check(self) -> None:
        if self._lost:
            raise RunFailure(f"Another run has taken over {self._folder}, so this one stops.")

    def is_ours(self) -> bool:
        return self.owner() == self._owner

    def is_held(self) -> bool:
        """It doesn't wait, and so goes by the clock for a holder on another machine or a bucket."""
        if not (lease := self.holder()):
            return False
        if not is_remote(self._path):
            with contextlib.suppress(OSError), Path(self._path).open("rb") as file:
                if not _takes(file.fileno(), fcntl.LOCK_SH):
                    return True
                if self._machine in lease:
                    return False
        with contextlib.suppress(ValueError):
            return time.time() - float(lease.rpartition("\n")[2]) < BEAT_SECONDS * MISSED_BEATS
        return False

    def holder(self) -> str:
        """The lease: a line with the process and its machine, one with a token, and the time."""
        try:
            return self._path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def owner(self) -> str:
        """The part of the lease that a beat leaves alone."""
        return "".join(self.holder().splitlines(keepends=True)[:2])

    def _lock_file(self, stack: contextlib.ExitStack) -> bool:
        self._file = os.open(Path(self._path), os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, self._file)
        try:
            for pause in (0, RETRY_SECONDS):
                time.sleep(pause)
                if _takes(self._file, fcntl.LOCK_EX):
                    return True
        except OSError:
            return False  # This file system has no locks.
        raise self._refusal()

    def _wait_for_lapse(self, seen: str) -> None:
        for _ in range(MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if self.holder() not in (seen, ""):
                raise self._refusal()

    def _renew(self) -> None:
        lease = f"{self._owner}{time.time():.3f}".encode()
        if self._file is None:
            write_whole(self._path, lease)
            return
        # In place, since the kernel's lock belongs to this very file.
        os.ftruncate(self._file, os.pwrite(self._file, lease, 0))
        os.fsync(self._file)

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        released = threading.Event()
        beating = threading.Thread(target=self._beat, args=[released], daemon=True)
        beating.start()
        try:
            yield
        finally:
            released.set()
            # A bucket that is down mustn't hold up the exit. A file must stay open until then.
            beating.join(BEAT_SECONDS * MISSED_BEATS if self._file is None else None)

    def _beat(self, released: threading.Event) -> None:
        while not self._lost and not released.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # A passing fault costs one beat.
                self._lost = self.owner() not in (self._owner, "")
                if not self._lost:
                    self._renew()
        if not self._lost:
            with contextlib.suppress(Exception):  # Otherwise it lapses.
                self._path.unlink() if self._file is None else os.ftruncate(self._file, 0)

    def _refusal(self) -> UsageError:
        who = self.holder().partition("\n")[0] or "another process"
        return UsageError(
            f"{self._folder} is in use: {who} is training there. "
            "Stop that run, or use another --output_dir."
        )


def _may_be_lease(text: str) -> bool:
    """A crash may have left one empty, cut short or filled with zeros."""
    return "process ".startswith(text.strip("\0")[:8])


def _takes(file: int, kind: int) -> bool:
    """Whether it got the kernel's lock, which lasts until the file is closed."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
