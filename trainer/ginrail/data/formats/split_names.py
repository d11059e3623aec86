"""What the names of files, folders and arrays say about splits."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from ginrail.data.formats.files import File

Split = Literal["train", "validation", "test"]

_SPELLINGS: dict[Split, str] = {
    "train": "train|training|trainval|trn",
    "validation": "validation|validate|valid|val|dev|devel|development|newsdev|evals?|evaluation"
    "|heldout|holdout",
    "test": "test|testing|tst|devtest|newstest|t10k",
}
# They name no subject, so that TrainData and test-00001-of-00004 are as plain as train and test.
_FILLER = "sets?|data|datasets?|splits?|files?|examples|samples|rows|part|shard|of|[0-9]+"


class Name(NamedTuple):
    """A split, and the other words of the name: ('wiki',) for wiki.train.txt."""

    split: Split | None
    subject: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        return self.split is not None and not self.subject


def words_in(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"t10k|[^\W\d_]+|\d+", re.sub(r"(h[eo]ld)[-_ .](out)", r"\1\2", spaced))


@functools.lru_cache(2**12)
def read(name: str) -> Name:
    """A name with two splits in it is not for validation: train_val is train, and dev_test is
    test. One with both train and test names no split."""
    words = [word for word in words_in(name) if not re.fullmatch(_FILLER, word)]
    splits = [_split_of(word) for word in words]
    subject = tuple(word for word, split in zip(words, splits, strict=True) if split is None)
    if {"train", "test"} <= set(splits):
        return Name(None, subject)
    order: Sequence[Split] = "train", "test", "validation"
    return Name(next((split for split in order if split in splits), None), subject)


def of_path(names: Sequence[str]) -> Name:
    """The outermost plain name decides, or else the outermost that has a split among its words."""
    named = [name for name in map(read, names) if name.split]
    plain = [name for name in named if name.is_plain]
    return next(iter(plain or named), read(names[-1]) if names else Name(None, ()))


def glued_twins(names: Collection[str]) -> dict[str, str]:
    """Such as imdbtrain and imdbtest, each with a space after the start that they share."""
    found: dict[str, str] = {}
    for name in names:
        if glued := re.fullmatch(r"(.*[a-z])train.*", name, re.IGNORECASE):
            start = glued[1]
            rests = {x: x.removeprefix(start) for x in names if x.startswith(start)}
            twins = {x: rest for x, rest in rests.items() if read(rest).is_plain}
            if len({read(rest).split for rest in twins.values()}) > 1:
                found |= {x: f"{start} {rest}" for x, rest in twins.items()}
    return found


def depth_of(found: Sequence[File]) -> int:
    """The depth of the folder that holds them all. Only the names below it tell them apart."""
    levels = zip(*{file.parts[:-1] for file in found}, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def _split_of(word: str) -> Split | None:
    matches = (x for x, stems in _SPELLINGS.items() if re.fullmatch(f"({stems})({_FILLER})?", word))
    return next(matches, None)
