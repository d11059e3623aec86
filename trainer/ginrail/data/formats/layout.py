"""Which split each file belongs to, and telling the user."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ginrail.data.formats import files
from ginrail.data.formats.files import File
from ginrail.errors import UsageError

# As an eval_split, in the way TFDS writes it.
LAST_TENTH = "train[90%:]"
COLUMNAR = "parquet", "arrow", "feather"
HELD_OUT = ["validation", "valid", "val", "dev", "test"]

# What Hugging Face's datasets and nanoGPT write beside the data.
_METADATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json|meta\.pkl|prepare\.py", re.I)


class Division(NamedTuple):
    """With no `held_out` files, the last tenth of `train` stands in."""

    found: Sequence[File]
    train: Sequence[File]
    held_out: Sequence[File] = ()
    origin: str = LAST_TENTH

    @property
    def left_out(self) -> list[File]:
        used = {*self.train, *self.held_out}
        return [file for file in self.found if file not in used]

    def summary(self) -> str:
        held_out = f", holding out {self.listed(self.held_out)}" if self.held_out else ""
        return f"from {self.listed(self.train)}{held_out}"

    def details(self) -> dict[str, str]:
        return {"left out": self.listed(self.left_out, 20)} if self.left_out else {}

    def notes(self, owner: str) -> list[str]:
        """On files that are left out for no evident reason, or trained on against their name."""
        notes, named = [], by_split(self.found, at_any_depth=True)
        is_held_out = {file: name for name in HELD_OUT for file in named.get(name, ())}
        endings = set(map(files.ending, self.train))
        unused = [
            file
            for file in self.left_out
            if not is_metadata(file) and not (file in is_held_out and files.ending(file) in endings)
        ]
        if unused:
            notes.append(
                f"Left out, as neither trained on nor held out: {self.listed(unused, 8)}. "
                "To train on them, give the files one format, and 'train' in every name or in none."
            )
        leaked = [file for file in self.train if file in is_held_out]
        if leaked and len(leaked) < len(self.train):
            notes.append(
                f"Training includes {self.listed(leaked)}. To hold that out, set "
                f"{owner}.eval_split = '{is_held_out[leaked[0]]}'."
            )
        return notes

    def listed(self, some: Sequence[File], most: int = 3) -> str:
        depth = depth_of(self.found)
        names = ", ".join("/".join(file.parts[depth:]) for file in some[:most])
        return names + (f" and {len(some) - most:,} more" if len(some) > most else "")


def divided(
    found: Sequence[File], eval_split: str | None, usable: Sequence[File] | None = None
) -> Division:
    """By names such as train.csv, wiki.valid.txt or test/. Without a 'train', all are that."""
    columnar = [file for file in found if files.ending(file) in COLUMNAR]
    usable = usable or columnar or [file for file in found if not is_metadata(file)] or found
    splits = by_split(usable)
    if columnar or (eval_split in HELD_OUT and eval_split not in splits):
        splits = by_split(usable, at_any_depth=True)
    if "train" not in splits or len(usable) == 1:
        held_out = splits[eval_split] if eval_split in splits and len(splits) > 1 else []
        splits = {"train": sorted(set(usable) - set(held_out), key=lambda file: file.parts)}
        splits |= {str(eval_split): held_out} if held_out else {}
    origin = choose_eval_split(splits, eval_split)
    return Division(found, splits["train"], splits[origin] if origin else [], origin or LAST_TENTH)


def by_split(found: Sequence[File], at_any_depth: bool = False) -> dict[str, list[File]]:
    """A file whose name or top folder tells no split stands under its own name."""
    depth = depth_of(found)
    splits: dict[str, list[File]] = {}
    for file in found:
        names = file.parts[depth : None if at_any_depth else depth + 1]
        split = next(filter(None, map(split_named_in, names)), names[0].partition(".")[0])
        splits.setdefault(split, []).append(file)
    return splits


def split_named_in(name: str) -> str | None:
    words = re.split(r"[-_. ]", name.lower().replace("training", "train"))
    return next((split for split in ("train", *HELD_OUT) if split in words), None)


def has_only_splits(found: Sequence[File]) -> bool:
    """Tells a data set from, say, source code that has a train.py and a test.py."""
    names = set(by_split([file for file in found if not is_about_data(file)]))
    return "train" in names and names <= {"train", *HELD_OUT}


def choose_eval_split(splits: Collection[str], wanted: str | None) -> str | None:
    """The split to evaluate on. None stands for the last 10% of the training data."""
    if wanted not in (None, LAST_TENTH, *splits):
        raise UsageError(
            f"eval_split is '{wanted}'. Choose from {', '.join([*splits, LAST_TENTH])}."
        )
    return next((name for name in ([wanted] if wanted else HELD_OUT) if name in splits), None)


def is_about_data(file: File) -> bool:
    return file.name.upper().startswith(("README", "LICENSE", "LICENCE"))


def is_metadata(file: File) -> bool:
    return is_about_data(file) or bool(_METADATA.fullmatch(file.name))


def depth_of(found: Sequence[File]) -> int:
    """Of the folder that holds them all."""
    levels = zip(*{file.parts[:-1] for file in found}, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
