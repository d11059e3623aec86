"""Data sets from TensorFlow Datasets, named as tfds:NAME."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from typing import Any

from ginrail.data.files import LAST_TENTH
from ginrail.data.lazy_tensorflow import tensorflow, tensorflow_datasets
from ginrail.data.pipelines import Records
from ginrail.data.sources import Splits
from ginrail.errors import UsageError, did_you_mean, first_line

PREFIX = "tfds:"


def prepared_builder(path: str) -> Any:
    """The builder for tfds:NAME, with its data downloaded if it wasn't yet."""
    tfds, name = tensorflow_datasets(), path.removeprefix(PREFIX)
    try:
        builder = tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        known = tfds.list_builders(with_community_datasets=False)
        reason = (
            did_you_mean(name, known)
            if name.split("/")[0] not in known
            else f" {first_line(error)}."
        )
        raise UsageError(f"TFDS has no data set '{name}'.{reason}") from None
    if not builder.is_prepared():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare()
        except Exception as error:
            raise UsageError(
                f"TFDS couldn't prepare '{name}': {first_line(error)}.\n"
                "Check the network, or point TFDS_DATA_DIR at a folder where it is prepared."
            ) from None
    return builder


def splits_of(
    builder: Any,
    eval_split: str | None,
    to_records: Callable[[Any], Any],
    decode: Callable[[Any], tuple[Any, Any]],
    undecoded: tuple[str, ...] = (),
) -> Splits:
    """Holds out `eval_split`, or else 'validation', or else the last 10% of 'train'."""
    tfds, info = tensorflow_datasets(), builder.info
    eval_split = eval_split or ("validation" if "validation" in info.splits else None)
    names = (
        ("train", eval_split)
        if eval_split not in (None, LAST_TENTH)
        else ("train[:90%]", LAST_TENTH)
    )
    try:
        sizes = [info.splits[name].num_examples for name in names]
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"Can't read {' and '.join(names)} of '{builder.name}', which has the splits "
            f"{', '.join(info.splits)}: {first_line(error)}."
        ) from None

    def source(split: str) -> Records:
        def open_split(seed: int | None) -> Any:
            dataset = builder.as_dataset(
                split,
                shuffle_files=seed is not None,
                decoders={name: tfds.decode.SkipDecoding() for name in undecoded},
                read_config=tfds.ReadConfig(shuffle_seed=seed, try_autocache=False),
            )
            options = tensorflow().data.Options()
            options.deterministic = True
            return to_records(dataset.with_options(options))

        return Records(open_split, decode)

    contents = [
        info.full_name,
        *((s.name, s.num_examples, s.num_bytes) for s in info.splits.values()),
    ]
    return Splits(
        source(names[0]),
        source(names[1]),
        "input",
        hashlib.sha256(repr(contents).encode()).hexdigest()[:16],
        f"{info.full_name}, {sizes[0]:,} records and {sizes[1]:,} held out ({names[1]})",
    )


def require_feature(builder: Any, name: str, binding: str) -> Any:
    features = builder.info.features
    if name not in features:
        raise UsageError(
            f"'{builder.name}' has no feature '{name}'. "
            f"Set {binding} to one of {', '.join(features.keys())}."
        )
    return features[name]
