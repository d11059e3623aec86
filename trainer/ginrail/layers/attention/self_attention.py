"""The projections around an attention pattern."""

import math
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, Protocol, runtime_checkable

import jax

from ginrail.base.axes import SEQUENCE, TENSOR, Divided
from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Positive
from ginrail.core import Layer, child, compute_dtype, mode, splittable
from ginrail.core.frame import current_frame
from ginrail.core.prefill import prompt_length
from ginrail.core.sequences import (
    is_splittable,
    on_whole_sequences,
    require_splittable,
    sequence_parts,
)
from ginrail.core.slices import in_slices, joined, own_slice, shared, tensor_parts
from ginrail.core.structure import structure
from ginrail.core.variables import Initializer
from ginrail.layers.attention.gathered import FillsCache, unit_length, with_heads
from ginrail.layers.attention.rotary import Rotary
from ginrail.layers.dense import FAN_IN, Dense
from ginrail.layers.dropout import active_rate
from ginrail.layers.norms import LayerNorm, RMSNorm
from ginrail.layers.positions import positions, positions_in_documents, require_documents


@runtime_checkable
class Pattern(Protocol):
    """Which keys a query sees. Queries come scaled, and all are [batch, length, heads, d]."""

    @property
    def shares_keys(self) -> bool:
        """Whether the keys are the queries, normalised."""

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


class SharesKeyHeads:
    """A pattern that takes fewer key and value heads than query heads. Others get them repeated."""


AttentionBias = Literal["none", "qkv", "all"]
TO_HEADS = "model", "heads"
FROM_HEADS = "heads", "model"


@splittable
@dataclass(frozen=True)
class SelfAttention:
    """Multi-head self-attention: [batch, length, features] -> the same.

    A token sees only tokens with its own value in the optional `mask` [batch, length]. So False, or
    0, marks padding at either end, and the numbers 1, 2, ... keep packed documents apart.

    Args:
        pattern: which keys a query sees: `DotProductAttention`, `LocalAttention`, `LSHAttention` or
            your own.
        n_heads: the number of query heads.
        d_head: the size of each. By default the input's width over `n_heads`.
        rotary: whether queries and keys have rotary positions, or a `Rotary` with their settings.
        init, output_init: the initializers of the input projections and of the output's.
        n_kv_heads: heads of keys and values, for grouped-query attention. It must divide `n_heads`,
            which is its default.
        qk_norm: a norm for each head's queries and keys, before the rotary positions.
        bias: which projections have one: `'none'`, `'qkv'`, or `'all'` with the output's.
        scale: multiplies the products of queries and keys. By default 1 / sqrt(d_head).
        qk_norm_over: whether `qk_norm` takes each `'head'` alone, or `'all_heads'` as one vector.
    """

    pattern: Pattern
    n_heads: Count = 4
    d_head: Count | None = None
    rotary: bool | Rotary = False
    init: Initializer = FAN_IN
    output_init: Initializer = FAN_IN
    n_kv_heads: Count | None = None
    qk_norm: Layer | None = None
    bias: AttentionBias = "none"
    scale: Positive | None = None
    qk_norm_over: Literal["head", "all_heads"] = "head"

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        batch, length, features = x.shape
        if mask is not None and (mask.shape != (batch, length) or mode() == "decode"):
            raise UsageError(f"The mask must be [{batch}, {length}], and decoding takes none.")
        require_documents(self, mask)
        where = positions(length)
        # Scores depend only on distances, but hashes of shared keys on the positions themselves.
        is_absolute = self.rotary and self.pattern.shares_keys
        restarted = positions_in_documents(mask) if is_absolute else None
        q, k, v = self._project(x, where if restarted is None else restarted)
        rate = active_rate("attention_dropout_rate", self.pattern.dropout)
        require_splittable(self.pattern)
        structure().divided.add(Divided(self.n_heads, "heads", (SEQUENCE, TENSOR)))
        structure().patterns[current_frame().scope.path] = self.pattern, q.shape[2:]

        def attend(q: jax.Array, v: jax.Array, *rest: Any) -> jax.Array:
            *k, mask = rest
            # Keys of unit length scale the scores as 1 / sqrt(d_head) would.
            keys, values = k[0] if k else unit_length(q), v
            if not isinstance(self.pattern, SharesKeyHeads):
                keys, values = (with_heads(y, q.shape[2]) for y in (keys, values))
            if mode() == "decode":
                return self.pattern.decode(q[:, 0], keys[:, 0], values[:, 0], where[0])
            if prompt_length() is not None and isinstance(self.pattern, FillsCache):
                self.pattern.prefill(q, keys, values, prompt_length())
            return self.pattern.attend(q, keys, values, mask, rate)

        heads = math.lcm(v.shape[2], sequence_parts())
        arrays = q, *(with_heads(y, heads) for y in (v, k) if y is not None)
        if is_splittable(self.pattern) or tensor_parts() == 1:
            with in_slices(by_heads=True):
                y = on_whole_sequences(attend, arrays, mask)
        else:
            y = _own_heads(attend(*(joined(x, 2) for x in arrays), mask))
        output = Dense(features, self.bias == "all", self.output_init, FROM_HEADS, "hidden")
        return child("output", output).from_slice(y.reshape(batch, length, -1))

    def _project(
        self, x: jax.Array, where: jax.Array
    ) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        """This device's heads. There are no keys if the pattern takes them from the queries."""
        d_head = head_size(x.shape[-1], self.n_heads, self.d_head)
        kv_heads = self.n_kv_heads or self.n_heads
        if self.n_heads % kv_heads:
            raise UsageError(
                f"n_kv_heads is {kv_heads}, but must divide n_heads, which is {self.n_heads}."
            )

        x, parts = shared(x, compute_dtype()), tensor_parts()

        def project(name: str, heads: int, norm: Layer | None = None) -> jax.Array:
            dense = Dense(heads * d_head, self.bias != "none", self.init, TO_HEADS, "hidden")
            y = child(name, dense).to_slice(x)
            # A slice may be less than a head, and an unknown norm may read the others.
            needs_all = heads % parts or type(norm) not in (NoneType, LayerNorm, RMSNorm)
            is_flat = norm is not None and self.qk_norm_over == "all_heads"
            if is_joined := parts > 1 and (needs_all or is_flat):
                y = joined(y, -1, dense.features)
            shape = *x.shape[:2], -1, d_head
            if norm is not None:
                y = child(f"{name}_norm", norm)(y if is_flat else y.reshape(shape)).astype(y.dtype)
            y = y.reshape(shape)
            return _own_heads(y) if is_joined else y

        def positioned(name: str, heads: int) -> jax.Array:
            y = project(name, heads, self.qk_norm)
            rotary = self.rotary if isinstance(self.rotary, Rotary) else Rotary()
            return rotary(y, where) if self.rotary else y

        q, v = positioned("query", self.n_heads), project("value", kv_heads)
        if self.pattern.shares_keys:
            return q if self.scale is None else q * (self.scale * d_head**0.5), None, v
        return q * (self.scale or d_head**-0.5), positioned("key", kv_heads), v


def _own_heads(x: jax.Array) -> jax.Array:
    """Of all heads. Devices whose queries share a key head each take a copy of it."""
    return own_slice(with_heads(shared(x), math.lcm(x.shape[2], tensor_parts())), 2)


def head_size(features: int, n_heads: int, d_head: int | None) -> int:
    if d_head is None and features % n_heads:
        raise UsageError(
            f"A width of {features} doesn't divide among {n_heads} heads. "
            "Change n_heads, or set d_head."
        )
    return d_head or features // n_heads
