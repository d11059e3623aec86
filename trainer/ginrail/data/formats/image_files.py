"""Labelled images, into the cache: idx and npz files, Parquet, or a folder for each class."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.data.formats import (
    by_position,
    cache,
    class_folders,
    compression,
    files,
    image_arrays,
    layout,
    pictures,
    split_names,
)
from ginrail.data.formats.files import File
from ginrail.data.formats.layout import Division, SplitBy
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Columns
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sources import IN_USE

_PICTURES = {"bmp", "gif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"}

# A picture's place, its file's bytes, and its label.
Picture = tuple[str, bytes, Any]


class Labelled(NamedTuple):
    """uint8 or float [count, height, width, channels], and a class or a name for each."""

    images: stored_arrays.StoredArray
    labels: Any
    place_of: Callable[[int], str]
    digest: str
    files: Sequence[File]
    # The lowest pixel and the highest.
    extremes: Sequence[float]
    # A hash of each image's pixels.
    keys: np.ndarray


class Found(NamedTuple):
    # To train on, to validate on and to test on, or None for each that no name gives.
    parts: list[Labelled | None]
    division: Division
    notes: Sequence[str] = ()


def read_splits(
    path: str,
    size: Sequence[int] | None,
    columns: Columns,
    eval_split: str | None,
    split_by: SplitBy,
) -> Found:
    every = files.unpacked_at(path)
    by_content = split_by == "content"
    name = "images", path, size, columns, split_by, by_content and eval_split
    division, notes = None, list[str]()
    if tabular := [file for file in every if files.ending(file) in layout.COLUMNAR]:
        division = layout.divided(every, eval_split, tabular) if by_content else None
        groups = _groups(division) if division else by_position.tables(tabular)
        splits = _decoded(name, groups, size, columns)
    elif list(columns.values()) != ["image", "label"]:
        raise UsageError(f"{path} has no columns. Unset {' and '.join(columns)}.")
    elif loose := [file for file in every if files.ending(file) in _PICTURES]:
        if by_content:
            division, classes = class_folders.divided(every, loose, eval_split)
        else:
            classes = {file: file.parent.name for file in loose}
        groups = _groups(division) if division else by_position.class_folders(loose)
        splits = _decoded(name, groups, size, columns, classes)
    else:
        splits, notes = _arrays(name, every, size, split_by)
    # The keys of `splits` to train on, to validate on and to test on.
    if division:
        names, origin = [side.heading for side in IN_USE], division.origin
    elif by_content and splits:
        names, origin = _chosen_arrays(path, splits, eval_split)
    else:
        held_out = by_position.choose_eval_split(splits, eval_split) if splits else None
        names, origin = ["train", held_out or "", ""], held_out or layout.LAST_TENTH
    if names[0] not in splits:
        raise UsageError(
            f"{path} has no training images. Give a folder with a folder of pictures for each "
            "class, one with train-images-idx3-ubyte and its labels, an npz file with x_train and "
            "y_train, Parquet files, or tfds:NAME."
        )
    if others := [x for x in splits if x not in names and not split_names.read(x).split]:
        notes.append(f"Left out, as neither trained on nor held out: {', '.join(others[:8])}.")
    parts = [splits.get(x) for x in names]
    train, validation, test = (part.files if part else () for part in parts)
    division = Division(every, train, validation, origin, test)
    used = {file for split in splits.values() for file in split.files}
    if unused := [file for file in every if file not in used and not layout.is_metadata(file)]:
        notes.append(f"Left out, as not images of a class: {division.listed(unused, 8)}.")
    return Found(parts, division, notes)


def pixels_of(file: File, channels: int | None, size: Sequence[int] | None) -> np.ndarray:
    """uint8 [height, width, channels], turned upright. With no `channels`, 1 if it is grey."""
    return pictures.decoded(compression.read_bytes(file), str(file), channels, size)


def _groups(division: Division) -> dict[str, Sequence[File]]:
    return {side.heading: group for side, group in division.by_side.items()}


def _chosen_arrays(
    path: str, splits: Collection[str], eval_split: str | None
) -> tuple[list[str], str]:
    """The names of the three splits, or '' for each that is missing; and the origin."""
    paths = {name: name.split("/") for name in splits}
    named = layout.splits_of(paths, eval_split)
    if "train" not in named.values():
        named = {name: split or "train" for name, split in named.items()}
    train, held_out, origin, test = layout.chosen(paths, named, eval_split)
    for group in (train, held_out, test):
        if len(group) > 1:
            raise UsageError(
                f"In {path}, {group[0]} and {group[1]} are of one split. Join them, or name one."
            )
    return ["".join(group) for group in (train, held_out, test)], origin


def _keys(entry: cache.Entry, array: str) -> np.ndarray:
    def hashed() -> Iterator[np.ndarray]:
        for images in stored_arrays.in_parts(entry.arrays[array]):
            digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
            yield np.frombuffer(b"".join(digests), "<u8")

    return cache.cached_array(("keys", array), None, hashed, entry)


def _in_table(columns: Columns, file: File) -> Iterator[Picture]:
    for where, record in tables.records(file, columns, TextReader("Images")):
        image, label = (tables.value_in(where, record, *item) for item in columns.items())
        image = image.get("bytes") if isinstance(image, dict) else image
        if not isinstance(image, bytes):
            raise UsageError(
                f"{where}: This holds no picture file's bytes. Check Images.image_column."
            )
        yield where, image, "" if label is None else tables.as_text(where, "label", label)


def _decoded(
    name: Any,
    splits: Mapping[str, Sequence[File]],
    size: Sequence[int] | None,
    columns: Columns,
    classes: Mapping[File, str] | None = None,
) -> dict[str, Labelled]:
    """Decodes picture files that have these `classes`, or else the pictures in tables.

    A first pass finds the one size, and whether any picture has colour.
    """
    every = [(split, file) for split, members in splits.items() for file in members]
    step = 64 if classes else 1
    groups = [every[start : start + step] for start in range(0, len(every), step)]

    def read(file: File) -> Iterable[Picture]:
        if classes:
            return [(str(file), compression.read_bytes(file), None)]
        return _in_table(columns, file)

    def measure(draft: cache.Draft, split: str, where: str, content: bytes, label: Any) -> None:
        *shape, channels = pictures.decoded(content, where, None, size).shape
        first, other = draft.facts.setdefault("first", [shape, where.rpartition("/")[2]])
        if shape != first:
            raise UsageError(
                f"{where} differs in size from {other}, which is {first[0]} x {first[1]}. "
                f"To stretch them all, set Images.size = {first}."
            )
        draft.facts["channels"] = max(channels, draft.facts.get("channels", 1))

    def store(draft: cache.Draft, split: str, where: str, content: bytes, label: Any) -> None:
        pixels = pictures.decoded(content, where, draft.facts["channels"], size)
        draft.append(split, pixels[None])
        low, high = draft.facts.get("extremes", (255, 0))
        draft.facts["extremes"] = min(low, int(pixels.min())), max(high, int(pixels.max()))
        if label is not None:
            known = draft.facts.setdefault("labels", [])
            if label not in known:
                known.append(label)
            draft.append(f"{split} labels", np.array([known.index(label)], np.int32))

    def build(draft: cache.Draft) -> None:
        with cache.progress("Reading the images", 2 * len(every), " files") as bar:
            for action, group in draft.steps((a, x) for a in (measure, store) for x in groups):
                for split, file in group:
                    for picture in read(file):
                        action(draft, split, *picture)
                    bar.update()

    entry = cache.cached(name, cache.stamps(file for _, file in every), build)

    def labelled(split: str, members: Sequence[File]) -> Labelled:
        def place_of(n: int) -> str:
            return str(members[n]) if classes else f"{members[0].parent}, example {n} of {split}"

        if classes:
            labels: Any = [classes[file] for file in members]
        else:
            labels = np.array(entry.facts["labels"])[np.asarray(entry.arrays[f"{split} labels"])]
        images, extremes, keys = entry.arrays[split], entry.facts["extremes"], _keys(entry, split)
        return Labelled(images, labels, place_of, entry.digest, members, extremes, keys)

    return {split: labelled(split, x) for split, x in splits.items() if split in entry.arrays}


def _arrays(
    name: Any, every: list[File], size: Sequence[int] | None, split_by: SplitBy
) -> tuple[dict[str, Labelled], list[str]]:
    def build(draft: cache.Draft) -> None:
        splits = image_arrays.splits_in(every, split_by)
        divisor = image_arrays.divisor_of(splits.values())
        draft.facts = {"splits": [], "divisor": divisor or 1}
        for number, (split, (images, labels, where, used)) in enumerate(splits.items()):
            images = images if divisor is None else (images / divisor).astype("f4")
            digest, extremes = fingerprint([images]), [float(images.min()), float(images.max())]
            images = np.stack([pictures.fitted(x, size) for x in images]) if size else images
            draft.append(f"images{number}", images)
            draft.append(f"labels{number}", labels)
            draft.facts["splits"] += [[split, where, digest, [*map(every.index, used)], extremes]]

    entry, splits = cache.cached(name, cache.stamps(every), build), {}
    for number, (split, where, digest, used, extremes) in enumerate(entry.facts["splits"]):
        images = entry.arrays[f"images{number}"]
        labels = np.asarray(entry.arrays[f"labels{number}"])
        place_of = functools.partial("{}, example {}".format, where)
        members, keys = [every[n] for n in used], _keys(entry, f"images{number}")
        splits[split] = Labelled(images, labels, place_of, digest, members, extremes, keys)
    divisor = entry.facts["divisor"]
    note = f"The pixels were divided by {divisor:,}. Give arrays to classify in 0..1 too."
    return splits, [note] if divisor > 1 else []
