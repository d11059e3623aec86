"""Layers mapped over an axis. All elements share the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.core.frame import ByPath, Seed, current_frame, is_initializing
from ginrail.core.naming import Layer
from ginrail.core.terms import terms_in, weights_along
from ginrail.core.transforms.pure import Pure
from ginrail.core.variables import constant


def vmap(layer: Layer, in_axes: Any = 0, out_axes: Any = 0, *, split_rng: bool) -> Layer:
    """`jax.vmap` for layers. The elements share parameters.

    Over the batch use `per_example`, whose keys don't depend on how the batch is divided.

    Args:
        layer: the layer to map.
        in_axes, out_axes: as in `jax.vmap`.
        split_rng: whether each element has its own keys.
    """

    def for_element(seed: Seed, index: Any, size: int) -> Seed:
        seed = seed if seed.weights is None else seed._replace(weights=seed.weights / size)
        return seed.for_iteration(index) if split_rng else seed

    return _mapped(layer, in_axes, out_axes, for_element)


def per_example(layer: Layer, batch_axes: int = 1) -> Layer:
    """Lets a layer that is written for one example take any number of leading axes.

    Args:
        layer: takes and returns arrays with no batch axis.
        batch_axes: how many leading axes the inputs have at init, which fixes the rank of an
            example.
    """

    def for_example(seed: Seed, index: Any, size: int) -> Seed:
        weights = None if seed.weights is None else weights_along(seed.weights, size)[index]
        key = seed.for_iteration(seed.first_example + index).key
        # An example's first axis is its positions, of which a chunk has only some.
        start = 0 if seed.first_position is None else seed.first_position
        return Seed(key, first_example=start, weights=weights, aliases=seed.aliases)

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
    layer: Layer, in_axes: Any, out_axes: Any, seed_of: Callable[[Seed, Any, int], Seed]
) -> Layer:
    def mapped(*inputs: Any) -> Any:
        frame, pure, has_run = current_frame(), Pure(layer, is_mapped=True), False
        axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        if is_initializing():
            rows = jax.vmap(lambda *element: element, axes)(*inputs)
            pure.create_variables(*jax.tree.map(lambda x: x[0], rows))

        def element(*inputs: Any) -> tuple[Any, ByPath]:
            nonlocal has_run
            seed = seed_of(frame.seed, jax.lax.axis_index(pure), jax.lax.axis_size(pure))
            before = terms_in(frame.state)
            zeros = jax.tree.map(jnp.zeros_like, before)
            output, state = pure(frame.params, frame.state | zeros, seed, *inputs)
            has_run = True
            return output, state | {k: x + jax.lax.psum(state[k], pure) for k, x in before.items()}

        try:
            output, state = jax.vmap(element, axes, (out_axes, None), axis_name=pure)(*inputs)
        except ValueError as error:
            # Once the layer has run, all that vmap has left to check is what may be mapped.
            if not has_run or out_axes is None:
                raise
            raise UsageError(
                "Under vmap, state must get the same value in all elements. Return the values, "
                f"and set the state outside. ({error})"
            ) from None
        pure.commit(state)
        return output

    return mapped
