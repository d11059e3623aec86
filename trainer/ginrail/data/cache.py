"""Arrays that are costly to make from files: made once, and then mapped into memory."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from etils import epath
from tqdm import tqdm

from ginrail.errors import RunFailure, first_line
from ginrail.paths import cache_folder, is_remote

# Raise it when the same files would give other arrays. Older entries are then made anew.
FORMAT_VERSION = 1

# Adds rows to the array of that name.
Append = Callable[[str, np.ndarray], None]


@dataclass(frozen=True)
class Entry:
    folder: Path
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]
    digest: str


def cached(
    name: Any, version: Any, build: Callable[[Append], dict[str, Any]], within: Entry | None = None
) -> Entry:
    """What `build` appends and returns. A new `version` replaces the entry, and those `within` it.

    Of the processes that ask at once, one builds and the others wait.
    """
    home = (within.folder if within else cache_folder() / "data") / _hash(name)
    folder = home / _hash([FORMAT_VERSION, version])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
                return _opened(folder)
            for outdated in home.glob("*/"):
                shutil.rmtree(outdated, ignore_errors=True)
            try:
                _write(home / "draft", build)
                (home / "draft").rename(folder)
            finally:
                shutil.rmtree(home / "draft", ignore_errors=True)
            return _opened(folder)
    except OSError as error:
        raise RunFailure(
            f"Can't write the data's cache in {home}: {first_line(error)}. "
            "Make room there, or name another folder in GINRAIL_CACHE."
        ) from None


def stamps(found: Iterable[epath.Path]) -> Iterator[Any]:
    """What changes whenever one of the files does."""
    for file in found:
        if is_remote(file):
            yield str(file), file.stat().length, file.stat().mtime
            continue
        with contextlib.suppress(OSError):  # Reading it will say what is wrong.
            stat = Path(file).stat()
            # File times tick coarsely: a write later in the same tick wouldn't show.
            if 0 <= time.time() - stat.st_ctime < 0.02:
                time.sleep(0.02)
            yield str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def progress(doing: str, total: int | None, unit: str) -> tqdm:
    """Silent for a short job, and sparing in a log."""
    pause = 0.2 if sys.stderr.isatty() else 5
    return tqdm(desc=doing, total=total, unit=unit, unit_scale=True, delay=1, mininterval=pause)


def _write(folder: Path, build: Callable[[Append], dict[str, Any]]) -> None:
    folder.mkdir()
    shapes: dict[str, dict[str, Any]] = {}
    opened: dict[str, Any] = {}
    digests: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:

        def append(name: str, rows: np.ndarray) -> None:
            if name not in opened:
                opened[name] = stack.enter_context((folder / name).open("wb"))
                shapes[name] = {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]}
                digests[name] = hashlib.sha256()
            shapes[name]["shape"][0] += len(rows)
            content = rows.tobytes()
            opened[name].write(content)
            digests[name].update(content)

        facts = build(append)
        for file in opened.values():
            file.flush()
            os.fsync(file.fileno())
    digest = _hash([(name, shapes[name], digests[name].hexdigest()) for name in sorted(shapes)])
    index = {"format_version": FORMAT_VERSION, "arrays": shapes, "facts": facts, "digest": digest}
    (folder / "index.json").write_text(json.dumps(index))


def _opened(folder: Path) -> Entry:
    def mapped(name: str, dtype: str, shape: list[int]) -> np.ndarray:
        if not math.prod(shape):
            return np.empty(shape, dtype)
        return np.memmap(folder / name, dtype, "r", shape=tuple(shape))

    index = json.loads((folder / "index.json").read_text())
    arrays = {name: mapped(name, **form) for name, form in index["arrays"].items()}
    return Entry(folder, arrays, index["facts"], index["digest"])


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
