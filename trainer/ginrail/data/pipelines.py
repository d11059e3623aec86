"""tf.data pipelines as sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.data.indexed import fingerprint
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Share, Splits
from ginrail.data.stream import as_pair
from ginrail.ranges import Count

SHUFFLE_BUFFER = 16_384


@dataclass(frozen=True)
class Records:
    """A tf.data source. Every host passes over all records, and decodes only its own."""

    # From a seed for the order of its files, or None, to a dataset of records of one shape.
    open: Callable[[int | None], Any]
    # From a record to (features, target).
    decode: Callable[[Any], tuple[Any, Any]]
    shuffle_buffer: int = SHUFFLE_BUFFER

    def shuffled(self, share: Share, seed: int, epoch: int, skip: int) -> Any:
        order = int(np.random.default_rng([seed, epoch]).integers(1, 2**31 - 1))
        records = self.open(order).shuffle(self.shuffle_buffer, order, False).skip(skip)
        return self._own_rows(records.batch(share.batch_size, drop_remainder=True), share)

    def in_order(self, share: Share, limit: int | None) -> Any:
        return self._own_rows(self.open(None).take(limit or -1).batch(share.batch_size), share)

    def _own_rows(self, batches: Any, share: Share) -> Any:
        tf = tensorflow()

        def pick(*batch: Any) -> Any:
            count = tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]
            rows = tf.minimum(share.rows, count - 1)
            own = tf.nest.map_structure(lambda x: tf.gather(x, rows), batch)
            return own if len(own) > 1 else own[0], share.rows < count

        def decode(record: Any, is_real: Any) -> tuple[Any, Any]:
            features, target = self.decode(record)
            mask = tf.cast(features.get("mask", 1), tf.float32) * tf.cast(is_real, tf.float32)
            return {**features, "mask": mask}, target

        examples = batches.map(pick).unbatch().map(decode, tf.data.AUTOTUNE, deterministic=True)
        return examples.batch(len(share.rows))


@dataclass(frozen=True)
class Pipeline:
    """Your own tf.data pipeline: functions that return one epoch of (features, target) examples.

    Leave out shuffling, repeating and batching, which happen here so that resuming is exact,
    and use only stateless random operations.
    """

    train: Callable[[], Any]
    eval: Callable[[], Any] | None = None
    input_name: str | tuple[str, ...] = "input"
    shuffle_buffer: Count = SHUFFLE_BUFFER

    def load(self) -> Splits:
        tf = tensorflow()
        train = self.train()
        head = fingerprint(tf.nest.flatten(list(train.take(8).as_numpy_iterator())))
        return Splits(
            self._source(train),
            None if self.eval is None else self._source(self.eval()),
            self.input_name,
            f"{head}-{int(train.cardinality())}",
            "a tf.data pipeline",
        )

    def _source(self, dataset: Any) -> Records:
        def named(record: Any) -> tuple[Any, Any]:
            features, target = as_pair(record)
            return features if isinstance(features, Mapping) else {
                self.input_name: features
            }, target

        return Records(lambda _: dataset, named, self.shuffle_buffer)
