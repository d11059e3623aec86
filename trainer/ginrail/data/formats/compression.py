"""A file's bytes, decompressed within a limit."""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from ginrail.base.errors import RunFailure, UsageError, first_line, is_outage

# A compressed file may expand to FREE_BYTES, and past that to MAX_RATIO times its size.
# Text expands 3 to 10 times.
FREE_BYTES, MAX_RATIO = 2**27, 250
BLOCK_BYTES = 2**20

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def _zstandard(stored: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stored, "zstd")


CODECS: dict[str, Any] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


@contextlib.contextmanager
def as_stored(file: Any) -> Iterator[Any]:
    """The file, open and not decompressed. A failure to read it becomes a message."""
    damage = EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError
    try:
        with file.open("rb") as stored:
            if stored.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(
                    f"{file} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."
                )
            stored.seek(0)
            yield stored
    except Exception as error:
        if is_outage(error):
            raise RunFailure(f"Can't read {file}: {first_line(error)}. Try again later.") from None
        if not isinstance(error, (OSError, *damage)):
            raise
        raise UsageError(f"Can't read {file}: {first_line(error)}. Check the file.") from None


def is_compressed(file: Any) -> bool:
    return file.suffix.lower() in CODECS


def decompressing(file: Any, stored: Any) -> Any:
    return CODECS[file.suffix.lower()](stored) if is_compressed(file) else stored


def blocks(file: Any) -> Iterator[bytes]:
    """The file's content, decompressed if its name says so."""
    if is_compressed(file):
        # Counting is far quicker than parsing, so a file that starts past the limit fails at once.
        for _, consumed in _blocks(file):
            if consumed > 2 * FREE_BYTES // MAX_RATIO:
                break
    return (block for block, _ in _blocks(file))


def read_bytes(file: Any) -> bytes:
    return b"".join(block for block, _ in _blocks(file))


def opened_zip(file: Any, content: bytes) -> zipfile.ZipFile:
    """For a format that is a zip archive inside, and is unpacked in memory."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    require_expansion(file, sum(item.file_size for item in archive.infolist()), len(content))
    return archive


def require_expansion(file: Any, expanded: int, consumed: int) -> None:
    if expanded > max(FREE_BYTES, MAX_RATIO * consumed):
        raise UsageError(
            f"{file} expands to over {FREE_BYTES >> 20} MiB and over {MAX_RATIO} times its size, "
            "which is the limit. If you trust it, unpack it yourself."
        )


def _blocks(file: Any) -> Iterator[tuple[bytes, int]]:
    with as_stored(file) as stored:
        opened, expanded = decompressing(file, stored), 0
        while block := opened.read(BLOCK_BYTES):
            expanded += len(block)
            require_expansion(file, expanded, stored.tell())
            yield block, stored.tell()
