"""What exact and local attention have in common: all but the way that they weigh a window."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.layers.attention.gathered import MASK_VALUE, FillsCache, cached, fill_ring, with_heads
from ginrail.layers.attention.kernels.mask import soft_capped
from ginrail.layers.attention.next_values import with_next_values


class Windowed(FillsCache):
    """A pattern that sees the values of the last `window` tokens, or of all."""

    window: int | None
    next_values: bool
    soft_cap: float | None = None

    @property
    def shares_keys(self) -> bool:
        return self.next_values

    @abc.abstractmethod
    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        """Each key brings its own value."""

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        def to_earlier_keys(v: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            # Each query asks from one place back. That needs no new mask, so any kernel serves.
            y = self._attend(jnp.roll(q, -1, 1), k, with_heads(v, k.shape[2]), mask, rate)
            is_first = jnp.arange(q.shape[1])[None] == 0
            if mask is not None:
                is_first |= mask != jnp.roll(mask, 1, 1)
            return jnp.roll(y, 1, 1), is_first[..., None]

        if self.next_values:
            return with_next_values(to_earlier_keys, v, mask)
        return self._attend(q, k, v, mask, rate)

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        values = cached("values", v, position, self.window)
        slots = jnp.arange(values.shape[2])
        visible = slots <= position
        if self.next_values:
            # Beside each value lies the key before it. The first has none, so only it sees itself.
            k = cached("last_keys", k, position, 2)[:, :, (position + 1) % 2]
            visible &= (slots > 0) | (position == 0) | (position >= len(slots))
        keys = cached("keys", k, position, self.window)
        groups = q.reshape(*k.shape[:2], -1, q.shape[-1])
        scores = jnp.einsum("bhgd,bhnd->bhgn", groups, keys, preferred_element_type=jnp.float32)
        scores = soft_capped(scores, self.soft_cap)
        weights = jax.nn.softmax(jnp.where(visible, scores, MASK_VALUE)).astype(values.dtype)
        weights = weights.reshape(*v.shape[:2], -1, len(slots))  # Shared keys have more heads.
        return jnp.einsum("bhgn,bhnd->bhgd", weights, values).reshape(q.shape)

    def prefill(self, q: jax.Array, k: jax.Array, v: jax.Array, length: Any) -> None:
        if self.next_values:
            fill_ring("last_keys", k, length)
            k = jnp.roll(k, 1, 1)
        fill_ring("keys", k, length)
        fill_ring("values", v, length)
