"""Layers that are matrix multiplications and look-ups."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.core import child, compute_dtype, param
from ginrail.core.variables import Initializer
from ginrail.errors import UsageError
from ginrail.layers.initializers import Constant, Normal, VarianceScaling
from ginrail.ranges import Count

Activation = Literal["relu", "gelu", "silu", "tanh"]

FAN_IN = VarianceScaling()
_UNIT_NORMAL = Normal(1.0)


@dataclass(frozen=True)
class Dense:
    """[..., inputs] -> [..., features], in the compute type."""

    features: Count
    bias: bool = True
    init: Initializer = FAN_IN

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = compute_dtype()
        kernel = param("kernel", (x.shape[-1], self.features), self.init)
        # As a plain matrix, the kernel's gradient needs no transposed copy of the input.
        y = x.reshape(-1, x.shape[-1]).astype(dtype) @ kernel.astype(dtype)
        if self.bias:
            # In float32, where the gradient's sum is both exact and quick.
            y = (y + param("bias", (self.features,), Constant())).astype(dtype)
        return y.reshape(*x.shape[:-1], self.features)


@dataclass(frozen=True)
class Embedding:
    """Integers [...] -> float32 [..., features]."""

    vocab_size: Count
    features: Count
    init: Initializer = _UNIT_NORMAL

    def __call__(self, tokens: jax.Array) -> jax.Array:
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UsageError(f"Embedding takes integer tokens, not {tokens.dtype}.")
        return jnp.take(self._table(), tokens, axis=0)

    def logits(self, x: jax.Array) -> jax.Array:
        """[..., features] -> [..., vocab_size], for an output layer that shares the table."""
        rows, table = (
            y.astype(compute_dtype()) for y in (x.reshape(-1, self.features), self._table())
        )
        return (rows @ table.T).reshape(*x.shape[:-1], self.vocab_size)

    def _table(self) -> jax.Array:
        return param("table", (self.vocab_size, self.features), self.init)


@dataclass(frozen=True)
class FeedForward:
    """Two dense layers around an activation, back to the input's width."""

    hidden: Count
    activation: Activation = "relu"
    bias: bool = True
    init: Initializer = FAN_IN
    output_init: Initializer = FAN_IN

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = child("up", Dense(self.hidden, self.bias, self.init))(x)
        hidden = getattr(jax.nn, self.activation)(hidden)
        return child("down", Dense(x.shape[-1], self.bias, self.output_init))(hidden)
