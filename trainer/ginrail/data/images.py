"""Labelled images."""

from dataclasses import dataclass
from typing import Any

from ginrail.data import tfds
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Splits
from ginrail.errors import UsageError
from ginrail.ranges import DataPath


@dataclass(frozen=True)
class Images:
    """Images of one size as float32 [height, width, channels] in 0..1, with their classes."""

    path: DataPath
    eval_split: str | None = None
    image_feature: str = "image"
    label_feature: str = "label"

    def load(self) -> Splits:
        if not self.path.startswith(tfds.PREFIX):
            raise UsageError(f"Images come from TFDS, not from {self.path}. Use --data=tfds:NAME.")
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
