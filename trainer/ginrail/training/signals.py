"""SIGTERM and Ctrl-C, as a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that a signal sets. A second Ctrl-C doesn't wait."""
    requested = threading.Event()

    def request(number: int, frame: Any) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        if number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, request) or signal.SIG_DFL
                handlers.callback(signal.signal, number, previous)
        yield requested
