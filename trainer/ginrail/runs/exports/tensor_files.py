"""Safetensors files, an array at a time and in buckets too. The library writes only whole ones."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import safetensors.numpy
from etils import epath

from ginrail.base.paths import Chunks
from ginrail.core.frame import ByPath

_MOST_HEADER_BYTES = 10**8  # as in the library


def serialised(shapes: ByPath, arrays: Iterable[Any], metadata: Mapping[str, str]) -> Chunks:
    """The `arrays` have these shapes and types, in this order."""
    ends = itertools.accumulate((x.size * x.dtype.itemsize for x in shapes.values()), initial=0)
    header = {
        name: {"dtype": _name_of(x.dtype), "shape": x.shape, "data_offsets": offsets}
        for (name, x), offsets in zip(shapes.items(), itertools.pairwise(ends), strict=True)
    }
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for x in arrays:
        yield np.ravel(x).view(np.uint8).data


def read(path: epath.Path, shapes: ByPath) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        header, start = _header_of(file), file.tell()
        for name, x in shapes.items():
            file.seek(start + header[name]["data_offsets"][0])
            if len(content := file.read(size := x.size * x.dtype.itemsize)) < size:
                raise ValueError(f"{path.name} is cut short")
            yield np.frombuffer(content, x.dtype).reshape(x.shape)


def _header_of(file: IO[bytes]) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    return json.loads(file.read(min(length, _MOST_HEADER_BYTES)))


def _name_of(dtype: Any) -> str:
    return _header_of(io.BytesIO(safetensors.numpy.save({"x": np.zeros(1, dtype)})))["x"]["dtype"]
