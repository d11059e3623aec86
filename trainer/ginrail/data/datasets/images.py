"""Labelled images."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Le

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, DataPath, Natural
from ginrail.data.datasets import labels
from ginrail.data.formats import image_files, layout, pictures, tfds
from ginrail.data.formats.image_files import Labelled
from ginrail.data.formats.layout import HIDDEN
from ginrail.data.formats.records import tables
from ginrail.data.interface import DataSpec
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.indexed import Examples, Members, fingerprint
from ginrail.data.loading.sources import IN_USE, HostShard, Side, Source, Splits, ValueRange
from ginrail.data.preparation import prepared, splitting
from ginrail.data.preparation.findings import Findings
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.survey import Survey
from ginrail.data.tokenizers import Artifacts


@dataclass(frozen=True)
class Images:
    """Images of one size as float32 [height, width, channels] in 0..1, with their classes.

    Args:
        path: has a folder for each class or idx files, or is an npz file, Parquet or `tfds:NAME`.
        eval_split, split_by: as in `Text`.
        image_column, label_column: their names in a table or in TFDS.
        size: a [height, width] to stretch them all to.
        crop_padding: training crops each image at random from a copy padded by so many black
            pixels.
        flip: whether training flips half of them left to right.
    """

    path: DataPath
    eval_split: str | None = None
    image_column: str = "image"
    label_column: str = "label"
    size: tuple[Count, Count] | None = None
    crop_padding: Annotated[Natural, Le(4096)] = 0
    flip: bool = False
    split_by: layout.SplitBy = "content"

    @property
    def spec(self) -> DataSpec:
        return DataSpec("image classification")

    def load(self, kept: Artifacts | None = None) -> Splits:
        dataset = tfds.find(self.path, self.eval_split, self.split_by)
        splits = self._from_tfds(dataset, kept or {}) if dataset else self._from_files(kept or {})
        if self.crop_padding or self.flip:
            return replace(splits, train=_Augmented(splits.train, self.crop_padding, self.flip))
        return splits

    def _from_files(self, artifacts: Artifacts) -> Splits:
        data = prepared.read_or_make(self, artifacts)
        count = sum(name.startswith("images") for name in data.arrays)
        images = [data.arrays[f"images{number}"] for number in range(count)]
        classes = np.concatenate([data.arrays[f"classes{number}"] for number in range(count)])
        if "sides" in data.arrays:
            sides = np.asarray(data.arrays["sides"])
        else:  # A folder that was prepared in format 1.
            named = np.arange(len(classes)) >= len(images[0])
            sides = named if count > 1 else splitting.last_tenth(classes)

        def source(members: np.ndarray) -> Members | None:
            read = functools.partial(_examples, images, classes)
            return Members(members, read) if len(members) else None

        train, validation, test = (source(np.flatnonzero(sides == side)) for side in IN_USE)
        both = source(np.arange(len(classes))) if count == 1 else None
        return data.splits(self.path, (train, validation, both, test), "input", "examples", source)

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        if tfds.find(self.path, self.eval_split, self.split_by):
            raise UsageError(f"{self.path} is read as it is, and needs no preparing.")
        columns = {
            "Images.image_column": self.image_column,
            "Images.label_column": self.label_column,
        }
        found = image_files.read_splits(
            self.path, self.size, columns, self.eval_split, self.split_by
        )
        (train, validation, test), division = found.parts, found.division
        findings = Findings(found.notes)
        if validation:
            written = np.unique(validation.labels)
            labels.require_labelled(written, "Images", lambda: validation.place_of(0))
        if test and {str(label).strip() for label in np.unique(test.labels)} <= set(HIDDEN):
            findings.notes.append(f"{test.files[0]} has no labels, so there are no test/ figures.")
            test, division = None, division._replace(test=())
        present = {side: x for side, x in zip(IN_USE, (train, validation, test), strict=True) if x}
        if len({part.images.shape[1:] for part in present.values()}) > 1:
            raise UsageError(f"The splits of {self.path} differ in size. Set Images.size.")
        declared = tables.class_names(division.train, self.label_column)
        parts, artifacts = _numbered(list(present.values()), artifacts, declared)
        classes = np.concatenate([part.labels for part in parts])
        keys = np.concatenate([part.keys for part in parts])
        sides = np.repeat(np.array(list(present), np.uint8), [len(part.labels) for part in parts])
        if division.origin == layout.LAST_TENTH:
            sides[: len(parts[0].labels)] = splitting.last_tenth(parts[0].labels)
        identity = [item for part in parts for item in (part.digest, part.labels)]
        if self.split_by == "content":
            sides = splitting.sides_of(keys, sides, classes=classes)
            identity.append(sides)
        findings.details |= division.details()
        is_trained = sides == Side.TRAIN
        findings.classes(classes[is_trained], classes[~is_trained], labels.names_in(artifacts))
        _, height, _, channels = parts[0].images.shape
        low, high = np.divide(parts[0].extremes, _full_scale(parts[0].images))
        findings.pixels(low, high, channels)
        if height in (1, 3, 4) and channels > 4:
            findings.faults.append(
                f"The images are {list(parts[0].images.shape[1:])}, with their channels first. "
                "Put those last: np.moveaxis(images, 1, -1)."
            )
        arrays: dict[str, Any] = {"keys": keys, "sides": sides}
        for number, part in enumerate(parts):
            arrays |= {f"images{number}": part.images, f"classes{number}": part.labels}
        return Prepared(
            arrays,
            fingerprint(identity),
            f"{splitting.counted(sides, 'images', division.origin)}, {division.summary()}",
            artifacts,
            [labels.extent(part.labels, part.place_of) for part in parts],
            findings,
            {"is_carved": not validation},
        )

    def _from_tfds(self, dataset: tfds.Dataset, artifacts: Artifacts) -> Splits:
        tf, columns = tensorflow(), (self.image_column, self.label_column)
        image = dataset.feature("Images.image_column", self.image_column)
        label = dataset.feature("Images.label_column", self.label_column)
        if None in image.shape and not self.size:
            raise UsageError(f"The images of {self.path} differ in size. Set Images.size.")

        names, numbers = list(getattr(label, "names", None) or ()), None
        # The run's numbers, if it has all these classes in another order.
        if names and names != (known := labels.names_in(artifacts)) and set(names) <= set(known):
            # A missing label is -1, and stays so.
            names, numbers = known, np.array([*map(known.index, names), -1])

        def pick(records: Any) -> Any:
            return records.map(lambda record: {name: record[name] for name in columns})

        def decode(record: Any) -> tuple[Any, Any]:
            pixels = tf.cast(image.decode_example(record[self.image_column]), "float32") / 255
            pixels = tf.image.resize(pixels, self.size, antialias=True) if self.size else pixels
            number = record[self.label_column]
            number = number if numbers is None else tf.gather(numbers, number % len(numbers))
            return {"input": pixels}, number

        def read(records: Any, indices: np.ndarray) -> Examples:
            chosen = [records[index] for index in indices.tolist()]
            images, classes = ([record[name] for record in chosen] for name in columns)
            pixels = scaled(np.stack([pictures.fitted(x, self.size) for x in images]))
            return {"input": pixels}, np.array(classes) if numbers is None else numbers[classes]

        def source(split: Any) -> Source:
            if dataset.is_streamed:
                found = dataset.stream(split, pick, decode, (self.image_column,), self.image_column)
                needs_spread = dataset.is_in_order and split is not dataset.splits[0]
                return replace(found, count=dataset.count(split)) if needs_spread else found
            members = dataset.members(split, self.image_column)
            return Members(members, functools.partial(read, dataset.indexed(split)))

        test = dataset.test if dataset.has_labels(dataset.test, self.label_column) else None
        train, validation = map(source, dataset.splits)
        splits = dataset.described(train, validation, source(test) if test else None)
        if dataset.is_in_order and dataset.is_streamed:
            stream: Any = train
            train, faults = Survey.of_stream(self.path, stream, "input").mixed(stream)
            splits = replace(splits, train=train, faults=faults)
        if not names:
            return splits
        extent = ValueRange("label", 0, len(names) - 1, lambda _: (self.path, len(names) - 1))
        return replace(splits, kept=labels.as_artifacts(names), extents=[extent])


def scaled(images: np.ndarray) -> np.ndarray:
    return np.asarray(images, np.float32) / _full_scale(images)


def _full_scale(images: Any) -> int:
    return 255 if images.dtype.kind in "iu" else 1


def _numbered(
    splits: list[Labelled], artifacts: Artifacts, declared: Sequence[str]
) -> tuple[list[Labelled], Artifacts]:
    """With their classes as int32; and the names of those, to keep."""
    is_integer = all(np.asarray(split.labels).dtype.kind in "iu" for split in splits)
    if is_integer and set(np.unique(splits[0].labels)) != {-1, 1}:
        return [x._replace(labels=np.array(x.labels, np.int32)) for x in splits], {}
    numbered = []
    for split in splits:
        written, codes = np.unique(split.labels, return_inverse=True)
        classes, artifacts = labels.numbered(
            list(map(str, written)), codes, split.place_of, artifacts, declared
        )
        numbered.append(split._replace(labels=classes))
    return numbered, artifacts


def _examples(images: Sequence[Any], classes: np.ndarray, rows: np.ndarray) -> Examples:
    """There is an array of `images` for each named split, which the rows count through."""
    pixels, first = np.empty((len(rows), *images[0].shape[1:]), np.float32), 0
    for array in images:
        if (is_here := (first <= rows) & (rows < first + len(array))).any():
            own = rows[is_here] - first
            pixels[is_here] = scaled(np.concatenate(stored_arrays.spans(array, own, own + 1)))
        first += len(array)
    return {"input": pixels}, classes[rows]


@dataclass(frozen=True)
class _Augmented:
    source: Source
    padding: int
    flip: bool

    @property
    def epoch_size(self) -> int | None:
        return getattr(self.source, "epoch_size", None)

    def shuffled(self, shard: HostShard, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        for number, (features, target) in enumerate(self.source.shuffled(shard, seed, epoch, skip)):
            # Drawn for the global batch, so that the number of hosts doesn't matter.
            rng = np.random.default_rng([seed, epoch, skip + number * shard.batch_size, 1])
            counts = 2 * self.padding + 1, 2 * self.padding + 1, 1 + self.flip
            choices = rng.integers(counts, size=(shard.batch_size, 3))[shard.rows]
            yield {**features, "input": self._moved(np.asarray(features["input"]), choices)}, target

    def in_order(self, shard: HostShard, limit: int | None) -> Iterable[Any]:
        return self.source.in_order(shard, limit)

    def _moved(self, images: np.ndarray, choices: np.ndarray) -> np.ndarray:
        _, height, width, _ = images.shape
        padded = np.pad(images, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        return np.stack(
            [
                image[top : top + height, left : left + width][:, :: -1 if flipped else 1]
                for image, (top, left, flipped) in zip(padded, choices, strict=True)
            ]
        )
