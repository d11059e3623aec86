"""Finding and reading the user's files."""

import codecs
import gzip
import re
import sys
import sysconfig
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath

from ginrail.errors import UsageError, did_you_mean, first_line
from ginrail.paths import as_path, is_remote

T = TypeVar("T")
# As an eval_split, in the way TFDS writes it.
LAST_TENTH = "train[90%:]"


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


def named(found: Sequence[epath.Path], name: str) -> epath.Path:
    """The file with this name, or with this name and more endings, such as .gz."""
    for file in found:
        if f"{file.name}.".startswith(f"{name}."):
            return file
    listing = ", ".join(file.name for file in found[:8])
    raise UsageError(f"{found[0].parent} has no file {name}. It has {listing}.")


def eval_split_in(found: Sequence[epath.Path], wanted: str | None) -> str | None:
    return choose_eval_split({file.name.partition(".")[0] for file in found}, wanted)


def choose_eval_split(splits: Collection[str], wanted: str | None) -> str | None:
    """The split to evaluate on. None stands for the last 10% of the training data."""
    if wanted not in (None, LAST_TENTH, *splits):
        raise UsageError(
            f"eval_split is '{wanted}'. Choose from {', '.join([*splits, LAST_TENTH])}."
        )
    choices = [wanted] if wanted else ["validation", "valid", "val", "dev", "test"]
    return next((name for name in choices if name in splits), None)


def train_and_held_out(
    read: Callable[[str], list[T]], eval_split: str | None
) -> tuple[list[T], list[T], str]:
    train = read("train")
    cut = len(train) * 9 // 10
    train, held_out = (train, read(eval_split)) if eval_split else (train[:cut], train[cut:])
    if not train or not held_out:
        raise UsageError("The data has no examples to train on, or none to evaluate on. Add some.")
    return train, held_out, eval_split or LAST_TENTH


def read_bytes(file: epath.Path) -> bytes:
    """Unzipped, if the name ends with .gz."""
    try:
        return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Can't read {file}: {first_line(error)}. Check the file.") from None


def read_lines(file: epath.Path) -> list[str]:
    return [line.strip() for line in as_text(read_bytes(file), file).rstrip().split("\n")]


def as_text(content: bytes, name: Any) -> str:
    """Decoded, with no byte-order mark, plain line breaks and composed accents."""
    encoding = (
        "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    )
    text = content.decode(encoding, "replace" if encoding == "utf-16" else "surrogateescape")
    text, strays = re.subn(
        "[\udc80-\udcff]", lambda m: bytes([ord(m[0]) & 0xFF]).decode("cp1252", "replace"), text
    )
    if strays:
        print(
            f"Warning: Read {strays} byte(s) of {name} as Windows-1252: not UTF-8.", file=sys.stderr
        )
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))


def standard_library() -> list[epath.Path]:
    """The top-level modules of the running Python: some 4.5 MB that every machine has."""
    return sorted(as_path(sysconfig.get_path("stdlib")).glob("*.py"))


def read_joined(files: Sequence[epath.Path]) -> np.ndarray:
    """The files' bytes in a row, with a line break between files that lack one."""
    try:
        if (
            len(files) == 1
            and not is_remote(files[0])
            and files[0].suffix != ".gz"
            and files[0].stat().length
        ):
            return np.memmap(files[0], np.uint8, "r")
        joined = bytearray()
        for file in files:
            if joined and not joined.endswith(b"\n"):
                joined += b"\n"
            joined += read_bytes(file)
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
