"""Arrays that are costly to make from files: made once, and checked whenever they are read."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from tqdm import tqdm

from ginrail.base.errors import RunFailure, first_line
from ginrail.base.paths import cache_folder, is_remote
from ginrail.base.signals import abandon_if_asked
from ginrail.data.formats import workspace
from ginrail.data.formats.listing import stamp_of
from ginrail.data.loading import checksums, stored_arrays
from ginrail.data.loading.stored_arrays import Descriptor, Segment, StoredArray

# Raise it when the same files would give other arrays. Older entries are then made anew.
FORMAT_VERSION = 7

_UNUSABLE = ValueError, KeyError, RunFailure


@dataclass(frozen=True)
class Entry:
    """Arrays in the cache, with the facts and the warnings that making them gave."""

    # A Path, or in a workspace perhaps a bucket's.
    folder: Any
    arrays: dict[str, StoredArray]
    facts: dict[str, Any]
    notes: list[str]
    digest: str

    def loaded(self, *but: str) -> dict[str, Any]:
        """Its arrays in memory, but for those that are named."""
        return {name: x if name in but else np.asarray(x) for name, x in self.arrays.items()}


class Draft:
    """An entry in the making. In a bucket, whose files can't be added to, it can't be resumed."""

    def __init__(self, folder: Any, stack: contextlib.ExitStack) -> None:
        self._folder, self._stack, self._done = folder, stack, 0
        self._forms: dict[str, dict[str, Any]] = {}
        self._writers: dict[str, checksums.Writer] = {}
        self._digests: dict[str, Any] = {}
        # They are saved with each step, so they mustn't grow with the steps.
        self.facts: dict[str, Any] = {}
        self._is_local, self._notes = not is_remote(folder), io.BytesIO()
        if self._is_local:
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
                self._restore(json.loads((folder / "progress.json").read_text()))
            self._notes = stack.enter_context((folder / "notes").open("a+b"))

    def append(self, name: str, rows: np.ndarray) -> None:
        abandon_if_asked()
        if name not in self._writers:
            self._writers[name] = self._writer(name, "wb")
            self._forms[name] = {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]}
            self._digests[name] = hashlib.sha256()
        self._forms[name]["shape"][0] += len(rows)
        content = rows.tobytes()
        self._writers[name].write(content)
        self._digests[name].update(content)

    def length(self, name: str) -> int:
        return self._forms[name]["shape"][0] if name in self._forms else 0

    def take_notes(self, notes: list[str]) -> None:
        """Moves these warnings into the entry, so that later starts show them too."""
        self._notes.writelines(f"{note}\0".encode(errors="backslashreplace") for note in notes)
        self._notes.flush()
        notes.clear()

    def steps(self, items: Iterable[Any], work: Callable[[Any], Any] = iter) -> Iterator[Any]:
        """Yields `work`'s result for each item, and saves the draft after each. A build that was
        killed skips the items that it had finished."""
        for result in work(itertools.islice(items, self._done, None)):
            yield result
            self._done += 1
            if self._is_local:
                self._save()

    def finish(self) -> None:
        for writer in self._writers.values():
            writer.finish()
            if self._is_local:
                writer.file.flush()
                os.fsync(writer.file.fileno())
            writer.file.close()
        self._notes.seek(0)
        notes = self._notes.read().decode(errors="replace").split("\0")
        index = {
            "format_version": FORMAT_VERSION,
            "arrays": self._forms,
            "facts": self.facts,
            "notes": list(dict.fromkeys(filter(None, notes))),
            "digest": digest_of(self._forms, {k: x.hexdigest() for k, x in self._digests.items()}),
        }
        (self._folder / "index.json").write_text(json.dumps(index))

    def _save(self) -> None:
        written = {}
        for name, writer in self._writers.items():
            writer.file.flush()
            written[name] = writer.file.tell(), self._digests[name].hexdigest()
        saved = {"done": self._done, "forms": self._forms, "written": written}
        (self._folder / "progress").write_text(json.dumps(saved | {"facts": self.facts}))
        (self._folder / "progress").replace(self._folder / "progress.json")

    def _writer(self, name: str, mode: str) -> checksums.Writer:
        path = self._folder / name
        file = path.open(mode, 2**18) if self._is_local else path.open(mode)
        self._stack.enter_context(file)
        return checksums.Writer(file, _seed(self._folder, name))

    def _restore(self, saved: dict[str, Any]) -> None:
        """Steps aren't synced to the disk, so their digests are checked instead."""
        writers, digests = {}, {}
        for name, (size, expected) in saved["written"].items():
            writers[name], digests[name] = self._writer(name, "r+b"), hashlib.sha256()
            writers[name].file.truncate(size)
            for block in writers[name].resumed():
                digests[name].update(block)
            if digests[name].hexdigest() != expected:
                return
        self._done, self._forms, self.facts = saved["done"], saved["forms"], saved["facts"]
        self._writers, self._digests = writers, digests


Build = Callable[[Draft], None]


def found(name: Any, version: Any, within: Entry | None = None) -> Entry | None:
    """The entry, if it is there and sound. It takes no lock, which a read-only cache can't give."""
    try:
        return _opened(_folder_of(name, version, within))
    except (OSError, *_UNUSABLE):
        return None


