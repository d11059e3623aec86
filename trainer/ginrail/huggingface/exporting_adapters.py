"""A run's LoRA adapters as the files that peft opens."""

from collections import defaultdict
from typing import Any

import numpy as np

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.core import Variables
from ginrail.huggingface import peft
from ginrail.huggingface.exporting import METADATA, Files, as_json, rounded
from ginrail.huggingface.families import GPT2, Family, family_of, model_of
from ginrail.huggingface.importing import differences
from ginrail.layers import lora
from ginrail.runs.base_models import BaseModel
from ginrail.runs.exports.tensor_files import serialised
from ginrail.runs.lazy import fetched
from ginrail_models import DecoderLM

_NO_EXPERTS = (
    "peft adapts a layer's experts only as one fused stack, and ours are apart. Export the whole "
    "model, or train with LoRA.layers = 'blocks/*/attention'."
)


def adapter_files(
    model: Any, variables: Variables, base: BaseModel | None, also_trained: bool, dtype: str
) -> Files:
    if lora.SETTINGS not in variables.constants or base is None:
        raise UsageError(
            "An adapter needs a run with Trainer.lora, from hf:NAME. Export the whole model."
        )
    if also_trained:
        raise UsageError(
            f"This run differs from {base.requested} in more than its adapters: it began from "
            "other weights (Trainer.init_from), or trained other layers. Export the whole model."
        )
    _require_base_architecture(model, base)
    family = family_of(base.requested, base.config)
    *_, scale, dropout = variables.constants[lora.SETTINGS]
    modules = _own_updates(family, variables)
    # The adapter that the run began from lies in its frozen weights, which peft won't have.
    updates_before, rows_before = peft.changes_of(base)
    for module, (down, up) in updates_before.items():
        modules[module].append(peft.Update(down, up / scale))
    if any(".experts." in module for module in modules):
        raise UsageError(_NO_EXPERTS)
    # A module's updates become one of a higher rank.
    rank = max(sum(len(x.down) for x in updates) for updates in modules.values())
    arrays = {}
    for module, updates in modules.items():
        down, up = np.vstack([x.down for x in updates]), np.hstack([x.up for x in updates])
        spare = 0, rank - len(down)
        arrays[peft.DOWN.format(module)] = rounded(np.pad(down, [spare, (0, 0)]), dtype)
        arrays[peft.UP.format(module)] = rounded(np.pad(up, [(0, 0), spare]), dtype)
    tokens = _changed_tokens(family, variables, base, rows_before)
    rows = {peft.module_of(family.tensor(k)): _rows(variables, k, x) for k, x in tokens.items()}
    if both := rows.keys() & modules.keys():
        raise UsageError(
            f"peft can't give '{min(both)}' both an adapter and rows for new tokens. Export the "
            "whole model, or train with LoRA.layers = 'blocks'."
        )
    arrays |= {peft.ROWS.format(module): rounded(x, dtype) for module, x in rows.items()}
    name, revision = base.weights.removeprefix(hub.PREFIX), None
    if not name.startswith("/"):
        name, revision = name.split("@")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": dropout or 0.0,
        "target_modules": sorted(modules),
        "fan_in_fan_out": isinstance(family, GPT2),
    }
    config |= {peft.TOKENS: dict(zip(rows, tokens.values(), strict=True))} if rows else {}
    return {
        peft.WEIGHTS: serialised(arrays, arrays.values(), METADATA),
        hub.ADAPTER: as_json(config),
    }


def _require_base_architecture(model: Any, base: BaseModel) -> None:
    """peft builds the model from the base's config, whatever this run has changed of that."""
    found = list(differences(model, base).values())
    if type(model) is not DecoderLM:
        found = ["Trainer.model is no DecoderLM"]
    if found:
        raise UsageError(
            f"An adapter would be applied to {base.requested} as it is, but here "
            f"{'; '.join(found[:4])}. Export the whole model."
        )


def _own_updates(family: Family, variables: Variables) -> dict[str, list[peft.Update]]:
    """By module, before they are scaled. Several of our layers may be parts of one module."""
    modules = defaultdict(list)
    tensors = family.tensors({k: x for k, x in variables.params.items() if k.endswith("kernel")})
    factors = fetched({path: x for path, x in variables.params.items() if lora.is_factor(path)})
    for prefix in (path.removesuffix(lora.UP) for path in factors if path.endswith(lora.UP)):
        if (tensor := tensors[f"{prefix}kernel"]).has_experts:
            raise UsageError(_NO_EXPERTS)
        down, up = (np.asarray(factors[prefix + x], np.float32).T for x in (lora.DOWN, lora.UP))
        up = np.pad(up, [(tensor.start, tensor.width - tensor.start - len(up)), (0, 0)])
        modules[peft.module_of(tensor)].append(peft.Update(down, up))
    return modules


def _changed_tokens(
    family: Family, variables: Variables, base: BaseModel, before: dict[str, peft.Rows]
) -> dict[str, list[int]]:
    """By path, those whose rows were trained, now or `before`, or that peft's base will lack."""
    added = range(model_of(base.requested, base.config).vocab_size, base.least_vocab_size)
    found = {}
    for path in (x for x in (peft.TABLE, peft.HEAD_KERNEL) if x in variables.params):
        is_trained = f"{path.partition('/')[0]}/{lora.ROWS}" in variables.params
        trained = variables.constants[lora.TOKENS] if is_trained else ()
        if tokens := {*added, *trained, *before.get(peft.module_of(family.tensor(path)), ())}:
            found[path] = sorted(tokens)
    return found


def _rows(variables: Variables, path: str, tokens: list[int]) -> np.ndarray:
    x = lora.merged(fetched(lora.with_adapters(variables, [path]))).params[path]
    return np.asarray((x if path == peft.TABLE else x.T)[np.array(tokens)], np.float32)
