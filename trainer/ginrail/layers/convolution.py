"""Convolution and pooling over [batch, *space, features], with any number of spatial axes."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count
from ginrail.core import compute_dtype, param
from ginrail.core.variables import Initializer
from ginrail.layers.initializers import Constant, VarianceScaling

Sizes = Count | Sequence[Count]
Padding = Literal["SAME", "VALID"]

_HE = VarianceScaling(2.0)


@dataclass(frozen=True)
class Conv:
    """A convolution: [batch, ..., channels] -> [batch, ..., features], in the compute type.

    Args:
        features: the number of output channels.
        kernel_size, strides: a size for each spatial axis, or one for all.
        padding: `'SAME'` or `'VALID'`.
        bias: whether to add one.
        init: the kernel's initializer.
    """

    features: Count
    kernel_size: Sizes = 3
    strides: Sizes = 1
    padding: Padding = "SAME"
    bias: bool = True
    init: Initializer = _HE

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype, size = compute_dtype(), _window(self.kernel_size, self.padding, x)
        kernel = param("kernel", (*size, x.shape[-1], self.features), self.init)
        space = "XYZUVW"[: len(size)]
        y = jax.lax.conv_general_dilated(
            x.astype(dtype),
            kernel.astype(dtype),
            _per_axis(self.strides, x),
            self.padding,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        )
        return y + param("bias", (self.features,), Constant()).astype(dtype) if self.bias else y


@dataclass(frozen=True)
class _Pool:
    window: Sizes = 2
    strides: Sizes | None = None
    padding: Padding = "VALID"

    def _views(self, x: jax.Array, fill: float) -> list[jax.Array]:
        """For each place in the window, what lies there in every window. Their gradient is far
        cheaper than the scatter that `reduce_window` needs."""
        window = _window(self.window, self.padding, x)
        strides = _per_axis(self.strides or self.window, x)
        pads = jax.lax.padtype_to_pads(x.shape[1:-1], window, strides, self.padding)
        x = jnp.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
        room = [size - extent + 1 for size, extent in zip(x.shape[1:-1], window, strict=True)]
        return [
            jax.lax.slice(
                x,
                (0, *start, 0),
                (len(x), *map(sum, zip(start, room, strict=True)), x.shape[-1]),
                (1, *strides, 1),
            )
            for start in itertools.product(*map(range, window))
        ]


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window of [batch, ..., channels].

    Args:
        window: its size, for each spatial axis or one for all.
        strides: the steps between windows. By default the window's size.
        padding: `'VALID'` or `'SAME'`.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.maximum, self._views(x, -jnp.inf))


@dataclass(frozen=True)
class AvgPool(_Pool):
    """The mean of each window of [batch, ..., channels]. Padding doesn't count in it.

    Args:
        window, strides, padding: as in `MaxPool`.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.result_type(x, float))  # A sum of bytes would overflow.
        counts = sum(self._views(jnp.ones_like(x[:1, ..., :1]), 0))
        return functools.reduce(jnp.add, self._views(x, 0)) / counts


def _window(sizes: Sizes, padding: str, x: jax.Array) -> tuple[int, ...]:
    window = _per_axis(sizes, x)
    if padding == "VALID" and any(a > b for a, b in zip(window, x.shape[1:], strict=False)):
        raise UsageError(
            f"A window of {list(window)} doesn't fit in the input. Use padding 'SAME'."
        )
    return window


def _per_axis(sizes: Sizes, x: jax.Array) -> tuple[int, ...]:
    sizes = (sizes,) * (x.ndim - 2) if isinstance(sizes, int) else tuple(sizes)
    if not 0 < len(sizes) == x.ndim - 2:
        raise UsageError(
            f"Sizes {list(sizes)} need an input of [batch, *space, features] to match."
        )
    return sizes
