"""The projections around an attention pattern."""

from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import jax

from ginrail.core import child, mode
from ginrail.core.variables import Initializer
from ginrail.errors import UsageError
from ginrail.layers.attention.gathered import unit_length
from ginrail.layers.dense import FAN_IN, Dense
from ginrail.layers.dropout import active_rate
from ginrail.layers.positions import positions, rotate
from ginrail.ranges import Count


@runtime_checkable
class Pattern(Protocol):
    """Which keys a query sees. Queries come scaled, and all are [batch, length, heads, d]."""

    # Whether the keys are the queries, normalised.
    shares_keys: ClassVar[bool]

    @property
    def dropout(self) -> float | None: ...

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: jax.Array | None,
        rate: jax.Array | None,
    ) -> jax.Array:
        """All positions at once."""

    def decode(self, q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        """One position, without the length axis, from caches in the state."""


@dataclass(frozen=True)
class SelfAttention:
    """[batch, length, features] -> the same.

    A token sees only tokens with its own value in `mask` [batch, length]. So False, or 0, marks
    padding at either end, and the numbers 1, 2, ... keep packed documents apart.
    """

    pattern: Pattern
    n_heads: Count = 4
    d_head: Count | None = None
    rotary: bool = False
    init: Initializer = FAN_IN
    output_init: Initializer = FAN_IN

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        batch, length, features = x.shape
        if mask is not None and (mask.shape != (batch, length) or mode() == "decode"):
            raise UsageError(f"The mask must be [{batch}, {length}], and decoding takes none.")
        d_head = head_size(features, self.n_heads, self.d_head)
        where = positions(length)

        def project(name: str, rotary: bool) -> jax.Array:
            y = child(name, Dense(self.n_heads * d_head, False, self.init))(x)
            y = y.reshape(batch, length, self.n_heads, d_head)
            return rotate(y, where) if rotary else y

        q, v = project("query", self.rotary), project("value", False)
        if self.pattern.shares_keys:
            k = unit_length(q)  # which scales the scores as 1 / sqrt(d_head) would
        else:
            q, k = q * d_head**-0.5, project("key", self.rotary)
        rate = active_rate("attention_dropout_rate", self.pattern.dropout)
        if mode() == "decode":
            y = self.pattern.decode(q[:, 0], k[:, 0], v[:, 0], where[0])
        else:
            y = self.pattern.attend(q, k, v, mask, rate)
        return child("output", Dense(features, False, self.output_init))(
            y.reshape(batch, length, -1)
        )


def head_size(features: int, n_heads: int, d_head: int | None) -> int:
    if d_head is None and features % n_heads:
        raise UsageError(
            f"A width of {features} doesn't divide among {n_heads} heads. "
            "Change n_heads, or set d_head."
        )
    return d_head or features // n_heads
