"""JAX transforms that thread state and keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.frame import Arrays, current_frame, is_initializing
from ginrail.core.naming import Layer
from ginrail.core.pure import Pure
from ginrail.errors import UsageError


def remat(layer: Layer) -> Layer:
    """Recomputes `layer` in the backward pass, with the same noise, to save its activations."""

    def rematerialized(*inputs: Any) -> Any:
        if is_initializing():
            return layer(*inputs)
        frame, pure = current_frame(), Pure(layer)
        run = jax.checkpoint(lambda *args: pure(*args, recording=frame.recording))
        output, state = run(frame.params, frame.state, frame.seed, *inputs)
        pure.commit(state)
        return output

    return rematerialized


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`jax.lax.scan` for layers: iterations share parameters and get fresh keys."""
    if length is None:
        if not jax.tree.leaves(xs):
            raise UsageError("scan has nothing to loop over. Pass xs or length.")
        length = len(jax.tree.leaves(xs)[0])
    frame, pure = current_frame(), Pure(body)
    if is_initializing():
        pure.create_variables(carry, jax.tree.map(lambda x: _first(x, reverse), xs))

    def iteration(both: tuple[Any, Arrays], item: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        (carry, state), (index, x) = both, item
        (carry, y), state = pure(frame.params, state, frame.seed.for_iteration(index), carry, x)
        return (carry, state), y

    items = jnp.arange(length), xs
    (carry, state), ys = jax.lax.scan(iteration, (carry, frame.state), items, reverse=reverse)
    pure.commit(state)
    return carry, ys


def _first(x: jax.Array, reverse: bool) -> jax.Array:
    return x[-1 if reverse else 0] if len(x) else jnp.zeros(x.shape[1:], x.dtype)
