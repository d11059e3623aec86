"""Low-rank adaptation (Hu et al., 2021) of the Dense layers and experts of any model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ginrail.base.axes import TENSOR
from ginrail.base.params import Axes, Role
from ginrail.base.patterns import as_list, can_tell_indices_apart, covers
from ginrail.base.ranges import Count, Positive, Rate, check_fields
from ginrail.core import Variables, compute_dtype, param
from ginrail.core.frame import current_frame
from ginrail.core.slices import tensor_parts
from ginrail.core.transforms.stacking import UNSTACKED
from ginrail.layers.dropout import Dropout
from ginrail.layers.initializers import Constant, VarianceScaling

# The settings are a constant, so that whatever applies the variables applies the adapters too.
SETTINGS, TOKENS = "#lora", "#lora_tokens"
DOWN, UP = "lora_a", "lora_b"
# What is added to those tokens' rows of a table, or to their columns of a head's kernel.
ROWS = "lora_rows"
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
        new_tokens: whether to train the embedding's and the head's rows for tokens that are new to
            the model: added ones, and those of a chat template whose end token it doesn't stop at.
    """

    layers: str | Sequence[str] = "*"
    rank: Count = 8
    scale: Positive = 2.0
    dropout: Rate | None = None
    also_train: str | Sequence[str] = ()
    new_tokens: bool = True

    def __post_init__(self) -> None:
        check_fields(self)


def install(lora: LoRA, new_tokens: tuple[int, ...] = ()) -> None:
    """Gives adapters to the model that is about to be initialised."""
    patterns, constants = tuple(as_list(lora.layers)), current_frame().constants
    constants[SETTINGS] = patterns, lora.rank, lora.scale, lora.dropout
    if lora.new_tokens and new_tokens:
        constants[TOKENS] = new_tokens
    if can_tell_indices_apart(patterns):
        constants[UNSTACKED] = True


class Factors(NamedTuple):
    """A kernel's adapter, which adds `scale * down @ up` to it."""

    down: jax.Array
    up: jax.Array
    scale: float
    dropout: float | None


def factors(shape: Sequence[int], axes: Axes, role: Role | None) -> Factors | None:
    """The adapter of the running layer's kernel [..., inputs, outputs], if it has one."""
    frame, dtype = current_frame(), compute_dtype()
    patterns, rank, scale, dropout = frame.constants.get(SETTINGS, ((), 0, 0, None))
    if not any(covers(pattern, frame.scope.path_of("kernel")) for pattern in patterns):
        return None
    axes = axes or (None, None)
    down = param(DOWN, (*shape[:-1], rank), VarianceScaling(1 / 3), dtype, (*axes[:-1], None), role)
    up_shape, up_axes = (*shape[:-2], rank, shape[-1]), (*axes[:-2], None, axes[-1])
    return Factors(down, param(UP, up_shape, Constant(), dtype, up_axes, role), scale, dropout)


def low_rank_update(x: jax.Array, features: int, axes: Axes, role: Role | None) -> jax.Array | None:
    """What the Dense layer that is running adds to its output, if it has an adapter."""
    if not (own := factors((x.shape[-1], features), axes, role)):
        return None
    x = Dropout(own.dropout, name=DROPOUT_RATE)(x)
    return (x.reshape(-1, x.shape[-1]).astype(compute_dtype()) @ own.down * own.scale) @ own.up


class NewRows(NamedTuple):
    """An adapter of a few tokens. It starts at zero, and the table's gradient is never formed."""

    tokens: jax.Array
    # [tokens, features]
    rows: jax.Array

    def embedded(self, tokens: jax.Array) -> jax.Array:
        """What their embeddings gain."""
        return jnp.matmul(tokens[..., None] == self.tokens, self.rows, precision="highest")

    def scored(self, logits: jax.Array, x: jax.Array) -> jax.Array:
        """The logits [rows, vocabulary] of x, or this device's slice, with what they gain."""
        size = logits.shape[1]
        own = self.tokens - (jax.lax.axis_index(TENSOR) * size if tensor_parts() > 1 else 0)
        gains = x.astype(logits.dtype) @ self.rows.T.astype(logits.dtype)
        return logits.at[:, jnp.where(own < 0, size, own)].add(gains, mode="drop")


def new_rows(vocab_size: int, features: int, is_head: bool = False) -> NewRows | None:
    """The running layer's, if it has new tokens. A head with an adapter of its own needs none."""
    frame = current_frame()
    tokens = frame.constants.get(TOKENS) if SETTINGS in frame.constants else None
    if not tokens or max(tokens) >= vocab_size or frame.scope.path_of(UP) in frame.params:
        return None
    if is_head:
        rows = param(ROWS, (features, len(tokens)), Constant(), None, ("model", None), "output").T
    else:
        rows = param(ROWS, (len(tokens), features), Constant(), None, (None, "model"), "input")
    return NewRows(jnp.array(tokens), rows)


def is_factor(path: str) -> bool:
    return path.rpartition("/")[2] in (DOWN, UP)


def is_adapter(path: str) -> bool:
    return path.rpartition("/")[2] in (DOWN, UP, ROWS)


def with_adapters(variables: Variables, paths: Sequence[str]) -> Variables:
    """Only the parameters at `paths`, and the adapters that `merged` adds to them."""
    layers = [x.rpartition("/")[0] for x in paths if x.endswith(("kernel", "table"))]
    paths = [*paths, *(f"{layer}/{name}" for layer in layers for name in (DOWN, UP, ROWS))]
    params = {path: variables.params[path] for path in paths if path in variables.params}
    return Variables(params, constants=variables.constants)


def merged(variables: Variables) -> Variables:
    """The same function with no adapters, each added to its weight in float32."""
    if SETTINGS not in variables.constants:
        return variables
    params, scale = dict(variables.params), variables.constants[SETTINGS][2]
    for prefix in [path.removesuffix(DOWN) for path in params if path.endswith(DOWN)]:
        update = jnp.matmul(params.pop(prefix + DOWN), params.pop(prefix + UP), precision="highest")
        params[f"{prefix}kernel"] = params[f"{prefix}kernel"].astype(jnp.float32) + scale * update
    for prefix in [path.removesuffix(ROWS) for path in params if path.endswith(ROWS)]:
        tokens, is_table = jnp.array(variables.constants[TOKENS]), f"{prefix}table" in params
        path, index = (f"{prefix}table", tokens) if is_table else (f"{prefix}kernel", (..., tokens))
        params[path] = jnp.float32(params[path]).at[index].add(params.pop(prefix + ROWS))
    own = SETTINGS, TOKENS, UNSTACKED
    constants = {k: x for k, x in variables.constants.items() if k not in own}
    return replace(variables, params=params, constants=constants)
