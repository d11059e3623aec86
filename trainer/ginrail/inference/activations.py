"""The outputs of a model's layers, chosen by pattern."""

from collections.abc import Collection, Sequence
from typing import Any

from ginrail.base.patterns import matching
from ginrail.core import Transformed, Variables
from ginrail.core.layer_outputs import outputs_of, unstacked_structure


def activations_of(
    model: Transformed, patterns: Sequence[str], variables: Variables, *inputs: Any
) -> dict[str, Any]:
    """In evaluation mode. Compiled, it computes only what those layers need."""
    shapes = unstacked_structure(model, *inputs).outputs
    chosen = {
        path: shapes[path]
        for pattern in patterns
        for path in _outermost(matching("`layers`", pattern, shapes, "layer"))
    }
    return outputs_of(model, chosen, variables, *inputs)[1]


def _outermost(paths: Collection[str]) -> list[str]:
    return [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]
