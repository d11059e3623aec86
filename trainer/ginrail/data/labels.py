"""Classes, given as numbers or as names."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from ginrail.data.sources import Extent
from ginrail.data.tokenizers import Kept
from ginrail.errors import UsageError, did_you_mean

FILE_NAME = "labels.json"

# A spreadsheet may write 1 as 1.0.
_NUMBER = re.compile(r"([-+]?[0-9]{1,9})([.,]0*)?")


def numbered(
    labels: Sequence[str], place_of: Callable[[int], str], kept: Kept
) -> tuple[np.ndarray, Kept]:
    """Numbers stay as they are. Names are numbered in their order, which the run then keeps."""
    labels = [label.strip() for label in labels]
    if "" in labels:
        raise UsageError(
            f"{place_of(labels.index(''))}: The label is empty. Give it, or drop the row."
        )
    numbers = {label: int(match[1]) for label in set(labels) if (match := _NUMBER.fullmatch(label))}
    if FILE_NAME not in kept and len(numbers) == len(set(labels)):
        return np.array([numbers[label] for label in labels], np.int32), {}
    if FILE_NAME not in kept and sum(label in numbers for label in labels) > 0.9 * len(labels):
        index = next(index for index, label in enumerate(labels) if label not in numbers)
        raise UsageError(
            f"{place_of(index)}: The label is '{labels[index][:40]}', but the others are whole "
            "numbers. Correct it."
        )
    names = names_in(kept) or sorted(set(labels))
    numbers = {name: number for number, name in enumerate(names)}
    for index, label in enumerate(labels):
        if label not in numbers:
            hint = did_you_mean(label, names) or f" It knows {', '.join(names[:10])}."
            raise UsageError(f"{place_of(index)}: The run has no class '{label[:40]}'.{hint}")
    return np.array([numbers[label] for label in labels], np.int32), to_keep(names)


def to_keep(names: Sequence[str]) -> Kept:
    return {FILE_NAME: json.dumps({"format_version": 1, "names": list(names)}).encode()}


def names_in(kept: Kept) -> list[str]:
    """Empty, if the classes are numbers."""
    try:
        return json.loads(kept[FILE_NAME])["names"] if FILE_NAME in kept else []
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"The run's {FILE_NAME} is damaged. Restore it.") from None


def look_alikes(kept: Kept) -> list[str]:
    """Notes on names such as 'pos' and 'Pos.', which may be one class, or two as in an alphabet."""
    firsts: dict[str, str] = {}
    notes = []
    for name in names_in(kept):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (first := firsts.setdefault(plain, name)) != name:
            notes.append(
                f"'{first}' and '{name}' are two classes. If they are one, spell them alike."
            )
    return notes


def extent(classes: np.ndarray, place_of: Callable[[int], str]) -> Extent:
    def find(limit: int) -> tuple[str, int]:
        index = int(np.argmax((classes < 0) | (classes >= limit)))
        return place_of(index), int(classes[index])

    return Extent("label", int(classes.min()), int(classes.max()), find)


def last_tenth(classes: np.ndarray) -> np.ndarray:
    """Which examples to hold out. If they are grouped by class, a tenth of each class."""
    starts = np.flatnonzero(np.diff(classes, prepend=classes[:1] - 1))
    if len(starts) > len(np.unique(classes)):
        starts = starts[:1]
    held_out = np.zeros(len(classes), bool)
    for start, stop in zip(starts, [*starts[1:], len(classes)], strict=True):
        held_out[start + max(1, (stop - start) * 9 // 10) : stop] = True
    return held_out
