"""Stochastic rounding, for NumPy's arrays and JAX's."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np


def rounded_at_random(x: Any, dtype: Any, draw: Callable[[int], Any]) -> Any:
    """Rounds float32 up or down, so that it is right on average. `draw(n)` gives a new uint32 array
    of its shape, with n random bits in each."""
    if lost := 23 - jnp.finfo(dtype).nmant:
        bits = draw(lost)
        bits += x.view(np.uint32)
        bits &= np.uint32(2**32 - 2**lost)
        x = bits.view(np.float32)
    return x.astype(jnp.dtype(dtype), copy=False)
