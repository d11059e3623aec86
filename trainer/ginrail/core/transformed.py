"""`transform`, which turns a layer into pure `init` and `apply` functions."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ginrail.core.frame import Arrays, Frame, Mode, Seed, entered
from ginrail.core.mapping import per_example
from ginrail.core.naming import Layer
from ginrail.errors import UsageError

_BATCH_AXES = "#batch_axes"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Variables:
    """Flat dicts keyed by path, such as 'blocks/0/attention/query'. Constants are static."""

    params: Arrays
    state: Arrays = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        children = (key("params"), self.params), (key("state"), self.state)
        return children, tuple(sorted(self.constants.items()))

    @classmethod
    def tree_unflatten(cls, constants: Any, children: Any) -> "Variables":
        params, state = children
        return cls(params, state, dict(constants))


@dataclass(frozen=True)
class Transformed:
    """The pure functions of a layer."""

    layer: Layer
    dtype: DTypeLike

    def init(self, key: jax.Array, *inputs: Any, **options: Any) -> Variables:
        """Creates the variables. It takes the options of `init_with_output`."""
        return self.init_with_output(key, *inputs, **options)[1]

    def init_with_output(
        self,
        key: jax.Array,
        *inputs: Any,
        mode: Mode = "train",
        capacity: int | None = None,
        batch_axes: int | None = None,
    ) -> tuple[Any, Variables]:
        """The layer's first output, and its variables.

        In 'decode' mode these include caches for `capacity` tokens. `batch_axes` says that the
        layer is written for one example, and that these inputs have so many more leading axes.
        `apply` then maps it over whatever leading axes its own inputs have.
        """
        initial_state: Arrays = {}
        frame = Frame({}, {}, {}, Seed(key), _checked(mode), self.dtype, capacity)
        frame.initial_state = initial_state
        layer = self.layer
        if batch_axes is not None:
            frame.constants[_BATCH_AXES], layer = batch_axes, per_example(layer, batch_axes)
        with entered(frame):
            output = layer(*inputs)
        return output, Variables(frame.params, initial_state, frame.constants)

    def apply(
        self,
        variables: Variables,
        key: jax.Array | None,
        *inputs: Any,
        mode: Mode = "eval",
        first_example: ArrayLike = 0,
        axis_name: str | None = None,
    ) -> tuple[Any, Variables]:
        """Returns the output and the variables with their new state.

        `first_example` is the index of the inputs' first row in the global batch, and
        `axis_name` the mapped axis over which that batch is divided.
        """
        frame = Frame(
            variables.params,
            dict(variables.state),
            variables.constants,
            Seed(key, first_example),
            _checked(mode),
            self.dtype,
            axis_name=axis_name,
        )
        layer = per_example(self.layer) if _BATCH_AXES in variables.constants else self.layer
        with entered(frame):
            output = layer(*inputs)
        return output, replace(variables, state=frame.state)


def transform(layer: Layer, dtype: DTypeLike = jnp.float32) -> Transformed:
    """Makes pure functions of a layer or a plain function, which multiplies in `dtype`."""
    return Transformed(layer, dtype)


def _checked(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise UsageError(f"The mode is {mode!r}, but must be one of {get_args(Mode)}.")
    return mode
