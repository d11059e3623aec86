"""How `split_by = 'position'` reads names: whole words at the top level, and test as validation."""

import re
from collections.abc import Collection, Mapping, Sequence

from ginrail.base.errors import UsageError
from ginrail.data.formats.files import File
from ginrail.data.formats.split_names import depth_of

# As an eval_split, in the way TFDS writes it.
LAST_TENTH = "train[90%:]"
HELD_OUT = ["validation", "valid", "val", "dev", "test"]


def divided(
    usable: Sequence[File], eval_split: str | None, is_columnar: bool
) -> tuple[Sequence[File], Sequence[File], str]:
    """The files to train on, those held out, and their name. Without a 'train', all are that."""
    is_deep = is_columnar or (eval_split in HELD_OUT and eval_split not in by_split(usable))
    splits = by_split(usable, is_deep)
    if "train" not in splits or len(usable) == 1:
        held_out = splits[eval_split] if eval_split in splits and len(splits) > 1 else []
        splits = {"train": sorted(set(usable) - set(held_out), key=lambda file: file.parts)}
        splits |= {str(eval_split): held_out} if held_out else {}
    origin = choose_eval_split(splits, eval_split)
    return splits["train"], splits[origin] if origin else [], origin or LAST_TENTH


def tables(found: Sequence[File]) -> Mapping[str, Sequence[File]]:
    """The splits of some tables of pictures."""
    splits = by_split(found, at_any_depth=True)
    return splits if "train" in splits and len(found) > 1 else {"train": found}


def class_folders(found: Sequence[File]) -> Mapping[str, Sequence[File]]:
    depth = depth_of(found)
    # One level down, 'train' is a class, as among vehicles.
    is_split = "train" in by_split(found) and max(len(x.parts) for x in found) > depth + 2
    # A picture that lies beside the classes' folders has no class.
    levels = 2 if is_split else 1
    if not (inside := [file for file in found if len(file.parts) > depth + levels]):
        raise UsageError(f"{found[0].parent} is a single class. Put each class in its own folder.")
    return by_split(inside) if is_split else {"train": inside}


def by_split(found: Sequence[File], at_any_depth: bool = False) -> dict[str, list[File]]:
    """A file whose name or top folder tells no split stands under its own name."""
    depth = depth_of(found)
    splits: dict[str, list[File]] = {}
    for file in found:
        names = file.parts[depth : None if at_any_depth else depth + 1]
        split = next(filter(None, map(_split_named_in, names)), names[0].partition(".")[0])
        splits.setdefault(split, []).append(file)
    return splits


def _split_named_in(name: str) -> str | None:
    words = re.split(r"[-_. ]", name.lower().replace("training", "train"))
    return next((split for split in ("train", *HELD_OUT) if split in words), None)


def choose_eval_split(splits: Collection[str], wanted: str | None) -> str | None:
    """The split to evaluate on. None stands for the last 10% of the training data."""
    if wanted not in (None, LAST_TENTH, *splits):
        raise UsageError(
            f"eval_split is '{wanted}'. Choose from {', '.join([*splits, LAST_TENTH])}."
        )
    return next((name for name in ([wanted] if wanted else HELD_OUT) if name in splits), None)
