"""Recording layers' outputs. They travel in the state, which every transform threads."""

from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.core.frame import current_frame, is_initializing
from ginrail.core.structure import structure


def state_key(path: str, leaf: int) -> str:
    return f"{path}/#output{leaf}"


def record_output(output: Any) -> None:
    """Keeps the arrays of the running layer's first call, if the state has slots for them.

    At init, where nothing is chunked, it notes their shapes.
    """
    frame = current_frame()
    if not frame.records_outputs or not frame.next_use("output").endswith("#1"):
        return
    path = frame.scope.path
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, output)
    if is_initializing():
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        structure().outputs.setdefault(path, shapes)
        return
    for leaf, x in enumerate(jax.tree.leaves(arrays)):
        if (key := state_key(path, leaf)) in frame.state:
            frame.require_own_trace(f"record the output of '{path}'")
            frame.state[key] = _placed(path, x, frame.state[key], frame.seed.first_position)


def _placed(path: str, x: jax.Array, whole: jax.Array, first_position: Any) -> jax.Array:
    x = x.astype(whole.dtype)
    if x.shape == whole.shape and first_position is None:
        return x
    is_chunk = x.ndim > 1 and (len(x), *x.shape[2:]) == (*whole.shape[:1], *whole.shape[2:])
    if first_position is None or not is_chunk:
        raise UsageError(
            f"'{path}' runs on chunks, and its outputs aren't [batch, length, ...], so they can't "
            "be joined. Choose the layer around it, or raise the chunk size."
        )
    # The last chunk ends in padding.
    return whole.at[:, first_position + jnp.arange(x.shape[1])].set(x, mode="drop")
