"""Low-rank adaptation (Hu et al., 2021) of the Dense layers and experts of any model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ginrail.base.params import Axes, Role
from ginrail.base.patterns import as_list, can_tell_indices_apart, covers
from ginrail.base.ranges import Count, Positive, Rate, check_fields
from ginrail.core import Variables, compute_dtype, param
from ginrail.core.frame import current_frame
from ginrail.core.transforms.stacking import UNSTACKED
from ginrail.layers.dropout import Dropout
from ginrail.layers.initializers import Constant, VarianceScaling

# The settings are a constant, so that whatever applies the variables applies the adapters too.
SETTINGS = "#lora"
DOWN, UP = "lora_a", "lora_b"
DROPOUT_RATE = "lora_dropout_rate"


@dataclass(frozen=True)
class LoRA:
    """Low-rank adaptation, as `Trainer.lora`: adds `scale * dropout(x) @ A @ B` to Dense layers.

    B starts at zero. Each expert has an A and a B of its own. All other parameters are frozen.

    Args:
        layers: patterns of the Dense layers to adapt.
        rank: of A and B.
        scale: what peft calls `lora_alpha / r`.
        dropout: the rate on the adapters' inputs.
        also_train: patterns of other parameters to train, such as a new head.
    """

    layers: str | Sequence[str] = "*"
    rank: Count = 8
    scale: Positive = 2.0
    dropout: Rate | None = None
    also_train: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        check_fields(self)


def install(lora: LoRA) -> None:
    """Before a model is initialised."""
    patterns, constants = tuple(as_list(lora.layers)), current_frame().constants
    constants[SETTINGS] = patterns, lora.rank, lora.scale, lora.dropout
    if can_tell_indices_apart(patterns):
        constants[UNSTACKED] = True


class Adapter(NamedTuple):
    down: jax.Array
    up: jax.Array
    scale: float
    dropout: float | None


def adapter(shape: Sequence[int], axes: Axes, role: Role | None) -> Adapter | None:
    """That of the running layer's kernel, which is [..., inputs, outputs], if it has one."""
    frame, dtype = current_frame(), compute_dtype()
    patterns, rank, scale, dropout = frame.constants.get(SETTINGS, ((), 0, 0, None))
    if not any(covers(pattern, frame.scope.path_of("kernel")) for pattern in patterns):
        return None
    axes = axes or (None, None)
    down = param(DOWN, (*shape[:-1], rank), VarianceScaling(1 / 3), dtype, (*axes[:-1], None), role)
    up_shape, up_axes = (*shape[:-2], rank, shape[-1]), (*axes[:-2], None, axes[-1])
    return Adapter(down, param(UP, up_shape, Constant(), dtype, up_axes, role), scale, dropout)


def low_rank_update(x: jax.Array, features: int, axes: Axes, role: Role | None) -> jax.Array | None:
    """What the Dense layer that is running adds to its output, if it has an adapter."""
    if not (own := adapter((x.shape[-1], features), axes, role)):
        return None
    x = Dropout(own.dropout, name=DROPOUT_RATE)(x)
    return (x.reshape(-1, x.shape[-1]).astype(compute_dtype()) @ own.down * own.scale) @ own.up


def is_adapter(path: str) -> bool:
    return path.rpartition("/")[2] in (DOWN, UP)


def merged(variables: Variables) -> Variables:
    """The same function with no adapters, each added to its kernel in float32."""
    if SETTINGS not in variables.constants:
        return variables
    params, scale = dict(variables.params), variables.constants[SETTINGS][2]
    for prefix in [path.removesuffix(DOWN) for path in params if path.endswith(DOWN)]:
        update = jnp.matmul(params.pop(prefix + DOWN), params.pop(prefix + UP), precision="highest")
        params[f"{prefix}kernel"] = params[f"{prefix}kernel"].astype(jnp.float32) + scale * update
    constants = {k: x for k, x in variables.constants.items() if k not in (SETTINGS, UNSTACKED)}
    return replace(variables, params=params, constants=constants)
