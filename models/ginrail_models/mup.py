"""muP (Yang et al., 2022): how a language model's parameters start, and grow, with its width.

The multipliers of attention's scores and of the logits are folded into weights from the start, so
`base_width` changes no forward pass. Decoding, adapters and exports need know nothing of it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp

from ginrail import UsageError
from ginrail.base.params import ParamInfo, parametrization
from ginrail.core import Layer, is_initializing
from ginrail.core.frame import current_frame
from ginrail.core.variables import Initializer
from ginrail.layers import LayerNorm, Normal, RMSNorm, lora

if TYPE_CHECKING:
    from ginrail_models import DecoderLM, ReformerLM

Method = TypeVar("Method", bound=Callable[..., tuple[jax.Array, Layer]])

_WIDE_AXES = {"model", "hidden", "heads"}
# By role: whether a matrix's inputs, and its outputs, grow with the width.
_GROWS = {"input": (False, True), "hidden": (True, True), "output": (True, False)}


def by_base_width(features_and_head: Method) -> Method:
    """Makes the parameters of both parts by the rules of muP."""

    @functools.wraps(features_and_head)
    def parametrized(model: Any, *inputs: Any, **named: Any) -> tuple[jax.Array, Layer]:
        if model.base_width in (None, model.d_model) or not is_initializing():
            return features_and_head(model, *inputs, **named)
        rules = _Rules(model)
        with rules.applied():
            features, head = features_and_head(model, *inputs, **named)
        return features, rules.applied()(head)

    return cast(Method, parametrized)


class _Rules:
    def __init__(self, model: "DecoderLM | ReformerLM") -> None:
        self._model, self._prefix = model, current_frame().scope.path_of("")
        self._ratio = model.d_model / cast(int, model.base_width)
        self._multipliers = _multipliers(model, self._ratio)
        self._kernels: dict[str, tuple[bool, bool]] = {}
        _require_base_heads(model, self._ratio)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = parametrization.set(self._scaled)
        try:
            yield
        finally:
            parametrization.reset(token)

    def _scaled(
        self, path: str, shape: tuple[int, ...], info: ParamInfo, init: Initializer
    ) -> tuple[ParamInfo, Initializer]:
        layer, _, name = path.removeprefix(self._prefix).rpartition("/")
        if not info.is_matrix(len(shape)):
            grows = False, "vocab" not in info.axes
        elif lora.is_factor(path):  # Its rank stays, and its other side is its kernel's.
            inputs, outputs = self._kernels.get(layer, (True, True))
            grows = (inputs, False) if name == lora.DOWN else (False, outputs)
        else:
            grows = self._kernels[layer] = self._growing_sides(path, shape, info)
        wider_in, wider_out = (self._ratio if side else 1 for side in grows)
        found = (x for pattern, x in self._multipliers.items() if re.fullmatch(pattern, layer))
        multiplier = 1 if name == lora.DOWN else next(found, 1)
        info = info._replace(wider_in=wider_in, wider_out=wider_out, multiplier=multiplier)
        return info, functools.partial(_initial, path, info, init)

    def _growing_sides(self, path: str, shape: tuple[int, ...], info: ParamInfo) -> Any:
        if info.role:
            return _GROWS[info.role]
        if path.startswith(f"{self._prefix}positions/") and not path.endswith("/kernel"):
            return _GROWS["input"]
        names = info.axes[-2:] or (None, None)
        grows = tuple(
            name in _WIDE_AXES or (name != "vocab" and size >= self._model.d_model)
            for name, size in zip(names, shape[-2:], strict=True)
        )
        if not all(grows) and _WIDE_AXES.isdisjoint(names):
            raise UsageError(
                f"muP can't tell which sides of '{path}', {list(shape)}, grow with the width. Give "
                "it a role: 'hidden' for both, 'input' for its outputs, 'output' for its inputs, "
                "or 'vector' if it only scales or shifts each feature."
            )
        return grows


def _multipliers(model: "DecoderLM | ReformerLM", ratio: float) -> dict[str, float]:
    """muP's multipliers, each by a pattern of the layer whose weights it is folded into."""
    found = {}
    if model.d_head is None:  # Scores fall as 1 / d_head, and not as its root.
        power = -1 if getattr(model, "attention_scale", None) else -0.5
        found[r"blocks/\d+/attention/query" + "_norm" * bool(model.qk_norm)] = ratio**power
    if getattr(model, "tied", False):  # The table is the input's, so the last norm shrinks.
        found["norm"] = 1 / ratio
    if any(x.endswith("norm") for x in found) and type(model.norm) not in (RMSNorm, LayerNorm):
        raise UsageError(
            "With tied embeddings, or qk_norm and no d_head, muP scales the norm's weights. "
            f"Make {type(model).__name__}.norm an RMSNorm or a LayerNorm."
        )
    return found


def _require_base_heads(model: "DecoderLM | ReformerLM", ratio: float) -> None:
    name, base = type(model).__name__, cast(int, model.base_width)
    if model.d_head is None and base % model.n_heads:
        raise UsageError(
            f"{name}.base_width = {base} doesn't divide among {model.n_heads} heads. If the "
            f"number of heads grows with the width, bind {name}.d_head."
        )
    if model.d_head and (heads := model.n_kv_heads or model.n_heads) < ratio:
        raise UsageError(
            f"With {name}.d_head bound, the heads grow with the width, but {heads} would be under "
            f"one at base_width = {base}. Use more heads, or a wider base, or unbind d_head."
        )


def _initial(
    path: str, info: ParamInfo, init: Initializer, key: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """A parameter's first value. Its entries are as large as the base model's times muP's factor,
    however `init` depends on the shape."""
    x = jnp.asarray(init(key, shape))
    # 1 for an input, 1 / sqrt(ratio) for a hidden matrix, and 1 / ratio for an output.
    factor = info.multiplier * info.wider_in ** (-1 if info.wider_out == 1 else -0.5)
    if isinstance(init, Normal) or not info.is_matrix(len(shape) + info.has_experts):
        return x * factor
    sides = shape[-2] / info.wider_in, shape[-1] / info.wider_out
    base_shape = *shape[:-2], *(max(1, round(side)) for side in sides)
    if (base := jnp.asarray(init(key, base_shape))).shape != base_shape:
        raise UsageError(
            f"muP can't scale '{path}', whose initializer ignores the shape, as an adapter's "
            "does. Write that layer with ginrail's own, or unbind base_width."
        )
    ours, theirs = (jnp.square(y).mean() for y in (x, base))
    return x * factor * jnp.sqrt(theirs / jnp.where(ours == 0, 1, ours))
