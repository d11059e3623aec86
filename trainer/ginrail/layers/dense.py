"""Layers that are matrix multiplications and look-ups."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.base.axes import TENSOR, Divided
from ginrail.base.errors import UsageError
from ginrail.base.params import Axes, Role
from ginrail.base.ranges import Count
from ginrail.core import Layer, child, compute_dtype, mode, param, splittable
from ginrail.core.slices import in_slices, over_vocabulary, shared, summed, tensor_parts
from ginrail.core.structure import structure
from ginrail.core.transforms.lifted import under
from ginrail.core.variables import Initializer
from ginrail.layers.initializers import Constant, Normal, VarianceScaling
from ginrail.layers.lora import low_rank_update, new_rows

Activation = Literal["relu", "gelu", "silu", "tanh", "exact_gelu", "squared_relu"]

FAN_IN = VarianceScaling()
_UNIT_NORMAL = Normal(1.0)


@splittable
@dataclass(frozen=True)
class Dense:
    """[..., inputs] -> [..., features], in the compute type.

    Args:
        features: the size of the output.
        bias: whether to add one.
        init: the kernel's initializer.
        axes, role: the kernel's, as in `param`.
    """

    features: Count
    bias: bool = True
    init: Initializer = FAN_IN
    axes: Axes = ()
    role: Role | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self._is_head:
            return over_vocabulary(self.to_slice, x, self.features)
        return self._biased(self._product(x, self.features), x)

    def to_slice(self, x: jax.Array) -> jax.Array:
        # Under tensor parallelism, this device's slice of the outputs for a `shared` input.
        with in_slices(param_axis=self.axes[1]):
            return self._biased(self._product(x, -(-self.features // tensor_parts())), x)

    def from_slice(self, x: jax.Array) -> jax.Array:
        # All the outputs, from this device's slice of the inputs.
        with in_slices(param_axis=self.axes[0], by_features=True):
            y = self._product(x, self.features)
        return self._biased(summed(y), x)

    @property
    def _is_head(self) -> bool:
        return "vocab" in self.axes[1:] and self.axes[0] != "vocab"

    def _product(self, x: jax.Array, features: int) -> jax.Array:
        dtype, shape = compute_dtype(), (x.shape[-1], features)
        kernel = param("kernel", shape, self.init, dtype, axes=self.axes, role=self.role)
        # As a plain matrix, the kernel's gradient needs no transposed copy of the input.
        y = x.reshape(-1, x.shape[-1]).astype(dtype) @ kernel
        update = low_rank_update(x, features, self.axes, self.role)
        if self._is_head and (new := new_rows(self.features, x.shape[-1], is_head=True)):
            y = new.scored(y, x.reshape(-1, x.shape[-1]))
        return y if update is None else y + update

    def _biased(self, y: jax.Array, x: jax.Array) -> jax.Array:
        if self.bias:
            # In float32, where the gradient's sum is both exact and quick.
            y = (y + param("bias", y.shape[1:], Constant(), axes=self.axes[1:])).astype(y.dtype)
        return y.reshape(*x.shape[:-1], y.shape[1])


@splittable
@dataclass(frozen=True)
class Embedding:
    """Integers [...] -> float32 [..., features].

    Args:
        vocab_size: the number of rows in the table.
        features: the size of each.
        init: the table's initializer.
    """

    vocab_size: Count
    features: Count
    init: Initializer = _UNIT_NORMAL

    def __call__(self, tokens: jax.Array) -> jax.Array:
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UsageError(f"Embedding takes integer tokens, not {tokens.dtype}.")
        rows, new = self._rows(tokens), new_rows(self.vocab_size, self.features)
        return rows + new.embedded(tokens) if new else rows

    def logits(self, x: jax.Array) -> jax.Array:
        """[..., features] -> [..., vocab_size], for an output layer that shares the table."""
        return over_vocabulary(self._scores, x, self.vocab_size)

    def _rows(self, tokens: jax.Array) -> jax.Array:
        # Shards are gathered in the compute type, but a token's gradients are summed in float32.
        table = self._table().astype(jnp.float32)
        if tensor_parts() == 1:
            return jnp.take(table, tokens, axis=0)
        # As `take` has it: a negative token counts from the end, and an unknown one gives NaN.
        tokens = tokens.astype(jnp.int32)[..., None]
        tokens += self.vocab_size * (tokens < 0)
        own = tokens - jax.lax.axis_index(TENSOR) * len(table)
        rows = jnp.take(table, own[..., 0], axis=0, mode="clip")
        rows = summed(jnp.where((own >= 0) & (own < len(table)), rows, 0))
        return jnp.where((tokens >= 0) & (tokens < self.vocab_size), rows, jnp.nan)

    def _scores(self, x: jax.Array) -> jax.Array:
        rows, table = x.reshape(-1, self.features).astype(compute_dtype()), self._table()
        if len(rows) == 1:  # As in decoding. XLA's product takes a CPU three times as long.
            y = (table.astype(jnp.float32) * rows).sum(1).astype(rows.dtype)[None]
        else:
            y = rows @ table.T
        if new := new_rows(self.vocab_size, self.features):
            y = new.scored(y, rows)
        return y.reshape(*x.shape[:-1], len(table))

    def _table(self) -> jax.Array:
        """The table, or under tensor parallelism this device's rows."""
        shape, dtype = (-(-self.vocab_size // tensor_parts()), self.features), compute_dtype()
        with in_slices(param_axis="vocab"):
            return param("table", shape, self.init, dtype, axes=("vocab", "model"), role="input")


@splittable
@dataclass(frozen=True)
class FeedForward:
    """Two dense layers around an activation: [..., features] -> the same.

    Args:
        hidden: the width between them.
        activation: `'relu'`, `'squared_relu'`, `'gelu'` (by tanh), `'exact_gelu'`, `'silu'` or
            `'tanh'`.
        bias: whether the dense layers have one.
        init, output_init: the initializers of the kernels into and out of the hidden layer.
        gated: whether the activation of a third dense layer multiplies the first, which with
            `'silu'` is SwiGLU.
    """

    hidden: Count
    activation: Activation = "relu"
    bias: bool = True
    init: Initializer = FAN_IN
    output_init: Initializer = FAN_IN
    gated: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        up = Dense(self.hidden, self.bias, self.init, ("model", "hidden"), "hidden")
        down = Dense(x.shape[-1], self.bias, self.output_init, ("hidden", "model"), "hidden")
        structure().divided.add(Divided(self.hidden, "hidden units", (TENSOR,)))
        x = shared(x, compute_dtype())
        hidden = child("up", up).to_slice(x)
        gate = child("gate", up).to_slice(x) if self.gated else None

        def finish(hidden: jax.Array, gate: jax.Array | None) -> jax.Array:
            return child("down", down).from_slice(activated(self.activation, hidden, gate))

        if mode() != "train":
            return finish(hidden, gate)
        # The backward pass would otherwise keep six arrays of the hidden width, to save little.
        return under(functools.partial(jax.checkpoint, prevent_cse=False), finish)(hidden, gate)


def activated(name: Activation, hidden: jax.Array, gate: jax.Array | None) -> jax.Array:
    """With a gate, it is the gate's activation that multiplies the hidden units."""
    activation = activation_of(name)
    return activation(hidden) if gate is None else activation(gate) * hidden


def activation_of(name: Activation) -> Layer:
    """'gelu' is the approximation by tanh."""
    if name == "exact_gelu":
        return functools.partial(jax.nn.gelu, approximate=False)
    if name == "squared_relu":
        return lambda x: jnp.square(jax.nn.relu(x))
    return getattr(jax.nn, name)
