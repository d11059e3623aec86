"""The feed-forward layer whose tokens each visit a few of its experts."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from ginrail.base.axes import EXPERT, TENSOR, Divided
from ginrail.base.errors import UsageError
from ginrail.base.params import TOP_K
from ginrail.base.ranges import Count
from ginrail.core import (
    Layer,
    child,
    compute_dtype,
    constant,
    examplewise,
    is_initializing,
    mode,
    param,
    random_bits,
    splittable,
)
from ginrail.core.frame import ByPath, current_frame
from ginrail.core.keys import stir
from ginrail.core.shards import OfStack, is_sharded
from ginrail.core.slices import in_slices, shared, summed, tensor_parts
from ginrail.core.structure import structure
from ginrail.core.variables import Initializer
from ginrail.layers import lora
from ginrail.layers.dense import FAN_IN, Activation, FeedForward, activated
from ginrail.layers.dropout import active_rate, drop
from ginrail.layers.experts.exchange import among_devices, own_experts
from ginrail.layers.experts.grouped import Product, Tokens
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
    n_shared: Count | Literal[0] = 0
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
        if is_initializing():
            constant(TOP_K, self.top_k)
        tokens = x.reshape(len(jnp.atleast_2d(x)), -1, x.shape[-1])
        choices, gates = child("router", self.router)(tokens, self.n_experts, self.top_k)
        y = self._routed(tokens, choices, gates).reshape(x.shape)
        if hidden := self.n_shared * self.hidden:
            inits = self.init, self.output_init
            y += child("shared", FeedForward(hidden, self.activation, False, *inits, self.gated))(x)
        return y

    @examplewise
    def _routed(self, x: jax.Array, choices: jax.Array, gates: jax.Array) -> jax.Array:
        weights, noise = self._matrices(x.shape[-1], choices.shape)
        inputs = Tokens(shared(x.astype(compute_dtype())), shared(gates), noise), choices
        tokens, choices = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), inputs)
        return summed(among_devices(self._expert, weights, tokens, choices, self.n_experts))

    def _matrices(self, width: int, assignments: tuple[int, ...]) -> tuple[ByPath, ByPath]:
        """This device's part of the weights, and their adapters' noise."""
        structure().divided.add(Divided(self.n_experts, "experts", (EXPERT,)))
        structure().divided.add(Divided(self.hidden, "hidden units", (TENSOR,)))
        weights, noise, hidden = ByPath(), ByPath(), self.hidden // tensor_parts()
        with own_experts(self.n_experts) as count:
            up = Matrices((count, width, hidden), ("model", "hidden"), self.init)
            down = Matrices((count, hidden, width), ("hidden", "model"), self.output_init)
            layers = {"up": up, "down": down} | ({"gate": up} if self.gated else {})
            for name, layer in layers.items():
                with in_slices(param_axis="hidden"):
                    own, noise[name] = child(name, layer)(assignments)
                weights |= {f"{name}/{kind}": array for kind, array in own.items()}
        return weights, noise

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
            hidden = activated(self.activation, hidden, gate)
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
        # In decoding, only the experts that are visited are cast, or copied from a stack of layers.
        axes, dtype = (EXPERT, *self.axes), None if mode() == "decode" else compute_dtype()
        weights: ByPath = {"kernel": param("kernel", self.shape, self.init, dtype, axes, "hidden")}
        stored = current_frame().params[current_frame().scope.path_of("kernel")]
        if mode() == "decode" and isinstance(stored, OfStack) and not is_sharded(stored):
            weights["kernel"] = stored
        if not (adapter := lora.factors(self.shape, axes, "hidden")):
            return weights, None
        weights |= {lora.DOWN: adapter.down * adapter.scale, lora.UP: adapter.up}
        if (rate := active_rate(lora.DROPOUT_RATE, adapter.dropout)) is None:
            return weights, None
        is_sliced = self.axes[0] == "hidden" and tensor_parts() > 1
        first_input = jax.lax.axis_index(TENSOR) * self.shape[1] if is_sliced else 0
        return weights, jnp.broadcast_arrays(random_bits(assignments), first_input, rate)
