"""Which split each file belongs to, and telling the user."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from ginrail.base.errors import UsageError
from ginrail.data.formats import by_position, files, split_names
from ginrail.data.formats.by_position import HELD_OUT, LAST_TENTH, by_split
from ginrail.data.formats.files import File
from ginrail.data.formats.split_names import Name, Split, depth_of
from ginrail.data.loading.sources import IN_USE, Side

T = TypeVar("T")
SplitBy = Literal["content", "position"]

# As an eval_split: a part of the training data, chosen by content.
PART_OF_TRAIN = "train"
# The most that such a part holds. Text is measured in bytes, so that the split doesn't depend on
# the tokenizer, and in tokens where the files have nothing else.
MOST_RECORDS, MOST_TOKENS = 10_000, 10_000_000
# What stands for the answers in a test split that is published without them.
HIDDEN = "", "-1", "-1.0", "?", "NaN", "nan", "NA"
COLUMNAR = "parquet", "arrow", "feather"

# What Hugging Face's datasets and nanoGPT write beside the data.
_METADATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json|meta\.pkl|prepare\.py", re.I)
_SOURCE_CODE = re.compile(
    "py|pyi|ipynb|c|h|cc|cpp|hpp|cu|cs|java|kt|scala|go|rs|js|jsx|ts|tsx|rb|php|swift|lua|jl|r|sh"
)
# So many other files beside train and test are the data itself, as in an encyclopaedia.
_MOST_STRAYS = 8


class Division(NamedTuple):
    """The files of each split. With none `held_out`, a part of `train` is used for validation."""

    found: Sequence[File]
    train: Sequence[File]
    held_out: Sequence[File] = ()
    # The name of the held-out files, or else PART_OF_TRAIN or LAST_TENTH.
    origin: str = LAST_TENTH
    test: Sequence[File] = ()

    @property
    def by_side(self) -> dict[Side, Sequence[File]]:
        """Of the sides that have files."""
        groups = self.train, self.held_out, self.test
        return {side: group for side, group in zip(IN_USE, groups, strict=True) if group}

    @property
    def left_out(self) -> list[File]:
        used = {*self.train, *self.held_out, *self.test}
        return [file for file in self.found if file not in used]

    def summary(self) -> str:
        held_out = f", holding out {self.listed(self.held_out)}" if self.held_out else ""
        test = f", testing on {self.listed(self.test)}" if self.test else ""
        return f"from {self.listed(self.train)}{held_out}{test}"

    def details(self) -> dict[str, str]:
        groups = {**self.by_side, Side.LEFT_OUT: self.left_out}
        return {side.heading: self.listed(group, 20) for side, group in groups.items() if group}

    def notes(self, owner: str) -> list[str]:
        """A warning that lists the files which are left out for no evident reason."""
        depth, endings = depth_of(self.found), set(map(files.ending, self.train))

        def is_evident(file: File) -> bool:
            split = split_names.of_path(_names_of(file, depth)).split
            return is_metadata(file) or (
                split not in (None, "train") and files.ending(file) in endings
            )

        if not (unused := [file for file in self.left_out if not is_evident(file)]):
            return []
        return [
            f"Left out, as neither trained on nor held out: {self.listed(unused, 8)}. For {owner} "
            "to train on them, give the files one format, and 'train' in every name or in none."
        ]

    def listed(self, some: Sequence[File], most: int = 3) -> str:
        depth = depth_of(self.found)
        names = ", ".join("/".join(file.parts[depth:]) for file in some[:most])
        return names + (f" and {len(some) - most:,} more" if len(some) > most else "")


def divided(
    found: Sequence[File],
    eval_split: str | None,
    usable: Sequence[File] | None = None,
    split_by: SplitBy = "content",
) -> Division:
    """Sorts files into splits by names such as train.csv, wiki.valid.txt, TestSet or en/dev/.

    Only the `usable` ones get a split. By default, those are all but the metadata.
    """
    columnar = [file for file in found if files.ending(file) in COLUMNAR]
    usable = usable or columnar or without_metadata(found)
    if split_by == "position":
        return Division(found, *by_position.divided(usable, eval_split, bool(columnar)))
    depth = depth_of(usable)
    paths = {file: _names_of(file, depth) for file in usable}
    splits = _named_splits({k: x for k, x in paths.items() if not is_metadata(k)}, eval_split)
    named = set(splits.values()) - {None}
    endings = {files.ending(file) for file, split in splits.items() if split}
    unnamed = [file for file in usable if not splits.get(file)]
    # Those in a format that the named ones have, as data.csv is beside test.csv.
    alike = [file for file in unnamed if files.ending(file) in endings and file in splits]
    if named and "train" not in named and not alike:
        raise UsageError(
            f"{usable[0].parent} has {Division(found, []).listed(usable, 8)}, and none of them is "
            "plainly for training. Put 'train' in its name, or give --data that file alone."
        )
    if not named or len(unnamed) > max(_MOST_STRAYS, len(usable) / 2):
        splits |= dict.fromkeys(unnamed, "train")
    elif named == {"train"} and alike and not eval_split:
        raise _doubt(alike[0], paths[alike[0]][-1])
    elif "train" not in named or named == {"train"}:
        splits |= dict.fromkeys(alike, "train")
    return Division(found, *chosen(paths, splits, eval_split))


def _named_splits(
    paths: Mapping[File, Sequence[str]], eval_split: str | None
) -> dict[File, Split | None]:
    is_code = 2 * sum(bool(_SOURCE_CODE.fullmatch(files.ending(x))) for x in paths) > len(paths)
    splits = splits_of(paths, eval_split, is_code)
    # Beside training files of another format, training_notes.md only describes the data.
    if trained := {files.ending(file) for file, split in splits.items() if split == "train"}:
        notes = [x for x in paths if files.ending(x) in {"md", "rst", "html"} - trained]
        splits |= {x: None for x in notes if not split_names.of_path(paths[x]).is_plain}
    return splits


def splits_of(
    paths: Mapping[T, Sequence[str]], eval_split: str | None, is_code: bool = False
) -> dict[T, Split | None]:
    """The split that each path is named for. A word such as 'test' may just be its subject."""
    apart = split_names.glued_twins({name for path in paths.values() for name in path})
    names = {k: split_names.of_path([apart.get(x, x) for x in path]) for k, path in paths.items()}
    kinds = {name.split for name in names.values()}
    if len(kinds) == 1 or (is_code and (None in kinds or "train" not in kinds)):
        return dict.fromkeys(paths)
    distinct = set(names.values())
    unnamed = sum(name.split is None for name in distinct)
    is_data_set = {"train"} < kinds - {None} and 2 * unnamed <= len(distinct)

    def is_meant(name: Name) -> bool:
        twins = (Name(other, name.subject) for other in kinds - {name.split})
        return is_data_set or name.is_plain or not distinct.isdisjoint(twins)

    splits = {item: name.split if is_meant(name) else None for item, name in names.items()}
    doubtful = [x for x, name in names.items() if name.split not in (splits[x], "train")]
    if doubtful and unnamed <= 3 and not eval_split:
        raise _doubt(doubtful[0], paths[doubtful[0]][-1])
    return splits


def _doubt(item: object, name: str) -> UsageError:
    return UsageError(
        f"Is {item} held out? Its name leaves that open. If so, set eval_split = '{name}', or name "
        f"it plainly, as in test.csv. To train on it, set eval_split = '{PART_OF_TRAIN}'."
    )


def chosen(
    paths: Mapping[T, Sequence[str]], splits: Mapping[T, Split | None], eval_split: str | None
) -> tuple[list[T], list[T], str, list[T]]:
    """What to train on, what to validate on and its origin, and what to test on."""

    def named(split: str | None) -> list[T]:
        return [item for item in paths if split and splits.get(item) == split]

    if eval_split in (PART_OF_TRAIN, LAST_TENTH):
        return named("train"), [], eval_split, named("test")
    if eval_split is None:
        origin = "validation" if named("validation") else PART_OF_TRAIN
        return named("train"), named("validation"), origin, named("test")
    words, meant = set(split_names.words_in(eval_split)), split_names.read(eval_split)
    eligible = [meant.split] if "train" in words else [meant.split, None, "train"]
    held_out = [
        item
        for item, path in paths.items()
        if words <= set(split_names.words_in(" ".join(path))) and splits.get(item) in eligible
    ]
    if meant.is_plain and named(meant.split):
        held_out = [x for x in held_out if splits.get(x) == meant.split] or named(meant.split)
    taken = set(held_out)
    train, test = ([x for x in named(split) if x not in taken] for split in ("train", "test"))
    if not held_out or not train:
        known = dict.fromkeys(splits.get(x) or path[0] for x, path in paths.items() if path)
        choices = dict.fromkeys([*list(known)[:8], PART_OF_TRAIN, LAST_TENTH])
        raise UsageError(f"eval_split is '{eval_split}'. Choose from {', '.join(choices)}.")
    return train, held_out, eval_split, test


def has_only_splits(found: Sequence[File]) -> bool:
    """Whether `split_by = 'position'` reads the names of plain text files at all."""
    names = set(by_split([file for file in found if not is_about_data(file)]))
    return "train" in names and names <= {"train", *HELD_OUT}


def is_about_data(file: File) -> bool:
    return file.name.upper().startswith(("README", "LICENSE", "LICENCE"))


def is_metadata(file: File) -> bool:
    return is_about_data(file) or bool(_METADATA.fullmatch(file.name))


def without_metadata(found: Sequence[File]) -> Sequence[File]:
    """Unless there is nothing else."""
    return [file for file in found if not is_metadata(file)] or found


def _names_of(file: File, depth: int) -> list[str]:
    """Those of its folders, and its own without an ending, unless that is the split: wiki.test."""
    name = file.name[: len(files.unzipped_name(file))]
    stem, _, ending = name.rpartition(".")
    return [*file.parts[depth:-1], stem if stem and not split_names.read(ending).split else name]
