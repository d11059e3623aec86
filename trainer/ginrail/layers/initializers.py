"""Initial values of parameters. An initializer is any function of (key, shape)."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.ranges import NonNegative


@dataclass(frozen=True)
class Constant:
    """The same value everywhere."""

    value: float = 0.0

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.full(shape, self.value, jnp.float32)


@dataclass(frozen=True)
class Normal:
    """Gaussian values around zero."""

    stddev: NonNegative = 0.02

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.stddev * jax.random.normal(key, shape)


@dataclass(frozen=True)
class VarianceScaling:
    """Values of variance `scale / fan`, for a kernel of shape [..., inputs, outputs]."""

    scale: NonNegative = 1.0
    fan: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in"
    distribution: Literal["uniform", "normal", "truncated_normal"] = "uniform"

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        init = jax.nn.initializers.variance_scaling(self.scale, self.fan, self.distribution)
        return init(key, (1, 1, *shape)[-max(2, len(shape)) :], jnp.float32).reshape(shape)


@dataclass(frozen=True)
class Orthogonal:
    """A uniformly random orthogonal matrix of [all other axes, the last axis], times `scale`."""

    scale: NonNegative = 1.0

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        # JAX's is a QR with the signs corrected, but refuses scalars and vectors.
        matrix = math.prod(shape[:-1]), math.prod(shape[-1:])
        return jax.nn.initializers.orthogonal(self.scale)(key, matrix, jnp.float32).reshape(shape)
