"""Records from Parquet and Arrow files, a batch at a time."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from ginrail.data.formats import compression, files
from ginrail.data.formats.files import File
from ginrail.errors import UsageError, first_line

_BATCH_ROWS = 256


def records(
    file: File, choose: Callable[[list[str]], list[str]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """With the columns that `choose` picks from the file's."""
    import pyarrow

    number = 0
    with compression.as_stored(file) as stored:
        if compression.is_compressed(file):
            stored = io.BytesIO(compression.read_bytes(file))
        try:
            for batch in _batches(file, stored, choose):
                for start in range(0, len(batch), _BATCH_ROWS):
                    for record in batch.slice(start, _BATCH_ROWS).to_pylist():
                        yield f"{file}, row {(number := number + 1)}", record
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UsageError(f"Can't read {file}: {first_line(error)}. Check the file.") from None


def _batches(file: File, stored: Any, choose: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if files.ending(file) == "parquet":
        table = parquet.ParquetFile(stored, buffer_size=compression.BLOCK_BYTES, pre_buffer=False)
        names = choose(table.schema_arrow.names)
        return table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
    # Feather is Arrow's file format. Hugging Face's datasets saves its stream format.
    is_file = stored.read(6) == b"ARROW1"
    stored.seek(0)
    opened = ipc.open_file(stored) if is_file else ipc.open_stream(stored)
    batches = map(opened.get_batch, range(opened.num_record_batches)) if is_file else opened
    names = choose(opened.schema.names)
    return (batch.select(names) for batch in batches)
