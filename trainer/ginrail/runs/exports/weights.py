"""The weights of an export in our own format, and the record that describes them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from ginrail.base.errors import RunFailure
from ginrail.base.paths import write_whole
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.parallel.layouts import Layout
from ginrail.runs.checkpoints.checksums import table_of, verify
from ginrail.runs.checkpoints.damage import Damaged, read_or_prove_damage
from ginrail.runs.checkpoints.restoring import Reader, stored_shapes
from ginrail.runs.exports import tensor_files
from ginrail.runs.folder import EXPORT, RunFolder
from ginrail.runs.lazy import from_storage, streamed
from ginrail.runs.record import FORMAT_VERSION, Record
from ginrail.runs.state import TrainState

T = TypeVar("T")

FILE = "weights.safetensors"


def write_weights(folder: RunFolder, variables: Variables, like: Variables) -> dict[str, Any]:
    """In the types of `like`, a few at a time. It returns what a record says of them."""
    arrays, shapes = TrainState(variables).by_name(), TrainState(like).by_name()
    # With the widest types first, each array is aligned.
    shapes = dict(sorted(shapes.items(), key=lambda item: -item[1].dtype.itemsize))
    table: dict[str, Any] = {}

    def converted() -> Iterator[np.ndarray]:
        for name, x in zip(shapes, streamed([arrays[name] for name in shapes]), strict=True):
            x = x.astype(shapes[name].dtype)
            table.update(table_of({name: x}))
            yield np.asarray(x)

    chunks = tensor_files.serialised(shapes, converted(), {"format_version": str(FORMAT_VERSION)})
    write_whole(folder.path / FILE, chunks)
    return table


def write_record(folder: RunFolder, record: Record) -> None:
    """Last of all, since it marks the export as whole."""
    record = replace(record, history=[], frozen=[], frozen_folder="", callbacks={}, kept=[])
    write_whole(folder.path / EXPORT, json.dumps(record.sealed(), indent=2).encode() + b"\n")


def read(folder: RunFolder, layout: Layout, reader: Reader[T]) -> T:
    def read_record() -> Record:
        return Record.unsealed(json.loads((folder.path / EXPORT).read_bytes()), folder.path)

    def read_arrays(shapes: ByPath) -> ByPath:
        found = read_or_prove_damage(
            lambda: list(tensor_files.read(folder.path / FILE, shapes)), folder.path
        )
        placed = jax.device_put(found, [x.sharding for x in shapes.values()])
        verify(arrays := dict(zip(shapes, placed, strict=True)), record.arrays)
        return arrays

    try:
        record = read_or_prove_damage(read_record, folder.path)
        shapes = stored_shapes(record).placed_shapes(layout)
        return reader(shapes.filled(from_storage(shapes.by_name(), read_arrays)), record)
    except Damaged as damage:
        raise RunFailure(
            f"The export {folder.path} is damaged: {damage}. Copy or export it again."
        ) from None
