"""Layers mapped over an axis. All elements share the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.frame import Arrays, Seed, current_frame, is_initializing
from ginrail.core.naming import Layer
from ginrail.core.pure import Pure
from ginrail.core.variables import constant
from ginrail.errors import UsageError


def vmap(layer: Layer, in_axes: Any = 0, out_axes: Any = 0, *, split_rng: bool) -> Layer:
    """`jax.vmap` for layers. With `split_rng` each element has its own keys.

    Over the batch use `per_example`, whose keys don't depend on how the batch is divided.
    """
    return _mapped(layer, in_axes, out_axes, Seed.for_iteration if split_rng else lambda s, _: s)


def per_example(layer: Layer, batch_axes: int = 1) -> Layer:
    """Lets a layer that is written for one example take any number of leading axes.

    At init the inputs have `batch_axes` of them, which fixes the rank of an example.
    """

    def for_example(seed: Seed, index: Any) -> Seed:
        return Seed(seed.for_iteration(seed.first_example + index).key)

    def batched(*inputs: Any) -> Any:
        ranks = [jnp.ndim(x) for x in jax.tree.leaves(inputs)]
        own = constant("example_ranks", [rank - batch_axes for rank in ranks])
        extra = {rank - wanted for rank, wanted in zip(ranks, own, strict=True)}
        if len(extra) > 1 or min(*extra, *own) < 0:
            raise UsageError(
                f"An example's inputs have ranks {list(own)}, and these have {ranks}. "
                "Give all the inputs the same leading batch axes."
            )
        mapped = layer
        for _ in range(min(extra)):
            mapped = _mapped(mapped, 0, 0, for_example)
        return mapped(*inputs)

    return batched


def _mapped(
    layer: Layer, in_axes: Any, out_axes: Any, seed_of: Callable[[Seed, Any], Seed]
) -> Layer:
    def mapped(*inputs: Any) -> Any:
        frame, pure = current_frame(), Pure(layer)
        axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        if is_initializing():
            rows = jax.vmap(lambda *element: element, axes)(*inputs)
            pure.create_variables(*jax.tree.map(lambda x: x[0], rows))

        def element(*inputs: Any) -> tuple[Any, Arrays]:
            seed = seed_of(frame.seed, jax.lax.axis_index(pure))
            return pure(frame.params, frame.state, seed, *inputs)

        try:
            output, state = jax.vmap(element, axes, (out_axes, None), axis_name=pure)(*inputs)
        except ValueError as error:
            if "out_axes" not in str(error) or out_axes is None:
                raise
            raise UsageError(
                "Under vmap, state must get the same value in all elements. Return the values, "
                f"and set the state outside. ({error})"
            ) from None
        pure.commit(state)
        return output

    return mapped
