"""The signals that end a job, as a request to save and stop."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ginrail.base.errors import Interrupted

_ALWAYS = signal.SIGTERM, signal.SIGINT
# A program may have its own use for these.
_IF_UNUSED = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
_FROM_KEYBOARD = signal.SIGINT, signal.SIGQUIT
ENDING = *_ALWAYS, *_IF_UNUSED

_requested, _ever_requested = threading.Event(), threading.Event()
_can_abandon, _has_abandoned = threading.Event(), threading.Event()
_deferred = threading.Event()


class _Abandoned(BaseException):
    """Like KeyboardInterrupt, it passes all code that handles errors."""


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that a signal sets, unless it was ignored, as under nohup.

    A second Ctrl-C doesn't wait. Nested blocks share the outermost one's event.
    """
    if threading.current_thread() is not threading.main_thread():
        yield threading.Event()
        return
    with contextlib.ExitStack() as handlers:
        if _request not in map(signal.getsignal, ENDING):
            _install(handlers)
        yield _requested


@contextlib.contextmanager
def abandonable() -> Iterator[None]:
    """For long work that leaves nothing to save. A request to stop ends it at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        try:
            _can_abandon.set()
            abandon_if_asked()
            yield
        finally:
            _can_abandon.clear()
    except _Abandoned:
        _has_abandoned.set()
        raise Interrupted(
            "Stopped by a signal, before any step. Run the same command to go on."
        ) from None


def abandon_if_asked() -> None:
    """A long loop calls it too, since Python drops what a signal raises within a finalizer."""
    if _requested.is_set() and _can_abandon.is_set():
        raise _Abandoned


def defer_request() -> None:
    """One that came too late to stop this work stops the program's next."""
    if _requested.is_set():
        _deferred.set()


def has_abandoned_work() -> bool:
    """Then threads may still be busy, and other hosts may not have stopped."""
    return _has_abandoned.is_set()


def was_ever_signalled() -> bool:
    return _ever_requested.is_set()


def _install(handlers: contextlib.ExitStack) -> None:
    handlers.callback(_requested.clear)
    if _deferred.is_set():
        _deferred.clear()
        _requested.set()
    for number in ENDING:
        previous = signal.getsignal(number)
        if previous == signal.SIG_DFL or (number in _ALWAYS and previous != signal.SIG_IGN):
            signal.signal(number, _request)
            handlers.callback(signal.signal, number, previous or signal.SIG_DFL)


def _request(number: int, frame: Any) -> None:
    if number in _FROM_KEYBOARD and _requested.is_set():
        raise KeyboardInterrupt
    _requested.set()
    _ever_requested.set()
    abandon_if_asked()
    if number in _FROM_KEYBOARD:
        with contextlib.suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")
