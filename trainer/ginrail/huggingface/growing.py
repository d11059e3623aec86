"""A pretrained model's embedding and head, with rows for the tokens that it was given since."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.core.frame import ByPath
from ginrail.huggingface.peft import HEAD_KERNEL, Rows
from ginrail.runs.lazy import fetched, lazily


def grown(stored: ByPath, wanted: ByPath, rows: Mapping[str, Rows]) -> ByPath:
    """The `stored` parameters in the placed shapes that are `wanted`, with an adapter's `rows`."""

    def source(paths: list[str]) -> list[jax.Array]:
        return list(map(one, paths))

    def one(path: str) -> jax.Array:
        like, own, axis = wanted[path], rows.get(path, {}), int(path == HEAD_KERNEL)
        extended = jax.jit(_extended, static_argnums=(1, 2), out_shardings=like.sharding)
        given = (np.array([*own]), np.stack([*own.values()])) if own else ()
        return extended(fetched(stored[path]), axis, like.shape[axis], *given)

    changed = {k: x for k, x in wanted.items() if k in rows or x.shape != stored[k].shape}
    return stored | lazily(changed, source)


def _extended(x: jax.Array, axis: int, size: int, *given: jax.Array) -> jax.Array:
    """A new row is the mean of the old, so that its token starts unlikely (Hewitt, 2021)."""
    x = jnp.moveaxis(x, axis, 0)
    mean = x.mean(0, jnp.float32).astype(x.dtype)
    x = jnp.concatenate([x, jnp.broadcast_to(mean, (size - len(x), *mean.shape))])
    if given:
        tokens, values = given
        x = x.at[tokens].set(values.astype(x.dtype))
    return jnp.moveaxis(x, 0, axis)
