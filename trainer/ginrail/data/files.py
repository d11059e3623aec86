"""Finding and reading the user's files."""

import sysconfig
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from ginrail.errors import UsageError, did_you_mean
from ginrail.paths import as_path, is_remote


def files_at(path: str) -> list[epath.Path]:
    """The file, or all files under the folder but the hidden ones, in order of name."""
    root = as_path(path)
    if not root.exists():
        beside = [p.name for p in root.parent.iterdir()] if root.parent.is_dir() else []
        hint = did_you_mean(root.name, beside) or " Give --data a file, a folder or tfds:NAME."
        raise UsageError(f"The data {root} doesn't exist.{hint}")
    files = list(_walk(root))
    if not files:
        raise UsageError(f"The folder {root} has no files. Give --data one that has.")
    return files


def standard_library() -> list[epath.Path]:
    """The top-level modules of the running Python: some 4.5 MB that every machine has."""
    return sorted(as_path(sysconfig.get_path("stdlib")).glob("*.py"))


def read_joined(files: Sequence[epath.Path]) -> np.ndarray:
    """The files' bytes in a row, with a line break between files that lack one."""
    try:
        if len(files) == 1 and not is_remote(files[0]) and files[0].stat().length:
            return np.memmap(files[0], np.uint8, "r")
        joined = bytearray()
        for file in files:
            if joined and not joined.endswith(b"\n"):
                joined += b"\n"
            joined += file.read_bytes()
    except OSError as error:
        raise UsageError(f"Can't read the data: {error}. Check its permissions.") from None
    return np.frombuffer(joined, np.uint8)


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if not entry.name.startswith("."):
            yield from _walk(entry)
