"""Reading a model's safetensors a tensor at a time, each part straight to its device."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from tqdm import tqdm

from ginrail.base import hub
from ginrail.base.errors import UsageError, first_line
from ginrail.core.frame import ByPath
from ginrail.huggingface.families.base import HEAD, Family, Tensor, View
from ginrail.parallel import hosts
from ginrail.runs.lazy import lazily

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"

# Masks and frequencies that older releases of transformers saved, and that follow from the config.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_FLOATS = {"F64", "F32", "F16", "BF16"}


class _Stored(NamedTuple):
    """A tensor's file, the name of what holds it there, and where in that it lies."""

    file: Path
    name: str
    view: View


class Tensors:
    """`adapt` is given each part that is read, with its tensor and index, and may change it."""

    def __init__(self, name: str, family: Family, adapt: Callable[..., np.ndarray]) -> None:
        self._name, self._family, self._adapt = name, family, adapt
        folder = hub.snapshot(name, [WEIGHTS, INDEX, "model-*-of-*.safetensors"]).folder
        # By each tensor's full name.
        self._found: dict[str, _Stored] = {}
        for file in self._files(folder):
            try:
                self._list(file)
            except (OSError, safetensors.SafetensorError) as error:
                raise UsageError(
                    f"{name}: Can't read {file.name}: {first_line(error)}. Fetch it again."
                ) from None

    def open(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> ByPath:
        """Our parameters, `Lazy`, in these placed shapes. The files must have no others."""
        tensors = self._family.tensors(dict(wanted))
        if "head/kernel" not in wanted:
            self._drop_tied_head(tensors["embedding/table"].name)
        shapes = [tensor.shapes_for(wanted[path].shape) for path, tensor in tensors.items()]
        needed = {name: shape for own in shapes for name, shape in own.items()}
        if spare := self._found.keys() - needed.keys():
            raise UsageError(
                f"{self._name} has a tensor '{min(spare)}' that its config.json has no place for."
            )
        for name, shape in needed.items():
            if name not in self._found:
                raise UsageError(f"{self._name} lacks the tensor '{name}'. Fetch it again.")
            if (stored := self._found[name].view.shape) != shape:
                raise UsageError(
                    f"{self._name} has '{name}' as {stored}, but its config.json makes it {shape}."
                )

        def source(paths: list[str]) -> list[jax.Array]:
            # The largest first, while there is most room for its copies.
            order = sorted(paths, key=lambda path: -wanted[path].size)
            shown = tqdm(order, "Reading the weights", delay=5, disable=not hosts.is_primary())
            arrays = {path: self._array(tensors[path], wanted[path]) for path in shown}
            return [arrays[path] for path in paths]

        return lazily(dict(wanted), source)

    def _files(self, folder: Path) -> list[Path]:
        if (folder / WEIGHTS).exists():
            return [folder / WEIGHTS]
        if not (folder / INDEX).exists():
            raise UsageError(
                f"{self._name} has no {WEIGHTS}. ginrail never unpickles weights: convert them to "
                "safetensors, and name hf:FOLDER."
            )
        try:
            names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
            return [folder / Path(name).name for name in sorted(names)]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{self._name}: Its {INDEX} is damaged. Fetch it again.") from None

    def _list(self, file: Path) -> None:
        with safetensors.safe_open(file, "numpy") as opened:
            for name in opened.keys():  # noqa: SIM118
                if _BUFFERS.fullmatch(name):
                    continue
                stored = opened.get_slice(name)
                if stored.get_dtype() not in _FLOATS:
                    raise UsageError(
                        f"{self._name} has '{name}' as {stored.get_dtype()}. "
                        "Use a model that isn't quantised."
                    )
                for full, view in self._family.views(name, stored.get_shape()).items():
                    self._found[full] = _Stored(file, name, view)

    def _drop_tied_head(self, table: str) -> None:
        """A file may have the one tensor under either name, or both."""
        if HEAD not in self._found:
            return
        shape = self._found.setdefault(table, self._found[HEAD]).view.shape
        blocks = [
            (slice(i, min(i + 4096, shape[0])), slice(None)) for i in range(0, shape[0], 4096)
        ]
        if shape != self._found[HEAD].view.shape or not all(
            np.array_equal(self._part(table, x), self._part(HEAD, x)) for x in blocks
        ):
            raise UsageError(
                f"{self._name} ties '{HEAD}' to the embeddings, but has another. "
                "Set tie_word_embeddings to false in a copy, and name hf:FOLDER."
            )
        del self._found[HEAD]

    def _array(self, tensor: Tensor, like: jax.ShapeDtypeStruct) -> jax.Array:
        def read(tensor: Tensor, *index: slice) -> np.ndarray:
            x = self._part(tensor.name, index[::-1] if tensor.is_transposed else index)
            x = self._adapt(tensor, index, x.T if tensor.is_transposed else x)
            return np.ascontiguousarray(
                x.astype(np.float32) + tensor.shift if tensor.shift else x, like.dtype
            )

        def shard(index: Any) -> np.ndarray:
            *leading, last = (
                slice(*s.indices(n)[:2]) for s, n in zip(index, like.shape, strict=True)
            )
            last = _moved(last, tensor.start)
            if not tensor.has_experts:
                return read(tensor, *leading, last)
            experts = range(like.shape[0])[leading[0]]
            return np.stack([read(tensor.of_expert(i), leading[1], last) for i in experts])

        return jax.make_array_from_callback(like.shape, like.sharding, shard).block_until_ready()

    def _part(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        file, stored_name, view = self._found[name]
        # Opened anew each time, so that the pages that were read don't stay mapped.
        with safetensors.safe_open(file, "numpy") as opened:
            stored = opened.get_slice(stored_name)
            if view.expert is None:
                return stored[index]
            return stored[view.expert, _moved(index[0], view.first_row), index[1]]


def _moved(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
