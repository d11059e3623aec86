"""Loops and branches that thread state and keys.

Iterations share parameters and get fresh keys. At init every body and branch runs once on the
first inputs, for its variables, whether or not the control flow reaches it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.core.frame import ByPath, current_frame, is_initializing
from ginrail.core.naming import Layer
from ginrail.core.pooling import is_examplewise
from ginrail.core.shards import gathered, is_sharded
from ginrail.core.slices import whole
from ginrail.core.transforms.pure import Pure


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`jax.lax.scan` for layers. Iterations share parameters, and each has its own keys.

    Args:
        body: `(carry, x) -> (carry, y)`.
        carry: the first carry.
        xs: arrays whose leading axis is looped over.
        length: the number of iterations, if there are no `xs`.
        reverse: whether to start from the last.
    """
    if length is None:
        if not jax.tree.leaves(xs):
            raise UsageError("scan has nothing to loop over. Pass xs or length.")
        length = len(jax.tree.leaves(xs)[0])
    frame, pure = current_frame(), Pure(body)
    if is_initializing():
        pure.create_variables(carry, jax.tree.map(lambda x: _first(x, reverse), xs))

    def iteration(both: tuple[Any, ByPath], item: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        (carry, state), (index, x) = both, item
        (carry, y), state = pure(frame.params, state, frame.seed.for_iteration(index), carry, x)
        return (carry, state), y

    items = jnp.arange(length), xs
    (carry, state), ys = jax.lax.scan(iteration, (carry, frame.state), items, reverse=reverse)
    pure.commit(state)
    return carry, ys


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], value: Any) -> Any:
    """`jax.lax.fori_loop` for layers. It has a gradient if the bounds are Python integers.

    Args:
        lower, upper: the index runs from `lower` up to, but not including, `upper`.
        body: `(index, value) -> value`.
        value: the first value.
    """
    if isinstance(lower, int) and isinstance(upper, int):
        return scan(lambda value, i: (body(i, value), None), value, jnp.arange(lower, upper))[0]
    start = jnp.asarray(lower), value
    return while_loop(lambda c: c[0] < upper, lambda c: (c[0] + 1, body(*c)), start)[1]


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], value: Any) -> Any:
    """`jax.lax.while_loop` for layers.

    Args:
        test: `value -> bool`. It may read state, but not set it.
        body: `value -> value`.
        value: the first value.
    """
    frame, (params, expert_parts) = current_frame(), _weights_for_any_path()
    pure_test = Pure(test, expert_parts=expert_parts)
    pure_test.create_variables(value)

    def goes_on(carry: tuple[Any, Any, ByPath]) -> Any:
        index, value, state = carry
        answer, after = pure_test(params, state, frame.seed.for_iteration(index), value)
        if written := [path for path in state if after[path] is not state[path]]:
            raise UsageError(f"The test of a while_loop sets '{written[0]}'. Set it in the body.")
        return answer

    # Traced once now, so that the body's keys come after the test's.
    jax.eval_shape(goes_on, (0, value, frame.state))
    pure_test.commit({}, keeps_names=False)
    pure = Pure(body, expert_parts=expert_parts)
    pure.create_variables(value)

    def iteration(carry: tuple[Any, Any, ByPath]) -> tuple[Any, Any, ByPath]:
        index, value, state = carry
        return index + 1, *pure(params, state, frame.seed.for_iteration(index), value)

    _, value, state = jax.lax.while_loop(goes_on, iteration, (0, value, frame.state))
    pure.commit(state)
    pure_test.commit({})
    return value


def switch(index: Any, branches: Sequence[Layer], *operands: Any) -> Any:
    """`jax.lax.switch` for layers. Branches that use one name share that variable.

    Args:
        index: an integer scalar that picks the branch.
        branches: layers whose outputs have the same shapes and types.
        operands: passed to the one that runs.
    """
    frame, (params, expert_parts) = current_frame(), _weights_for_any_path()
    pures = [Pure(branch, expert_parts=expert_parts) for branch in branches]
    for pure in pures:
        pure.create_variables(*operands)

    def branch(pure: Pure) -> Layer:
        return lambda state, *operands: pure(params, state, frame.seed, *operands)

    output, state = jax.lax.switch(index, list(map(branch, pures)), frame.state, *operands)
    for pure in pures:
        pure.commit(state)
    return output


def cond(predicate: Any, if_true: Layer, if_false: Layer, *operands: Any) -> Any:
    """`jax.lax.cond` for layers.

    Args:
        predicate: a boolean scalar.
        if_true, if_false: layers whose outputs have the same shapes and types.
        operands: passed to the one that runs.
    """
    return switch(jnp.asarray(predicate, bool).astype(jnp.int32), [if_false, if_true], *operands)


def _weights_for_any_path() -> tuple[ByPath, int]:
    """The parameters for a branch or a loop, and among how many devices its experts are divided.

    Where each example goes its own way, so may each device, and a collective on that way would
    hang. So the weights are gathered first, and the compiler drops those that aren't read.
    Elsewhere a test of the examples is a statistic of the batch, on which all devices agree.
    """
    frame = current_frame()
    if is_initializing() or not (frame.is_mapped or is_examplewise.get()):
        return frame.params, frame.expert_parts
    sharded = {path: whole(gathered(x)) for path, x in frame.params.items() if is_sharded(x)}
    return frame.params | sharded, 1


def _first(x: jax.Array, reverse: bool) -> jax.Array:
    return x[-1 if reverse else 0] if len(x) else jnp.zeros(x.shape[1:], x.dtype)
