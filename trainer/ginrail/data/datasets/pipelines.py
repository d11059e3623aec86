"""tf.data pipelines as sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ginrail.data.interface import DataSpec
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sources import Splits
from ginrail.data.loading.stream import as_pair
from ginrail.data.loading.tf_data import SHUFFLE_BUFFER, Records
from ginrail.data.tokenizers import Artifacts
from ginrail.ranges import Count


@dataclass(frozen=True)
class Pipeline:
    """Your own tf.data pipeline.

    Leave out shuffling, repeating and batching, which happen here so that resuming is exact, and
    use only stateless random operations.

    Args:
        train, eval: functions that return one epoch of (features, target) examples.
        input_name: the feature that the model takes, or several in order.
        shuffle_buffer: how many examples are shuffled at a time.
    """

    train: Callable[[], Any]
    eval: Callable[[], Any] | None = None
    input_name: str | tuple[str, ...] = "input"
    shuffle_buffer: Count = SHUFFLE_BUFFER

    @property
    def spec(self) -> DataSpec:
        names = self.input_name
        return DataSpec(inputs=(names,) if isinstance(names, str) else tuple(names))

    def load(self, kept: Artifacts | None = None) -> Splits:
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
