"""Moving tokens to their experts, and back. Each assignment has a row, so no token is dropped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# An index that reads zeros, and to which nothing is written.
NOWHERE = 2**31 - 1


class Rows(NamedTuple):
    """Some of the assignments, which are numbered as [tokens, top_k] is flattened."""

    # Each row's assignment, and as [tokens, top_k] each assignment's row. Either may be NOWHERE.
    assignments: jax.Array
    places: jax.Array

    def spread(self, x: jax.Array) -> jax.Array:
        """[tokens, features] -> each row's."""
        return _spread(x, self)

    def pick(self, x: jax.Array) -> jax.Array:
        """[tokens, top_k] -> each row's, with a last axis of 1."""
        return _spread(x.reshape(-1, 1), self._replace(places=self.places.reshape(-1, 1)))

    def collect(self, rows: jax.Array) -> jax.Array:
        """The sum of each token's rows."""
        return _collect(rows, self)


class Dispatch(NamedTuple):
    """The assignments in order of expert, and how many each local expert has."""

    order: jax.Array
    sizes: jax.Array
    # As [tokens, top_k]: each one's local expert, and its number among that expert's or NOWHERE.
    experts: jax.Array
    ranks: jax.Array

    @classmethod
    def of(cls, choices: jax.Array, count: int, first: ArrayLike = 0) -> "Dispatch":
        """For `count` experts from the `first` on. Assignments to any other are ignored."""
        is_local = (choices >= first) & (choices < first + count)
        experts = jnp.where(is_local, choices - first, count)
        order = jnp.argsort(experts.ravel(), stable=True)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        sizes = (experts[..., None] == jnp.arange(count)).sum((0, 1))
        ranks = places.reshape(choices.shape) - take(jnp.cumsum(sizes) - sizes, experts)
        return cls(order, sizes, experts, jnp.where(is_local, ranks, NOWHERE))

    def assignments(self, experts: jax.Array, ranks: jax.Array) -> jax.Array:
        """Those that have these numbers among these experts', or NOWHERE past their last."""
        own = take(self.order, self._starts[experts] + ranks)
        return jnp.where(ranks < self.sizes[experts], own, NOWHERE)

    def all_rows(self) -> Rows:
        """A row for every assignment, with one expert's after another's."""
        is_used = jnp.arange(len(self.order)) < self.sizes.sum()
        places = take(self._starts, self.experts) + self.ranks
        return Rows(jnp.where(is_used, self.order, NOWHERE), places)

    def first_rows(self, count: int) -> Rows:
        """Rows of [experts, count], for each expert's first assignments."""
        own = self.assignments(jnp.arange(len(self.sizes))[:, None], jnp.arange(count))
        return Rows(own, jnp.where(self.ranks < count, self.experts * count + self.ranks, NOWHERE))

    @property
    def _starts(self) -> jax.Array:
        return jnp.cumsum(self.sizes) - self.sizes


def take(x: jax.Array, indices: Any) -> jax.Array:
    return jnp.asarray(x).at[indices].get(mode="fill", fill_value=0)


# Each is the other's gradient. JAX's own would scatter, which is slow, and on a GPU not repeatable.
@jax.custom_vjp
def _spread(x: jax.Array, rows: Rows) -> jax.Array:
    return take(x, rows.assignments // rows.places.shape[1])


@jax.custom_vjp
def _collect(x: jax.Array, rows: Rows) -> jax.Array:
    own = (take(x.reshape(-1, x.shape[-1]), places) for places in rows.places.T)
    return sum(own, jnp.zeros((), jnp.float32)).astype(x.dtype)


def _set_gradient(function: Any, transposed: Any) -> None:
    function.defvjp(
        lambda x, rows: (function(x, rows), rows),
        lambda rows, d_out: (transposed(d_out, rows), None),
    )


_set_gradient(_spread, _collect)
_set_gradient(_collect, _spread)
