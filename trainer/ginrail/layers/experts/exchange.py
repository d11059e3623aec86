"""Expert parallelism: each device of a group has tokens of its own, and some of the experts.

All get the group's tokens, and run their own experts on those that chose them. So the exchange has
one size whatever the routing, and no token is dropped.
"""

import contextlib
from collections.abc import Iterator

import jax

from ginrail.base.axes import EXPERT
from ginrail.core.frame import ByPath, current_frame
from ginrail.layers.experts.dispatch import Dispatch
from ginrail.layers.experts.grouped import Expert, Tokens, run_experts


@contextlib.contextmanager
def own_experts(n_experts: int) -> Iterator[int]:
    """Gives the number of this device's experts. Within it, `param` gives only their weights."""
    frame = current_frame()
    frame.own_experts = frame.expert_parts > 1
    try:
        yield n_experts // frame.expert_parts
    finally:
        frame.own_experts = False


def among_devices(
    expert: Expert, weights: ByPath, tokens: Tokens, choices: jax.Array, n_experts: int
) -> jax.Array:
    """`run_experts` for this device's tokens, wherever their experts lie."""
    if (count := n_experts // current_frame().expert_parts) == n_experts:
        return run_experts(expert, weights, tokens, Dispatch.of(choices, count), n_experts)
    tokens, choices = jax.lax.all_gather((tokens, choices), EXPERT, tiled=True)
    dispatch = Dispatch.of(choices, count, first=count * jax.lax.axis_index(EXPERT))
    y = run_experts(expert, weights, tokens, dispatch, n_experts)
    return jax.lax.psum_scatter(y, EXPERT, tiled=True)
