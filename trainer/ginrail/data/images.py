"""Labelled images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ginrail.data import files, image_files, tfds
from ginrail.data.indexed import Examples, Rows, fingerprint
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Share, Source, Splits
from ginrail.errors import UsageError
from ginrail.ranges import DataPath, Natural


@dataclass(frozen=True)
class Images:
    """Images of one size as float32 [height, width, channels] in 0..1, with their classes.

    `path` is a folder of idx files, an npz file or tfds:NAME. Training can crop each image from
    a copy padded by `crop_padding` black pixels, and `flip` half of them left to right.
    """

    path: DataPath
    eval_split: str | None = None
    image_feature: str = "image"
    label_feature: str = "label"
    crop_padding: Natural = 0
    flip: bool = False

    def load(self) -> Splits:
        splits = self._from_tfds() if self.path.startswith(tfds.PREFIX) else self._from_files()
        if self.crop_padding or self.flip:
            return replace(splits, train=_Augmented(splits.train, self.crop_padding, self.flip))
        return splits

    def _from_files(self) -> Splits:
        found = image_files.read_splits(self.path)
        origin = files.choose_eval_split(found, self.eval_split)
        train, whole = found["train"], None
        if origin is None:
            whole, cut = _Pixels(*train), len(train[0]) * 9 // 10
            train, held_out = (train[0][:cut], train[1][:cut]), (train[0][cut:], train[1][cut:])
        else:
            held_out = found[origin]
        counts = f"{len(train[0]):,} images and {len(held_out[0]):,} held out"
        return Splits(
            _Pixels(*train),
            _Pixels(*held_out),
            "input",
            fingerprint([*train, *held_out]),
            f"{self.path}, {counts} ({origin or files.LAST_TENTH})",
            whole,
        )

    def _from_tfds(self) -> Splits:
        builder = tfds.prepared_builder(self.path)
        image = tfds.require_feature(builder, self.image_feature, "Images.image_feature")
        tfds.require_feature(builder, self.label_feature, "Images.label_feature")
        if None in image.shape:
            raise UsageError(
                f"The images of {self.path} differ in size. Resize them in a Pipeline."
            )

        def decode(record: Any) -> tuple[Any, Any]:
            pixels = image.decode_example(record["image"])
            return {"input": tensorflow().cast(pixels, "float32") / 255}, record["label"]

        def pick(record: Any) -> Any:
            return {"image": record[self.image_feature], "label": record[self.label_feature]}

        return tfds.splits_of(
            builder, self.eval_split, lambda data: data.map(pick), decode, (self.image_feature,)
        )


class _Pixels(Rows):
    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        scale = 255 if self.inputs.dtype.kind in "iu" else 1
        return {"input": self.inputs[indices].astype(np.float32) / scale}, self.targets[indices]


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
