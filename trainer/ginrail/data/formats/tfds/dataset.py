"""A prepared TFDS data set: which of its splits serve for what, and their records."""

import functools
import hashlib
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path
from ginrail.data.formats import cache, split_names
from ginrail.data.formats.layout import HIDDEN, LAST_TENTH, MOST_RECORDS, PART_OF_TRAIN, SplitBy
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Columns, TextRecord
from ginrail.data.lazy_tensorflow import tensorflow, tensorflow_datasets
from ginrail.data.loading.sources import IN_USE, Source, Splits
from ginrail.data.loading.tf_data import Streamed


class Dataset:
    """It validates on `eval_split`, or else on 'validation', or else on a part of `train`.

    `splits` are the two to stream, where that part is the end of `train`, which TFDS has shuffled.
    `by_side` are those to read in full.
    """

    def __init__(self, builder: Any, train: str, eval_split: str | None, split_by: SplitBy) -> None:
        self._builder, self._info = builder, builder.info
        self._by_content = split_by == "content"
        self.folder = str(builder.data_dir)
        self.stamp = cache.stamps([as_path(self.folder) / "dataset_info.json"])
        self.is_streamed = self._info.file_format.value != "array_record"
        self.is_in_order = self._by_content and self._info.disable_shuffling
        self.test: str | None = None
        if self._by_content:
            usual = self._named("validation", train) or PART_OF_TRAIN
            self.test = self._named("test", f"{train} {eval_split}")
        else:
            usual = "validation" if "validation" in self._info.splits else LAST_TENTH
        self.origin = eval_split or usual
        self._is_carved = self.origin in (PART_OF_TRAIN, LAST_TENTH)
        is_part = self._by_content and self.origin == PART_OF_TRAIN
        self.splits: tuple[Any, Any] = train, self.origin
        try:
            if is_part:
                count = self.count(train)
                parts = max(2, min(10, count), math.ceil(count / MOST_RECORDS))
                self.splits = _without_last(train, parts)
            elif self.origin == LAST_TENTH and train == "train":
                self.splits = "train[:90%]", LAST_TENTH
            elif self.origin == LAST_TENTH:
                self.splits, self.origin = _without_last(train, 10), "a tenth"
            self._sizes = list(map(self.count, self.splits))
        except (KeyError, ValueError, AssertionError) as error:
            raise UsageError(
                f"Can't read {train} and {self.origin} of '{builder.name}', which has the splits "
                f"{', '.join(self._info.splits)}: {first_line(error)}."
            ) from None
        if not all(self._sizes):
            raise UsageError(f"{train} or {self.origin} of '{builder.name}' is empty. Take more.")
        named = (train, None, self.test) if is_part else (*self.splits, self.test)
        self.by_side = {side: split for side, split in zip(IN_USE, named, strict=True) if split}

    def _named(self, wanted: str, taken: str) -> str | None:
        """The first of the data set's splits of that kind, unless it is `taken` for another use."""
        free = sorted(
            set(self._info.splits) - set(re.findall(r"\w+", taken)), key=lambda x: (len(x), x)
        )
        return next((name for name in free if split_names.read(name).split == wanted), None)

    def _held_out_against(self, split: Any) -> list[Any]:
        """The splits whose records have no place in this one."""
        train, validation = self.splits
        if not self._by_content:
            return []
        if split is train:
            return [validation, self.test] if self.test else [validation]
        is_part = split is validation and self.origin == PART_OF_TRAIN
        return [self.test] if is_part and self.test else []

    def _cached_keys(
        self, splits: list[Any], asked: str | None, keys_in: Callable[[Any], Iterable[np.ndarray]]
    ) -> np.ndarray:
        name = "keys", self.folder, list(map(str, splits)), asked
        return cache.cached_array(name, self.stamp, lambda: (x for y in splits for x in keys_in(y)))

    def feature(self, binding: str, name: str) -> Any:
        features = self._info.features
        if name not in features:
            raise UsageError(
                f"'{self._builder.name}' has no feature '{name}'. "
                f"Set {binding} to one of {', '.join(features.keys())}."
            )
        return features[name]

    def stream(
        self,
        split: Any,
        to_records: Callable[[Any], Any],
        decode: Callable[[Any], tuple[Any, Any]],
        undecoded: tuple[str, ...] = (),
        asked: str | None = None,
    ) -> Streamed:
        """For TFRecord, which can only be read in order. `asked` names the feature that the model
        is given: training leaves out the records that share it with a held-out one."""
        tf, others = tensorflow(), self._held_out_against(split) if asked else []

        def key_of(record: Any) -> Any:
            return tf.bitcast(tf.fingerprint(record[asked][None]), tf.int64)[0]

        def keys_in(other: Any) -> Iterable[np.ndarray]:
            return self._opened(other, None, undecoded).map(key_of).batch(1024).as_numpy_iterator()

        if not others:
            return Streamed(lambda seed: to_records(self._opened(split, seed, undecoded)), decode)
        keys = np.unique(self._cached_keys(others, asked, keys_in))
        pairs = tf.lookup.KeyValueTensorInitializer(keys, np.ones_like(keys))
        table = tf.lookup.StaticHashTable(pairs, 0, experimental_is_anonymous=True)

        def opened(seed: int | None) -> Any:
            records = self._opened(split, seed, undecoded)
            return to_records(records.filter(lambda record: table[key_of(record)] == 0))

        return Streamed(opened, decode)

    def members(self, split: Any, asked: str) -> np.ndarray:
        """For ArrayRecord: the indices of the records that `stream` would give."""

        def keys_in(other: Any) -> Iterator[np.ndarray]:
            for record in self.indexed(other):
                yield np.frombuffer(hashlib.sha256(record[asked].tobytes()).digest()[:8], "<i8")

        if not (others := self._held_out_against(split)):
            return np.arange(len(self.indexed(split)))
        own, held_out = (self._cached_keys(x, asked, keys_in) for x in ([split], others))
        return np.flatnonzero(~np.isin(own, held_out))

    def count(self, split: Any) -> int:
        return self._info.splits[split].num_examples

    def has_labels(self, split: str | None, column: str) -> bool:
        return bool(split) and next(self.rows(split, {"": column})).values[0] not in HIDDEN

    def indexed(self, split: Any) -> Any:
        """For ArrayRecord: a sequence of decoded records."""
        return self._builder.as_data_source(split)

    def rows(self, split: Any, columns: Columns) -> Iterator[TextRecord]:
        """As a table has them, with a class by its name if it has one."""
        features = {str(x): self.feature(binding, str(x)) for binding, x in columns.items()}

        def as_text(where: str, name: str, value: Any) -> str:
            if isinstance(value, bytes):
                return tables.as_text(where, name, value)
            if not np.isscalar(value) and getattr(value, "shape", None) != ():
                raise UsageError(
                    f"{where}: '{name}' is a list or an object. Choose a feature that is a text "
                    "or a number."
                )
            is_class = hasattr(features[name], "int2str") and value >= 0
            return features[name].int2str(int(value)) if is_class else str(value)

        records = (
            self._opened(split).as_numpy_iterator() if self.is_streamed else self.indexed(split)
        )
        for index, record in enumerate(records):
            where = f"{self._builder.name}, record {index} of {split}"
            texts = (as_text(where, x, record[x]) for x in map(str, columns.values()))
            yield TextRecord(where, tuple(texts))

    def described(self, train: Source, held_out: Source, test: Source | None = None) -> Splits:
        """These sources, with the data set's fingerprint and its line for the header."""
        info, sizes = self._info, self._sizes
        if self.is_in_order and self.origin == PART_OF_TRAIN:
            raise UsageError(
                f"'{info.name}' has no validation split and isn't shuffled, so its end may be "
                f"unlike the rest. Set eval_split to a slice, or to '{LAST_TENTH}' for that end."
            )
        contents = [(s.name, s.num_examples, s.num_bytes) for s in info.splits.values()]
        identity = repr([info.full_name, contents, sizes, list(map(str, self.splits))])
        origin = "the end of train" if self.origin == PART_OF_TRAIN else self.origin
        held = f"{sizes[1]:,} held out ({origin})"
        tested = f", {self.count(self.test):,} to test" if test else ""
        return Splits(
            train,
            held_out,
            "input",
            hashlib.sha256(identity.encode()).hexdigest()[:16],
            f"{info.full_name}, {sizes[0]:,} records and {held}{tested}",
            test=test,
            is_carved=self._is_carved,
        )

    def _opened(self, split: Any, seed: int | None = None, undecoded: tuple[str, ...] = ()) -> Any:
        tfds = tensorflow_datasets()
        dataset = self._builder.as_dataset(
            split,
            shuffle_files=seed is not None and not self._info.disable_shuffling,
            decoders={name: tfds.decode.SkipDecoding() for name in undecoded},
            read_config=tfds.ReadConfig(shuffle_seed=seed, try_autocache=False),
        )
        options = tensorflow().data.Options()
        options.deterministic = True
        return dataset.with_options(options)


def _without_last(split: str, parts: int) -> tuple[Any, Any]:
    """All but the last of so many equal parts, and that one."""
    *most, last = tensorflow_datasets().even_splits(split, parts)
    return functools.reduce(operator.add, most), last
