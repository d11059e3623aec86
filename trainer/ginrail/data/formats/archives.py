"""The files in a zip or tar archive, unpacked once into the cache."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from etils import epath

from ginrail.base.errors import UsageError, first_line
from ginrail.data.formats import cache, compression
from ginrail.data.loading.stored_arrays import StoredArray

_NAME = re.compile(r".*\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)", re.IGNORECASE)


@dataclass(frozen=True)
class Member:
    """Stands for a path, as if its archive were a folder. Nothing is written under its name."""

    path: epath.Path
    content: StoredArray = field(compare=False, repr=False)
    stamp: Any = field(compare=False)

    def __getattr__(self, name: str) -> Any:
        if name not in ("name", "suffix", "parent", "parts"):
            raise AttributeError(name)
        return getattr(self.path, name)

    def __str__(self) -> str:
        return str(self.path)

    def open(self, mode: str) -> Any:
        return io.BufferedReader(_Reader(self.content))


class _Reader(io.RawIOBase):
    def __init__(self, content: StoredArray) -> None:
        self._content, self._place = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, len(self._content))[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        (found,) = self._content.read([(self._place, self._place + min(len(buffer), 2**24))])
        buffer[: len(found)] = found.data
        self._place += len(found)
        return len(found)


def is_archive(file: epath.Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def members(archive: epath.Path) -> list[Member]:
    """Its files, in order of name."""

    def build(draft: cache.Draft) -> None:
        spans = draft.facts["spans"] = {}
        draft.append("content", np.empty(0, np.uint8))
        for name, block in _unpacked(archive):
            if not block:
                spans[name] = [draft.length("content")] * 2
            draft.append("content", np.frombuffer(block, np.uint8))
            spans[name][1] += len(block)

    entry = cache.cached(("archive", str(archive)), cache.stamps([archive]), build)
    found = []
    for name, (start, stop) in entry.facts["spans"].items():
        path = archive.joinpath(*(x for x in re.split(r"[/\\]", name) if x not in ("", ".", "..")))
        stamp = str(path), stop - start, entry.digest
        found.append(Member(path, entry.arrays["content"][start:stop], stamp))
    return sorted(found, key=lambda member: member.parts)


def _unpacked(archive: epath.Path) -> Iterator[tuple[str, bytes]]:
    """Each file's name with its blocks. An empty block marks the start of a file."""
    contents = _zip if archive.suffix.lower() == ".zip" else _tar
    with compression.as_stored(archive) as stored:
        size, expanded = archive.stat().length, 0
        for name, length, opened in contents(archive, stored):
            # Neither library reads more than the length that is declared.
            compression.require_expansion(archive, expanded := expanded + length, size)
            yield name, b""
            while block := opened.read(compression.BLOCK_BYTES):
                yield name, block


def _zip(archive: epath.Path, stored: Any) -> Iterator[tuple[str, int, Any]]:
    with zipfile.ZipFile(stored) as opened:
        for item in opened.infolist():
            try:
                if not item.is_dir():
                    yield item.filename, item.file_size, opened.open(item)
            except RuntimeError as error:  # A password, or a method that Python lacks.
                raise UsageError(
                    f"Can't read {item.filename} in {archive}: {first_line(error)[-60:]}. "
                    "Unpack it yourself."
                ) from None


def _tar(archive: epath.Path, stored: Any) -> Iterator[tuple[str, int, Any]]:
    with tarfile.open(fileobj=compression.decompressing(archive, stored), mode="r|") as opened:
        for item in opened:
            if item.isfile():
                yield item.name, item.size, opened.extractfile(item)
            elif not item.isdir() and not item.name.rpartition("/")[2].startswith("."):
                raise UsageError(f"{archive} has a link, {item.name}. Unpack it yourself.")
        _require_end(archive, opened.fileobj, stored)


def _require_end(archive: epath.Path, rest: Any, stored: Any) -> None:
    """tarfile takes a missing or damaged header for the end, and stops before gzip's checksum.
    After the true end come zeros, and nothing else."""
    zeros = 0
    while (block := rest.read(compression.BLOCK_BYTES)) and not block.strip(b"\0"):
        zeros += len(block)
        compression.require_expansion(archive, zeros, stored.tell())
    if block or not zeros:
        raise UsageError(
            f"{archive} is truncated or damaged, or is several archives joined. Fetch it again, "
            "or unpack it yourself."
        )
