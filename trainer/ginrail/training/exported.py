"""The files of an export that hold its weights."""

import json
from dataclasses import replace

import jax
import safetensors.numpy

from ginrail.core import Variables
from ginrail.errors import RunFailure, UsageError, first_line
from ginrail.paths import write_whole
from ginrail.training.checksums import table_of, verify
from ginrail.training.devices import Layout
from ginrail.training.record import FORMAT_VERSION, Record
from ginrail.training.restoring import stored_shapes
from ginrail.training.run_folder import EXPORT, RunFolder
from ginrail.training.state import TrainState

WEIGHTS = "weights.safetensors"


def write_weights(folder: RunFolder, variables: Variables) -> None:
    arrays = jax.device_get(TrainState(variables).by_name())
    # Safetensors takes an array's memory as it lies, whatever its strides.
    arrays = {name: x.copy(order="C") for name, x in arrays.items()}
    content = safetensors.numpy.save(arrays, {"format_version": str(FORMAT_VERSION)})
    write_whole(folder.path / WEIGHTS, content)


def write_record(folder: RunFolder, record: Record, variables: Variables) -> None:
    """Last of all, since it marks the export as whole."""
    record = replace(record, arrays=table_of(TrainState(variables).by_name()), history=[])
    write_whole(folder.path / EXPORT, json.dumps(record.sealed(), indent=2).encode() + b"\n")


def read(folder: RunFolder, layout: Layout) -> tuple[TrainState, Record]:
    try:
        record = Record.unsealed(json.loads((folder.path / EXPORT).read_bytes()), folder.path)
        stored = safetensors.numpy.load((folder.path / WEIGHTS).read_bytes())
        shapes = stored_shapes(record)
        state = jax.device_put(shapes.filled(stored), shapes.shardings(layout))
        verify(state.by_name(), record.arrays)
    except UsageError:
        raise
    except Exception as error:  # Damage raises errors of any type.
        raise RunFailure(
            f"The export {folder.path} is damaged: {first_line(error)}. Copy or export it again."
        ) from None
    return state, record
