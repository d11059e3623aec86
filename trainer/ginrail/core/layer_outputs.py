"""A pass that gives the outputs of a model's layers, by their paths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.activations import RECORDING, state_key
from ginrail.core.frame import current_frame
from ginrail.core.structure import Structure, observed_structure
from ginrail.core.transformed import Transformed, Variables, transform
from ginrail.core.transforms.stacking import UNSTACKED

# Unstacked, each of several equal layers runs under its own path.
_CONSTANTS = {RECORDING: True, UNSTACKED: True}


def unstacked_structure(model: Transformed, *inputs: Any) -> Structure:
    """With the shapes of all layers' `outputs`."""

    def layer(*inputs: Any) -> None:
        current_frame().constants.update(_CONSTANTS)
        model.layer(*inputs)

    def initialize(*inputs: Any) -> None:
        transform(layer, model.dtype).init(jax.random.key(0), *inputs, mode="eval")

    with observed_structure() as structure:
        jax.eval_shape(initialize, *inputs)
    return structure


def outputs_of(
    model: Transformed, shapes: Mapping[str, Any], variables: Variables, *inputs: Any
) -> tuple[Any, dict[str, Any]]:
    """The model's in evaluation mode, and those of the layers in `shapes`."""
    blanks = {
        state_key(path, leaf): jnp.zeros(x.shape, x.dtype)
        for path in shapes
        for leaf, x in enumerate(jax.tree.leaves(shapes[path]))
    }
    variables = replace(
        variables, state=variables.state | blanks, constants=variables.constants | _CONSTANTS
    )
    last, new = model.apply(variables, jax.random.key(0), *inputs)

    def output(path: str) -> Any:
        leaves, tree = jax.tree.flatten(shapes[path])
        return jax.tree.unflatten(tree, [new.state[state_key(path, n)] for n in range(len(leaves))])

    return last, {path: output(path) for path in shapes}
