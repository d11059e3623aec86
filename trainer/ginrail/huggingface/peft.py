"""Reading the LoRA adapters that peft saves."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from ginrail.base import hub
from ginrail.base.errors import UsageError, first_line
from ginrail.core.frame import ByPath
from ginrail.huggingface.families import Family, Tensor
from ginrail.runs.base_models import BaseModel

WEIGHTS = "adapter_model.safetensors"
# A module's two factors, by its name.
DOWN, UP = "base_model.model.{}.lora_A.weight", "base_model.model.{}.lora_B.weight"
# Whatever its name says, this holds the rows themselves.
ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"
TOKENS = "trainable_token_indices"
# Our parameters that have such rows.
TABLE, HEAD_KERNEL = "embedding/table", "head/kernel"

# Those that are read, that the tensors show, or that matter only in training.
_UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules trainable_token_indices use_rslora
"""
# Any other setting must be off. PiSSA and its like start by changing the base's weights.
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class Update(NamedTuple):
    """`up @ down` is added to a weight of [outputs, inputs]."""

    down: np.ndarray
    up: np.ndarray


# What takes the place of some tokens' rows in an embedding or a head, by token.
Rows = dict[int, np.ndarray]


def digest_of(name: str) -> str:
    """Of the adapter's config and weights, by which a run tells that it has changed."""
    return _read(name).digest


def rows_needed(base: BaseModel) -> int:
    """How many rows the embedding needs for the tokens that an adapter trains."""
    listed = _tokens_in(base.name, _read(base.name).config) if base.adapter else {}
    return max((token + 1 for tokens in listed.values() for token in tokens), default=0)


def changes_of(base: BaseModel) -> tuple[dict[str, Update], dict[str, Rows]]:
    """What it changes of its base, by module. Nothing, unless it is an adapter."""
    if not base.adapter:
        return {}, {}
    config, file, digest = _read(base.name)
    if digest != base.adapter["digest"]:
        raise UsageError(f"{base.name} has changed since this run began from it. Restore it.")
    try:
        arrays = {k: x.astype(np.float32) for k, x in safetensors.numpy.load_file(file).items()}
    except safetensors.SafetensorError as error:
        raise UsageError(
            f"{base.name}: Can't read {WEIGHTS}: {first_line(error)}. Fetch it again."
        ) from None
    updates, rows, listed = {}, {}, _tokens_in(base.name, config)
    for key in list(arrays):
        if found := re.fullmatch(ROWS.format("(.+)"), key):
            tokens = next((x for name, x in listed.items() if found[1].endswith(name)), [])
            if arrays[key].shape[:1] == (len(tokens),):
                rows[found[1]] = dict(zip(tokens, arrays.pop(key), strict=True))
        if (found := re.fullmatch(DOWN.format("(.+)"), key)) and UP.format(found[1]) in arrays:
            down, up = arrays.pop(key), arrays.pop(UP.format(found[1]))
            updates[found[1]] = Update(down, up * _scale_of(found[1], len(down), config))
    if arrays:
        raise UsageError(
            f"{base.name} has a tensor '{min(arrays)}', which is neither a LoRA factor of a linear "
            f"layer nor the rows of its {TOKENS}. Merge it with peft, and name hf:FOLDER."
        )
    return updates, rows


class Merger:
    """Adds an adapter to its base's tensors, as parts of those are read."""

    def __init__(self, base: BaseModel, family: Family, shapes: ByPath) -> None:
        self._updates, rows = changes_of(base)
        sizes = {}
        for path, tensor in family.tensors(shapes).items():
            for name in tensor.shapes_for(shapes[path].shape) if path.endswith("kernel") else ():
                sizes[module_of(Tensor(name))] = shapes[path].shape[-2], tensor.width
        misfits = [
            module
            for module, (down, up) in self._updates.items()
            if (*down.shape[1:], len(up)) != sizes.get(module) or up.shape[1:] != (len(down),)
        ]
        # By path. They are set once the table has grown.
        self.rows: dict[str, Rows] = {}
        paths = {module_of(family.tensor(x)): x for x in (TABLE, HEAD_KERNEL) if x in shapes}
        for module, own in rows.items():
            if module in paths and {x.shape for x in own.values()} == {shapes[TABLE].shape[1:]}:
                self.rows[paths[module]] = own
            else:
                misfits.append(module)
        if misfits:
            raise UsageError(
                f"{base.name} adapts '{misfits[0]}', but {base.weights} has no weight of its own "
                f"of that name and size. Check base_model_name_or_path in {hub.ADAPTER}."
            )

    def __call__(self, tensor: Tensor, index: tuple[slice, ...], x: np.ndarray) -> np.ndarray:
        """`x` is that part of our array: [inputs, outputs], if it is a kernel."""
        if (update := self._updates.get(module_of(tensor))) is None:
            return x
        return x + update.down[:, index[0]].T @ update.up[index[1]].T


def module_of(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


class _Adapter(NamedTuple):
    config: dict[str, Any]
    file: Path
    digest: str


def _read(name: str) -> _Adapter:
    snapshot = hub.snapshot(name, [hub.ADAPTER, WEIGHTS])
    config = snapshot.settings(hub.ADAPTER) or {}
    for key, value in sorted(config.items()):
        if value and key not in _UNDERSTOOD.split() and value not in _ALLOWED.get(key, ()):
            raise UsageError(
                f"{name}: Its {hub.ADAPTER} sets '{key}' to {str(value)[:80]}, which ginrail "
                "doesn't implement. Merge it with peft, and name hf:FOLDER."
            )
    if not (file := snapshot.folder / WEIGHTS).exists():
        raise UsageError(
            f"{name} has no {WEIGHTS}. ginrail never unpickles weights: save it again with peft."
        )
    digest = hashlib.sha256(repr(config).encode() + file.read_bytes()).hexdigest()
    return _Adapter(config, file, digest)


def _tokens_in(name: str, config: Mapping[str, Any]) -> dict[str, list[int]]:
    """By the end of a module's name. A bare list is the embedding's."""
    found = config.get(TOKENS) or []
    listed = found if isinstance(found, dict) else {"": found}
    for tokens in listed.values():
        if not isinstance(tokens, list) or not all(type(x) is int and x >= 0 for x in tokens):
            raise UsageError(f"{name}: '{TOKENS}' in its {hub.ADAPTER} must list tokens' ids.")
    return listed


def _scale_of(module: str, rank: int, config: Mapping[str, Any]) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(own, config.get("lora_alpha", 8)) / rank ** (0.5 if config.get("use_rslora") else 1)
