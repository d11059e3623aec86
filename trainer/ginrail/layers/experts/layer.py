"""The feed-forward layer whose tokens each visit a few of its experts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.axes import TENSOR, Divided
from ginrail.base.errors import UsageError
from ginrail.base.params import EXPERT, info_of
from ginrail.base.ranges import Count, Natural
from ginrail.core import (
    Layer,
    Variables,
    child,
    compute_dtype,
    examplewise,
    mode,
    param,
    random_bits,
    splittable,
)
from ginrail.core.frame import ByPath
from ginrail.core.keys import stir
from ginrail.core.slices import in_slices, shared, summed, tensor_parts
from ginrail.core.structure import Call, structure
from ginrail.core.variables import Initializer
from ginrail.layers import lora
from ginrail.layers.dense import FAN_IN, Activation, FeedForward, activation_of
from ginrail.layers.dropout import active_rate, drop
from ginrail.layers.experts.dispatch import Dispatch
from ginrail.layers.experts.grouped import Product, Tokens, run_experts
from ginrail.layers.experts.router import Router

_ROUTER = Router()


@splittable
@dataclass(frozen=True)
class Experts:
    """A mixture of experts, as a model's `feed_forward`: [batch, ..., features] -> the same.

    Each token gets the sum of its experts' outputs, weighted by their gates. None is ever dropped.

    Args:
        hidden: the hidden width of one expert.
        n_experts: how many there are to choose from.
        top_k: how many each token visits.
        n_shared: how many more experts every token visits, with a gate of 1.
        router: a `Router`, or a layer that is called as one is, and treats each position alone.
        activation, gated, init, output_init: each expert's, as in `FeedForward`. None has biases.
    """

    hidden: Count
    n_experts: Count = 8
    top_k: Count = 2
    n_shared: Natural = 0
    router: Layer = _ROUTER
    activation: Activation = "silu"
    gated: bool = True
    init: Initializer = FAN_IN
    output_init: Initializer = FAN_IN

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.top_k > self.n_experts:
            raise UsageError(
                f"Experts.top_k is {self.top_k}, but there are {self.n_experts} experts. Lower it, "
                "or raise Experts.n_experts."
            )
        tokens = x.reshape(len(jnp.atleast_2d(x)), -1, x.shape[-1])
        choices, gates = child("router", self.router)(tokens, self.n_experts, self.top_k)
        y = self._routed(tokens, choices, gates).reshape(x.shape)
        if hidden := self.n_shared * self.hidden:
            inits = self.init, self.output_init
            y += child("shared", FeedForward(hidden, self.activation, False, *inits, self.gated))(x)
        return y

    @examplewise
    def _routed(self, x: jax.Array, choices: jax.Array, gates: jax.Array) -> jax.Array:
        structure().divided.add(Divided(self.hidden, "hidden units", (TENSOR,)))
        width, hidden = x.shape[-1], self.hidden // tensor_parts()
        weights, noise = ByPath(), ByPath()
        up = Matrices((self.n_experts, width, hidden), ("model", "hidden"), self.init)
        down = Matrices((self.n_experts, hidden, width), ("hidden", "model"), self.output_init)
        for name, layer in {"up": up, "down": down, **({"gate": up} if self.gated else {})}.items():
            with in_slices(param_axis="hidden"):
                own, noise[name] = child(name, layer)(choices.shape)
            weights |= {f"{name}/{kind}": array for kind, array in own.items()}
        inputs = Tokens(shared(x.astype(compute_dtype())), shared(gates), noise), choices
        tokens, choices = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), inputs)
        dispatch = Dispatch.of(choices, self.n_experts)
        return summed(run_experts(self._expert, weights, tokens, dispatch, self.n_experts))

    def _expert(
        self, product: Product, weights: ByPath, x: jax.Array, gates: jax.Array, noise: Any
    ) -> jax.Array:
        def dense(name: str, x: jax.Array) -> jax.Array:
            def times(x: jax.Array, kind: str) -> jax.Array:
                return product(x, weights[f"{name}/{kind}"].astype(x.dtype))

            y = times(x, "kernel")
            if noise[name] is not None:
                bits, first, rate = noise[name]
                x = drop(x, stir(bits, first + jnp.arange(x.shape[-1])), rate)
            return y + times(times(x, lora.DOWN), lora.UP) if f"{name}/{lora.UP}" in weights else y

        # Weighted before the last product, whose output the backward pass then needn't keep.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def weighted(hidden: jax.Array, gate: jax.Array | None, gates: jax.Array) -> jax.Array:
            activation = activation_of(self.activation)
            hidden = activation(hidden) if gate is None else activation(gate) * hidden
            return (hidden * gates).astype(hidden.dtype)

        gate = dense("gate", x) if self.gated else None
        return dense("down", weighted(dense("up", x), gate, gates))


@splittable
@dataclass(frozen=True)
class Matrices:
    """A matrix for each expert, with its adapter and each assignment's noise for that."""

    shape: tuple[int, int, int]
    axes: tuple[str, str]
    init: Initializer

    def __call__(self, assignments: tuple[int, ...]) -> tuple[ByPath, Any]:
        # In decoding, only the experts that are visited are cast.
        axes, dtype = (EXPERT, *self.axes), None if mode() == "decode" else compute_dtype()
        weights = {"kernel": param("kernel", self.shape, self.init, dtype, axes, "hidden")}
        if not (adapter := lora.adapter(self.shape, axes, "hidden")):
            return weights, None
        weights |= {lora.DOWN: adapter.down * adapter.scale, lora.UP: adapter.up}
        if (rate := active_rate(lora.DROPOUT_RATE, adapter.dropout)) is None:
            return weights, None
        is_sliced = self.axes[0] == "hidden" and tensor_parts() > 1
        first_input = jax.lax.axis_index(TENSOR) * self.shape[1] if is_sliced else 0
        return weights, jnp.broadcast_arrays(random_bits(assignments), first_input, rate)


def idle_parameters(variables: Variables, calls: Mapping[str, Call]) -> int:
    """How many belong to the experts that a token doesn't visit."""
    return sum(
        x.size // layer.n_experts * (layer.n_experts - layer.top_k)
        for prefix, (layer, _) in calls.items()
        if isinstance(layer, Experts)
        for path, x in variables.params.items()
        if path.startswith(f"{prefix}/") and info_of(variables.constants, path).has_experts
    )
