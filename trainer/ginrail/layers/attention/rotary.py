"""Rotary positions (Su et al., 2021)."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Fraction, Positive
from ginrail.core.sequences import sequence_parts
from ginrail.core.structure import structure


@dataclass(frozen=True)
class Rotary:
    """Rotary positions: turns feature i and feature i + d/2 of a head by the position times
    base^(-2i/d).

    Args:
        base: sets the lowest frequency.
        scaling: how to stretch a model's context. `'linear'` slows all frequencies, and `'llama3'`
            and `'yarn'` only the low ones. `'longrope'` slows each by its own of `short_factors`,
            and takes no more than `original_max_len` positions.
        factor: by how much they are slowed.
        low_frequency_factor, high_frequency_factor: `'llama3'` slows the frequencies that turn
            fewer times than the first in `original_max_len` positions, leaves those that turn more
            often than the second, and blends between.
        original_max_len: the context that the model was first trained with.
        beta_slow, beta_fast: the same two numbers of turns, for `'yarn'`.
        attention_factor: multiplies the features that turn. By default 1, and for `'yarn'`
            1 + ln(factor) / 10.
        fraction: of a head's features, from the first, that turn. d is then their number.
        short_factors: for `'longrope'`, one for each frequency.
    """

    base: Positive = 10_000.0
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: Positive = 1.0
    low_frequency_factor: Positive = 1.0
    high_frequency_factor: Positive = 4.0
    original_max_len: Count = 8192
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    attention_factor: Positive | None = None
    fraction: Fraction = 1.0
    short_factors: tuple[Positive, ...] = ()

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """[batch, length, heads, d] and [..., length] -> the first's shape. Angles stay float32."""
        size = int(x.shape[-1] * self.fraction)
        half, odd = divmod(size, 2)
        if odd or not half:
            name = "d_head" if self.fraction == 1 else "d_head * Rotary.fraction"
            raise UsageError(f"Rotary positions need an even {name}, not {size}.")
        if self.scaling == "longrope":
            self._require_original_context(x.shape[1] * sequence_parts())
        angles = positions[..., None, None] * self._frequencies(half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if (gain := self.gain) != 1:
            cos, sin = gain * cos, gain * sin
        # Without the barrier, XLA would compute the sines again for each example and head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
        a, b, rest = x[..., :half], x[..., half:size], [x[..., size:]] if self.fraction < 1 else []
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, *rest], -1).astype(x.dtype)

    @property
    def gain(self) -> float:
        # `attention_factor`, or its default.
        is_stretched = self.scaling == "yarn" and self.factor > 1
        return self.attention_factor or 1 + is_stretched * math.log(self.factor) / 10

    def _require_original_context(self, length: int) -> None:
        """Past it, LongRoPE turns all positions otherwise, so later tokens would change earlier."""
        structure().max_lens.add(self.original_max_len)
        if length > self.original_max_len:
            raise UsageError(
                f"LongRoPE is implemented for up to {self.original_max_len:,} tokens. Use shorter "
                "sequences."
            )

    def _frequencies(self, count: int) -> jax.Array:
        frequencies = float(self.base) ** (-jnp.arange(count) / count)
        if self.factor != 1 and self.scaling in ("none", "longrope"):
            raise UsageError("Rotary.factor needs a Rotary.scaling: 'linear', 'llama3' or 'yarn'.")
        if len(self.short_factors) != count * (self.scaling == "longrope"):
            raise UsageError(f"Rotary.scaling = 'longrope' goes with {count} Rotary.short_factors.")
        if self.scaling == "none":
            return frequencies
        if self.scaling in ("linear", "longrope"):
            return frequencies / jnp.array(self.short_factors or self.factor)
        unscaled = (
            self._by_turns(frequencies) if self.scaling == "llama3" else self._by_index(count)
        )
        return frequencies * (unscaled + (1 - unscaled) / self.factor)

    def _by_turns(self, frequencies: jax.Array) -> jax.Array:
        """How much of each frequency Llama 3 leaves as it is."""
        low, high = self.low_frequency_factor, self.high_frequency_factor
        if low >= high:
            raise UsageError("Rotary.high_frequency_factor must be above the low one. Raise it.")
        turns = frequencies * self.original_max_len / (2 * math.pi)
        return jnp.clip((turns - low) / (high - low), 0, 1)

    def _by_index(self, count: int) -> jax.Array:
        """The same for YaRN (Peng et al., 2023), whose code blends between whole indices."""
        if self.beta_slow > self.beta_fast:
            raise UsageError("Rotary.beta_fast must be at least Rotary.beta_slow. Raise it.")
        fast, slow = (
            count * math.log(self.original_max_len / (2 * math.pi * turns), self.base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * count - 1)
        return 1 - jnp.clip((jnp.arange(count) - first) / (last - first or 1), 0, 1)
