"""Standard streams that pass on no command to the terminal, and whose failure can't end a command:
closed, full, or a pipe with no reader."""

import contextlib
import io
import os
import re
import select
import sys
from typing import Any

from ginrail.base.signals import was_ever_signalled

# Libraries colour their messages. Without the colours, those still read well.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# All but tab and line breaks.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# How a progress bar goes back to its line, and to the start of that.
_OF_A_BAR = re.compile(r"(\x1b\[A)+\Z|\r?")


def protect(results_too: bool) -> None:
    """Messages that can't be written are dropped, and so are results if they are also stored."""
    # The next file to be opened would take a closed stream's number, and get libraries' logs.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stderr = _text(_Lossy(2), sys.stderr)
    sys.stdout = _text(_Lossy(1) if results_too else io.FileIO(1, "w", closefd=False), sys.stdout)


def printable(sample: str) -> str:
    """A young model draws bytes that would command the terminal."""
    return _CONTROL.sub("\ufffd", sample).replace("\r", "\ufffd")


def _text(raw: Any, old: Any) -> io.TextIOWrapper:
    encoding = old.encoding if old else "utf-8"
    return _Harmless(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)


class _Harmless(io.TextIOWrapper):
    """Labels, columns and files' names reach it in many messages, and may hold escape codes."""

    def write(self, text: str) -> int:
        start = bar.end() if (bar := _OF_A_BAR.match(text)) else 0
        rest = _CONTROL.sub(lambda x: ascii(x[0])[1:-1], _COLOUR.sub("", text[start:]))
        super().write(text[:start] + rest)
        return len(text)


class _Lossy(io.FileIO):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)

    def write(self, content: Any) -> int:
        with contextlib.suppress(OSError):
            # A reader that has paused, as `less` does, pauses the run until a signal comes.
            while not select.select([], [self], [], 0.1)[1]:
                if was_ever_signalled():
                    return len(content)
            return os.write(self.fileno(), content[: select.PIPE_BUF])
        return len(content)
