"""Files in a folder for each class, as in train/cat/1.png, cat/train/1.png or just cat/1.png."""

from collections import Counter
from collections.abc import Collection, Sequence

from ginrail.base.errors import UsageError
from ginrail.data.formats import layout, split_names
from ginrail.data.formats.files import File
from ginrail.data.formats.layout import Division

# Folders that are published beside the classes, and are none.
_UNLABELLED = "unsup", "unsupervised", "unlabeled", "unlabelled"


def divided(
    found: Sequence[File], usable: Sequence[File], eval_split: str | None
) -> tuple[Division, dict[File, str]]:
    """The splits, and each file's class. Only folders name splits here."""
    depth = split_names.depth_of(usable)
    folders = {file: file.parts[depth:-1] for file in usable}
    # A file that lies beside the classes' folders has no class.
    distinct = [x for x in dict.fromkeys(folders.values()) if x and x[-1] not in _UNLABELLED]
    if not distinct:
        raise UsageError(f"{usable[0].parent} is a single class. Put each class in its own folder.")
    # For each folder: the part of its path that may name a split, and its class.
    if all(len(x) > 1 and split_names.read(x[-1]).is_plain for x in distinct):
        places = {x: ((*x[:-2], x[-1]), x[-2]) for x in distinct}
    else:
        places = {x: (x[:-1], x[-1]) for x in distinct}
    paths = {path: path for path, _ in places.values()}
    named = {"/".join(path): path for path in paths}
    splits = {named[k]: x for k, x in layout.splits_of(named, eval_split).items()}
    if "train" in splits.values():
        # Nor has one that lies in a split's own folder, or outside all splits.
        places = {k: x for k, x in places.items() if splits[x[0]] or x[0][:1] == (eval_split,)}
    else:
        splits = {path: split or "train" for path, split in splits.items()}
        if eval_split is None:
            _require_classes(usable[0], {name for _, name in places.values()})
    _require_no_nesting(places)
    train, held_out, origin, test = layout.chosen(paths, splits, eval_split)
    known = {name for path, name in places.values() if path in train}
    if known.isdisjoint(name for path, name in places.values() if path in test):
        test = []  # Such as test/unknown/.

    def members(of: Sequence[tuple[str, ...]]) -> list[File]:
        return [file for file, x in folders.items() if x in places and places[x][0] in of]

    classes = {file: places[x][1] for file, x in folders.items() if x in places}
    return Division(found, members(train), members(held_out), origin, members(test)), classes


def at_usual_depth(found: Sequence[File]) -> list[File]:
    """Without the lists and notes that lie higher up."""
    ((depth, _),) = Counter(len(file.parts) for file in found).most_common(1)
    return [file for file in found if len(file.parts) >= depth]


def _require_no_nesting(folders: Collection[tuple[str, ...]]) -> None:
    """Of cat/1.png and cat/more/2.png, the second would get the class 'more'."""
    for folder in folders:
        if outer := next((folder[:n] for n in range(1, len(folder)) if folder[:n] in folders), ()):
            raise UsageError(
                f"{'/'.join(outer)} has both files and the folder {'/'.join(folder)}, so it is "
                "unclear which names a class. Move one or the other."
            )


def _require_classes(example: File, classes: set[str]) -> None:
    """Among vehicles 'train' is a class, and among receipts 'valid' is."""
    names = {name: split_names.read(name) for name in sorted(classes)}
    splits = [name for name, x in names.items() if x.split]
    has_test = any(x.is_plain and x.split == "test" for x in names.values())
    if has_test or {"train"} < {names[name].split for name in splits}:
        raise UsageError(
            f"{example.parent.parent} has splits, but no classes in them: {', '.join(splits)}. Put "
            "each file in a folder named for its class, as in train/cat/. If these are the "
            f"classes, set eval_split = '{layout.PART_OF_TRAIN}'."
        )
