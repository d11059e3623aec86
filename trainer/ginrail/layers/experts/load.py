"""The experts' load over a step's whole batch, and the state that follows it.

A layer sees only a device's, a microbatch's or a chunk's tokens, but gradients are summed over all
of those. So the step gives each router a counter among the parameters, whose gradient is its load.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from ginrail.core.frame import ByPath, current_frame
from ginrail.core.shards import gathered

# A router's state: each expert's share of the last step's assignments, and a bias with its control.
LOAD, BIAS, BIAS_RATE = "expert_load", "expert_bias", "expert_bias_rate"
_COUNTER = "#counter"


def counted(gates: jax.Array, counts: jax.Array) -> jax.Array:
    """The `gates`, whose backward pass adds `counts` to the running router's counter."""
    frame = current_frame()
    counter = frame.params.get(frame.scope.path_of(_COUNTER))
    return gates if counter is None else _counted(gates, gathered(counter), counts)


def counters_for(state: ByPath) -> ByPath:
    return {router + _COUNTER: jnp.zeros_like(state[router + LOAD]) for router in _routers(state)}


def state_of_routers(state: ByPath) -> set[str]:
    """The paths that `after_step` may write."""
    return {router + name for router in _routers(state) for name in (LOAD, BIAS)}


def after_step(
    state: ByPath, counts: ByPath, frozen: Collection[str]
) -> tuple[ByPath, dict[str, tuple[jax.Array, jax.Array]]]:
    """From the counters' gradients: the routers' new state, and the totals that are logged."""
    written, loads = {}, []
    for path, own in counts.items():
        router, total = path.removesuffix(_COUNTER), own.sum()
        # Even a frozen router's: it changes no output, and a stale one would mislead the loss.
        written[router + LOAD] = jnp.where(total > 0, own / total, state[router + LOAD])
        loads.append(written[router + LOAD] * len(own))
        if (bias := router + BIAS) in state and bias not in frozen:
            direction = jnp.sign(total - own * len(own))
            written[bias] = state[bias] + state[router + BIAS_RATE] * direction
    if not loads:
        return {}, {}
    load, one = jnp.concatenate(loads), jnp.float32(1)
    return written, {"max_expert_load": (load.max(), one), "min_expert_load": (load.min(), one)}


def _routers(state: ByPath) -> list[str]:
    return [path.removesuffix(LOAD) for path in state if path.rpartition("/")[2] == LOAD]


@jax.custom_vjp
def _counted(gates: jax.Array, counter: jax.Array, counts: jax.Array) -> jax.Array:
    return gates


_counted.defvjp(lambda gates, _, counts: (gates, counts), lambda counts, d: (d, counts, None))
