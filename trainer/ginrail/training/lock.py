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

from ginrail.errors import RunFailure, UsageError
from ginrail.paths import is_remote, write_whole

BEAT_SECONDS = 3.0
MISSED_BEATS = 5


class Lock:
    """The kernel's lock on a file, or a lease where there is none, as in a bucket.

    A lease is rewritten every few seconds. A newcomer watches it, so no clocks need agree.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._owner = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"
        self._lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if is_remote(self._path) or not self._lock_file(stack):
                stack.enter_context(self._lease())
            yield

    def check(self) -> None:
        if self._lost:
            raise RunFailure(f"Another run has taken over {self._folder}, so this one stops.")

    def holder(self) -> str:
        try:
            return self._path.read_text()
        except FileNotFoundError:
            return ""

    def _lock_file(self, stack: contextlib.ExitStack) -> bool:
        file = stack.enter_context(Path(self._path).open("a+b", buffering=0))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._refusal() from None
        except OSError:
            return False  # This file system has no locks.
        file.truncate(0)
        file.write(self._owner.encode())
        return True

    @contextlib.contextmanager
    def _lease(self) -> Iterator[None]:
        if seen := self.holder():
            for _ in range(MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if self.holder() not in (seen, ""):
                    raise self._refusal()
        write_whole(self._path, self._owner.encode())
        time.sleep(BEAT_SECONDS / 2)  # Of two that came at once, the later writer stays.
        if self.holder() != self._owner:
            raise self._refusal()
        released = threading.Event()
        beating = threading.Thread(target=self._beat, args=[released], daemon=True)
        beating.start()
        try:
            yield
        finally:
            released.set()
            beating.join(BEAT_SECONDS * MISSED_BEATS)
            if not self._lost:
                with contextlib.suppress(OSError):
                    self._path.unlink()

    def _beat(self, released: threading.Event) -> None:
        while not self._lost and not released.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # A passing network fault costs one beat.
                holder = self.holder()
                self._lost = bool(holder) and not holder.startswith(self._owner)
                if not self._lost:
                    write_whole(self._path, f"{self._owner}{time.time()}".encode())

    def _refusal(self) -> UsageError:
        who = self.holder().partition("\n")[0] or "another process"
        return UsageError(
            f"{self._folder} is in use: {who} is training there. "
            "Stop that run, or use another --output_dir."
        )