def cached(name: Any, version: Any, build: Build, within: Entry | None = None) -> Entry:
    """What `build` puts in a draft. A new `version` replaces the entry, and those `within` it.

    Of the processes that ask at once, one builds and the others wait.
    """
    if entry := found(name, version, within):
        return entry
    home = (folder := _folder_of(name, version, within)).parent
    if is_remote(folder):  # There, an entry is whole once it has its index.
        _write(folder, build)
        return _opened(folder)
    try:
        if not _is_writable(home) and not workspace.current():
            home = _temporary_cache(cache_folder()) / hash_of([str(home), within and within.digest])
            folder = home / folder.name
            home.mkdir(exist_ok=True)
        with filelock.FileLock(home / "lock"):
            with contextlib.suppress(FileNotFoundError, *_UNUSABLE):
                return _opened(folder)
            draft = home / f"{folder.name}.draft"
            for outdated in set(home.glob("*/")) - {draft}:
                shutil.rmtree(outdated, ignore_errors=True)
            draft.mkdir(exist_ok=True)
            try:
                _write(draft, build)
            except Exception:  # Only an interruption leaves work that is worth going on from.
                shutil.rmtree(draft, ignore_errors=True)
                raise
            draft.rename(folder)
            return _opened(folder)
    except OSError as error:
        if workspace.current():
            raise
        if within and not (within.folder / "index.json").exists():
            raise RunFailure(
                "The data's files changed while they were being read. Run the command again."
            ) from None
        raise RunFailure(
            f"Can't write the data's cache in {home}: {first_line(error)}. "
            "Make room there, or name another folder in GINRAIL_CACHE."
        ) from None


def cached_array(
    name: Any, version: Any, blocks: Callable[[], Iterable[np.ndarray]], within: Entry | None = None
) -> np.ndarray:
    """As `cached`, for one array that comes in blocks of rows."""

    def build(draft: Draft) -> None:
        for rows in blocks():
            draft.append("rows", rows)

    return np.asarray(cached(name, version, build, within).arrays["rows"])


def cached_facts(
    name: Any, version: Any, find: Callable[[], dict[str, Any]], within: Entry | None = None
) -> dict[str, Any]:
    """As `cached`, for what JSON can hold."""
    return cached(name, version, lambda draft: draft.facts.update(find()), within).facts


def digest_of(forms: dict[str, dict[str, Any]], hashes: dict[str, str]) -> str:
    """One digest for some arrays, from each one's type, shape and SHA-256."""
    return hash_of([(name, forms[name], hashes[name]) for name in sorted(forms)])


def hash_of(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def stamps(files: Iterable[Any]) -> list[Any]:
    """What changes whenever one of the files does."""
    return list(filter(None, map(_stamp, files)))


def progress(doing: str, total: int | None, unit: str) -> tqdm:
    """Silent for a short job, and sparing in a log."""
    pause = 0.2 if sys.stderr.isatty() else 5
    scaled = unit in ("B", " tokens")
    return tqdm(desc=doing, total=total, unit=unit, unit_scale=scaled, delay=1, mininterval=pause)


def _stamp(file: Any) -> Any:
    if hasattr(file, "stamp"):  # A file in an archive.
        return file.stamp
    if is_remote(file):
        return stamp_of(file)
    try:
        stat = Path(file).stat()
    except OSError:  # Reading it will say what is wrong.
        return None
    # File times tick coarsely: a write later in the same tick wouldn't show.
    if 0 <= time.time() - stat.st_ctime < 0.02:
        time.sleep(0.02)
    return str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _is_writable(home: Path) -> bool:
    try:
        home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
        (home / "lock").open("ab").close()
    except OSError:
        return False
    return True


@functools.cache
def _temporary_cache(usual: Path) -> Path:
    """The same for all of a user's processes, unless another user has taken its name."""
    folder = Path(tempfile.gettempdir(), f"ginrail-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        folder = Path(tempfile.mkdtemp(prefix="ginrail-cache-"))
    print(
        f"Warning: Can't write in {usual}, so data is cached in {folder}. "
        "GINRAIL_CACHE can name another folder.",
        file=sys.stderr,
    )
    return folder


def _folder_of(name: Any, version: Any, within: Entry | None) -> Any:
    place = workspace.current()
    root = within.folder if within else place.folder if place else cache_folder() / "data"
    home = (root if is_remote(root) else Path(root)) / hash_of(name)
    return home / hash_of([FORMAT_VERSION, version])


def _write(folder: Any, build: Build) -> None:
    with contextlib.ExitStack() as stack:
        build(draft := Draft(folder, stack))
        draft.finish()


def _opened(folder: Any) -> Entry:
    def stored(name: str, dtype: str, shape: list[int]) -> StoredArray:
        # Held open, so that a run outlives the entry. Not in a workspace, which has too many
        # files and sends its entries to other processes.
        path, place = folder / name, workspace.current()
        file = None if place else Descriptor(path)
        segment = Segment(str(path), shape[0], seed=_seed(folder, name), descriptor=file)
        array = stored_arrays.opened([segment], dtype, shape[1:])
        # What this finds is mended at once. Any other damage ends the command that meets it.
        stored_arrays.sample_of(array, 2 if place else 64, 2**14)
        if file:
            return replace(array, remedy=functools.partial(_discard, path, file))
        advice = f"Remove {place and place.folder}, and run the same command again"
        return replace(array, remedy=lambda: advice)

    index = json.loads((folder / "index.json").read_text())
    arrays = {name: stored(name, **form) for name, form in index["arrays"].items()}
    return Entry(folder, arrays, index["facts"], index["notes"], index["digest"])


def _discard(path: Path, damaged: Descriptor) -> str:
    try:
        # Another process may have rebuilt it already.
        if os.path.samestat(path.stat(), os.fstat(damaged.number)):
            (path.parent / "index.json").unlink()
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            return "Name another folder in GINRAIL_CACHE"
    return "Run the same command again, which rebuilds the cache"


def _seed(folder: Path, name: str) -> int:
    return zlib.crc32(f"{folder.parent.name}/{folder.stem}/{name}".encode())
