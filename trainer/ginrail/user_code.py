"""Errors from the user's own code, told in a few lines."""

import contextlib
import os
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from ginrail.errors import Stop, UsageError, first_line

_LIBRARIES = (sysconfig.get_path("stdlib"), "<")
_PACKAGES = {"site-packages", "dist-packages"}
_OURS = ("ginrail", "ginrail_models")


@contextlib.contextmanager
def explained(subject: str, always: bool = True) -> Iterator[None]:
    """Turns any error into a mistake, at the user's innermost line.

    Unless `always`, one that passed through none of their code stays as it is.
    """
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        place = _place_of(error)
        if os.environ.get("GINRAIL_VERBOSE") or not (place or always):
            raise
        reason = error.msg if isinstance(error, SyntaxError) else first_line(error)
        lines = [f"{subject}: {type(error).__name__}: {reason}."]
        lines += [f"  {place}"] if place else []
        lines += [note for note in getattr(error, "__notes__", ()) if "JAX" not in note]
        raise UsageError("\n".join([*lines, "GINRAIL_VERBOSE=1 shows the traceback."])) from error


def is_our_module(name: str) -> bool:
    return name.partition(".")[0] in _OURS


def _place_of(error: Exception) -> str | None:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {(error.text or '').strip()}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
        is_library = file.startswith(_LIBRARIES) or _PACKAGES & set(Path(file).parts)
        if not is_library and not is_our_module(module):
            return f"{file}:{line}: {traceback.FrameSummary(file, line, '').line}"
    return None
