"""A run's LoRA adapters as the files that peft opens."""

from collections import defaultdict
from typing import Any

import numpy as np

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.core import Variables
from ginrail.huggingface import peft
from ginrail.huggingface.exporting import METADATA, Files, as_json, rounded
from ginrail.huggingface.families import GPT2, Family, family_of
from ginrail.huggingface.fitting import fitting_family
from ginrail.layers import lora
from ginrail.runs.base_models import BaseModel
from ginrail.runs.lazy import fetched
from ginrail.runs.tensor_files import serialised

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
        raise UsageError("This run changed more than its adapters. Export the whole model.")
    fitting_family(model, base)
    family = family_of(base.requested, base.config)
    *_, scale, dropout = variables.constants[lora.SETTINGS]
    modules = _own_updates(family, variables)
    # The adapter that the run began from lies in its frozen weights, which peft won't have.
    for module, (down, up) in peft.updates_of(base).items():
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
    return {
        peft.WEIGHTS: serialised(arrays, arrays.values(), METADATA),
        hub.ADAPTER: as_json(config),
    }


def _own_updates(family: Family, variables: Variables) -> dict[str, list[peft.Update]]:
    """By module, before they are scaled. Several of our layers may be parts of one module."""
    modules = defaultdict(list)
    tensors = family.tensors({k: x for k, x in variables.params.items() if k.endswith("kernel")})
    factors = fetched({path: x for path, x in variables.params.items() if lora.is_adapter(path)})
    for prefix in (path.removesuffix(lora.UP) for path in factors if path.endswith(lora.UP)):
        if (tensor := tensors[f"{prefix}kernel"]).has_experts:
            raise UsageError(_NO_EXPERTS)
        down, up = (np.asarray(factors[prefix + x], np.float32).T for x in (lora.DOWN, lora.UP))
        up = np.pad(up, [(tensor.start, tensor.width - tensor.start - len(up)), (0, 0)])
        modules[peft.module_of(tensor)].append(peft.Update(down, up))
    return modules
