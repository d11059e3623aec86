"""Labelled images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ginrail.data import files, image_files, labels, tfds
from ginrail.data.indexed import Examples, Indexed, fingerprint
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Extent, Share, Source, Splits
from ginrail.data.tokenizers import Kept
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath, Natural


@dataclass(frozen=True)
class Images:
    """Images of one size as float32 [height, width, channels] in 0..1, with their classes.

    `path` has a folder for each class or idx files, or is an npz file or tfds:NAME. `size`
    stretches them all. Training can crop each image from a copy padded by `crop_padding` black
    pixels, and `flip` half of them left to right.
    """

    path: DataPath
    eval_split: str | None = None
    image_column: str = "image"
    label_column: str = "label"
    size: tuple[Count, Count] | None = None
    crop_padding: Natural = 0
    flip: bool = False

    def load(self, kept: Kept | None = None) -> Splits:
        dataset = tfds.find(self.path, self.eval_split)
        splits = self._from_tfds(dataset) if dataset else self._from_files(kept or {})
        if self.crop_padding or self.flip:
            return replace(splits, train=_Augmented(splits.train, self.crop_padding, self.flip))
        return splits

    def _from_files(self, kept: Kept) -> Splits:
        found, kept = image_files.read_splits(self.path, self.size, kept)
        origin = files.choose_eval_split(found, self.eval_split)
        parts = [found[name] for name in ("train", origin) if name]
        sources = [_Pixels(x.images, x.labels, np.arange(len(x.labels))) for x in parts]
        train, held_out = sources[0], sources[-1]
        if origin is None:
            last = labels.last_tenth(train.classes)
            train, held_out = (replace(train, members=np.flatnonzero(x)) for x in (~last, last))
        elif train.images.shape[1:] != held_out.images.shape[1:]:
            raise UsageError(f"The splits of {self.path} differ in size. Set Images.size.")
        counts = f"{len(train.members):,} images and {len(held_out.members):,} held out"
        return Splits(
            train,
            held_out if len(held_out.members) else None,
            "input",
            fingerprint([item for part in parts for item in (part.digest, part.labels)]),
            f"{self.path}, {counts} ({origin or files.LAST_TENTH})",
            None if origin else sources[0],
            kept=kept,
            extents=[labels.extent(part.labels, part.place_of) for part in parts],
        )

    def _from_tfds(self, dataset: tfds.Dataset) -> Splits:
        tf, columns = tensorflow(), (self.image_column, self.label_column)
        image = dataset.feature("Images.image_column", self.image_column)
        label = dataset.feature("Images.label_column", self.label_column)
        if None in image.shape and not self.size:
            raise UsageError(f"The images of {self.path} differ in size. Set Images.size.")

        def pick(records: Any) -> Any:
            return records.map(lambda record: {name: record[name] for name in columns})

        def decode(record: Any) -> tuple[Any, Any]:
            pixels = tf.cast(image.decode_example(record[self.image_column]), "float32") / 255
            pixels = tf.image.resize(pixels, self.size, antialias=True) if self.size else pixels
            return {"input": pixels}, record[self.label_column]

        def source(split: Any) -> Source:
            if dataset.is_streamed:
                return dataset.stream(split, pick, decode, (self.image_column,))
            return _RecordedPixels(dataset.indexed(split), columns, self.size)

        splits = dataset.described(*map(source, dataset.splits))
        if not (names := getattr(label, "names", None)):
            return splits
        extent = Extent("label", 0, len(names) - 1, lambda _: (self.path, len(names) - 1))
        return replace(splits, kept=labels.to_keep(names), extents=[extent])


def scaled(images: np.ndarray) -> np.ndarray:
    return np.asarray(images, np.float32) / (255 if images.dtype.kind in "iu" else 1)


@dataclass(frozen=True)
class _Pixels(Indexed):
    images: np.ndarray
    classes: np.ndarray
    members: np.ndarray

    def count(self, training: bool) -> int:
        return len(self.members)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        rows = self.members[indices]
        return {"input": scaled(self.images[rows])}, self.classes[rows]


@dataclass(frozen=True)
class _RecordedPixels(Indexed):
    records: Any
    columns: tuple[str, str]
    size: Sequence[int] | None

    def count(self, training: bool) -> int:
        return len(self.records)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        records = [self.records[index] for index in indices.tolist()]
        images, classes = ([record[name] for record in records] for name in self.columns)
        pixels = np.stack([image_files.fitted(image, self.size) for image in images])
        return {"input": scaled(pixels)}, np.array(classes)


@dataclass(frozen=True)
class _Augmented:
    source: Source
    padding: int
    flip: bool

    def shuffled(self, share: Share, seed: int, epoch: int, skip: int) -> Iterator[Examples]:
        for number, (features, target) in enumerate(self.source.shuffled(share, seed, epoch, skip)):
            # Drawn for the global batch, so that the number of hosts doesn't matter.
            rng = np.random.default_rng([seed, epoch, skip + number * share.batch_size, 1])
            choices = rng.integers(
                [2 * self.padding + 1] * 2 + [1 + self.flip], size=(share.batch_size, 3)
            )
            yield (
                {
                    **features,
                    "input": self._moved(np.asarray(features["input"]), choices[share.rows]),
                },
                target,
            )

    def in_order(self, share: Share, limit: int | None) -> Iterable[Any]:
        return self.source.in_order(share, limit)

    def _moved(self, images: np.ndarray, choices: np.ndarray) -> np.ndarray:
        _, height, width, _ = images.shape
        padded = np.pad(images, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        return np.stack(
            [
                image[top : top + height, left : left + width][:, :: -1 if flipped else 1]
                for image, (top, left, flipped) in zip(padded, choices, strict=True)
            ]
        )
