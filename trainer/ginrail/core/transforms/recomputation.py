"""The choice of what a layer's backward pass computes again, and doesn't keep."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from ginrail.core.frame import current_frame
from ginrail.core.naming import Layer
from ginrail.core.shards import all_but_weights, is_sharded
from ginrail.core.structure import structure
from ginrail.core.transforms.lifted import under

Recompute = Literal["none", "except_products", "layers"]

_KEPT = {
    "none": all_but_weights,
    # Attention's scores have batch axes, and so aren't kept either.
    "except_products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "layers": jax.checkpoint_policies.nothing_saveable,
}


def recomputed(layer: Layer, recompute: Recompute) -> Layer:
    if recompute == "none":
        return layer
    structure().recomputes = True
    return under(lambda pure: checkpointed(pure, recompute), layer)


def checkpointed(pure: Callable[..., Any], recompute: Recompute, in_scan: bool = False) -> Any:
    """`pure` under that policy. Whatever it is, sharded weights are gathered again."""
    if recompute == "none" and not is_sharded(current_frame().params):
        return pure
    return jax.checkpoint(pure, policy=_KEPT[recompute], prevent_cse=not in_scan)
