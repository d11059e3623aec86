"""Finding the user's files, and which split each belongs to."""

import contextlib
import glob
import gzip
import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from ginrail.errors import UsageError, did_you_mean, first_line
from ginrail.paths import as_path, is_remote

# As an eval_split, in the way TFDS writes it.
LAST_TENTH = "train[90%:]"

_HELD_OUT = ["validation", "valid", "val", "dev", "test"]
_CLUTTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|thumbs\.db|desktop\.ini", re.IGNORECASE)


class Division(NamedTuple):
    """With no `held_out` files, the last tenth of `train` stands in."""

    train: list[epath.Path]
    held_out: list[epath.Path]
    origin: str = LAST_TENTH


def files_at(path: str) -> list[epath.Path]:
    """The file, or those under a folder or a glob, in order of name and without clutter."""
    root = as_path(path)
    places = [root] if root.exists() else _matches(root)
    try:
        files = sorted({file for place in places for file in _walk(place)})
    except OSError as error:
        raise UsageError(f"Can't list {root}: {first_line(error)}. Check the folder.") from None
    if not files:
        raise UsageError(f"{root} has no files. Give --data a folder or a glob that has some.")
    return files


def divided(found: Sequence[epath.Path], eval_split: str | None) -> Division:
    """By names such as train.csv, wiki.valid.txt or test/. Without a 'train', all are that."""
    found = [file for file in found if not is_about_data(file)] or list(found)
    splits = by_split(found)
    if "train" not in splits or len(found) == 1:
        splits = {"train": list(found)}
    origin = choose_eval_split(splits, eval_split)
    return Division(splits["train"], splits[origin] if origin else [], origin or LAST_TENTH)


def by_split(found: Sequence[epath.Path]) -> dict[str, list[epath.Path]]:
    """A file whose name or top folder tells no split stands under its own name."""
    levels = zip(*(file.parent.parts for file in found), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    splits: dict[str, list[epath.Path]] = {}
    for file in found:
        name = file.parts[depth]
        words = re.split(r"[-_. ]", name.lower().replace("training", "train"))
        known = [split for split in ("train", *_HELD_OUT) if split in words]
        splits.setdefault(known[0] if known else name.partition(".")[0], []).append(file)
    return splits


def has_only_splits(found: Sequence[epath.Path]) -> bool:
    """Tells a data set from, say, source code that has a train.py and a test.py."""
    names = set(by_split([file for file in found if not is_about_data(file)]))
    return "train" in names and names <= {"train", *_HELD_OUT}


def choose_eval_split(splits: Collection[str], wanted: str | None) -> str | None:
    """The split to evaluate on. None stands for the last 10% of the training data."""
    if wanted not in (None, LAST_TENTH, *splits):
        raise UsageError(
            f"eval_split is '{wanted}'. Choose from {', '.join([*splits, LAST_TENTH])}."
        )
    return next((name for name in ([wanted] if wanted else _HELD_OUT) if name in splits), None)


def is_about_data(file: epath.Path) -> bool:
    return file.name.upper().startswith(("README", "LICENSE", "LICENCE"))


def unzipped_name(file: epath.Path) -> str:
    return file.name.lower().removesuffix(".gz")


def ending(file: epath.Path) -> str:
    """Such as 'csv', also for DATA.CSV.GZ."""
    return unzipped_name(file).rpartition(".")[2]


def blocks(file: epath.Path, size: int = 2**20) -> Iterator[bytes]:
    """Unzipped, if the name ends with .gz."""
    try:
        with contextlib.ExitStack() as stack:
            opened: Any = stack.enter_context(file.open("rb"))
            if file.suffix.lower() == ".gz":
                opened = stack.enter_context(gzip.open(opened))
            yield from iter(lambda: opened.read(size), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Can't read {file}: {first_line(error)}. Check the file.") from None


def read_bytes(file: epath.Path) -> bytes:
    return b"".join(blocks(file))


def _matches(pattern: epath.Path) -> list[epath.Path]:
    if not re.search(r"[*?[]", str(pattern)):
        beside = [p.name for p in pattern.parent.iterdir()] if pattern.parent.is_dir() else []
        hint = did_you_mean(pattern.name, beside) or " Give --data a file, a folder or tfds:NAME."
        raise UsageError(f"The data {pattern} doesn't exist.{hint}")
    # From the part that exists, whose own brackets are no pattern.
    base = next((parent for parent in pattern.parents if parent.exists()), pattern.parent)
    rest = str(pattern.relative_to(base))
    if is_remote(base):
        return [path for path in base.glob(rest) if not _CLUTTER.fullmatch(path.name)]
    names = glob.glob(rest, root_dir=base, recursive=True)  # noqa: PTH207
    return [base / name for name in names if not any(map(_CLUTTER.fullmatch, name.split("/")))]


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for entry in path.iterdir():
        if not _CLUTTER.fullmatch(entry.name):
            yield from _walk(entry)
