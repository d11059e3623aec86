"""A pass that gives the outputs of a model's layers, by their paths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.activations import state_key
from ginrail.core.frame import current_frame
from ginrail.core.structure import Structure, observed_structure
from ginrail.core.transformed import Transformed, Variables, transform
from ginrail.core.transforms.stacking import UNSTACKED


def unstacked_structure(model: Transformed, *inputs: Any) -> Structure:
    """The model's structure, with the shapes of all its layers' `outputs`."""
    with observed_structure() as structure:
        jax.eval_shape(lambda x: _recording(model).init(jax.random.key(0), *x, mode="eval"), inputs)
    return structure


def outputs_of(
    model: Transformed, shapes: Mapping[str, Any], variables: Variables, *inputs: Any
) -> tuple[Any, dict[str, Any]]:
    """The model's output in evaluation mode, and those of the layers in `shapes`."""
    blanks = {
        state_key(path, leaf): jnp.zeros(x.shape, x.dtype)
        for path in shapes
        for leaf, x in enumerate(jax.tree.leaves(shapes[path]))
    }
    variables = replace(variables, state=variables.state | blanks)
    last, new = _recording(model).apply(variables, jax.random.key(0), *inputs)

    def output(path: str) -> Any:
        leaves, tree = jax.tree.flatten(shapes[path])
        return jax.tree.unflatten(tree, [new.state[state_key(path, n)] for n in range(len(leaves))])

    return last, {path: output(path) for path in shapes}


def _recording(model: Transformed) -> Transformed:
    def layer(*inputs: Any) -> Any:
        frame = current_frame()
        # Unstacked, each of several equal layers runs under its own path.
        frame.records_outputs, frame.constants = True, frame.constants | {UNSTACKED: True}
        return model.layer(*inputs)

    return transform(layer, model.dtype)
