"""The arrays of a run, as one pytree."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from ginrail.base.params import count_active
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.parallel.layouts import Layout

# The variables of an objective's frozen models lie among the trained model's, under this.
COMPANIONS = "_companions/"


class TrainState(NamedTuple):
    variables: Variables
    optimizer: Any = None
    # What is evaluated in place of the trained parameters, if an average of them is kept, and
    # the state that fits it.
    average: ByPath | None = None

    def averaged(self) -> Variables:
        """What is evaluated and exported."""
        variables, average = self.variables, self.average or {}
        params, state = (
            {path: average.get(path, x) for path, x in arrays.items()}
            for arrays in (variables.params, variables.state)
        )
        return replace(variables, params=params, state=state)

    def average_state(self) -> ByPath:
        return {k: x for k, x in (self.average or {}).items() if k in self.variables.state}

    def shardings(self, layout: Layout) -> "TrainState":
        arrays = self.variables.params, *self[1:]
        params, *others = layout.shardings(arrays, self.variables.constants)
        state = dict.fromkeys(self.variables.state, layout.everywhere)
        return TrainState(replace(self.variables, params=params, state=state), *others)

    def placed_shapes(self, layout: Layout) -> "TrainState":
        return placed_shapes(self, layout)

    def by_name(self) -> ByPath:
        """Flat, with names such as 'params/head/bias' and 'optimizer/0/mu/head/bias'."""
        return {_name(path): x for path, x in jax.tree.leaves_with_path(self)}

    def filled(self, arrays: ByPath) -> "TrainState":
        """The inverse of `by_name`."""
        return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self)

    def with_model_state(self, state: ByPath) -> "TrainState":
        return self._replace(variables=replace(self.variables, state=state))

    def control_defaults(self) -> dict[str, float]:
        return {k: x for k, x in self.variables.constants.items() if k in self.variables.state}

    def count_parameters(self) -> int:
        return sum(x.size for x in without_companions(self.variables).params.values())

    def count_active(self) -> int:
        own = without_companions(self.variables)
        return count_active({path: x.shape for path, x in own.params.items()}, own.constants)


def companion_prefix(name: str) -> str:
    return f"{COMPANIONS}{name}/"


def without_companions(variables: Variables) -> Variables:
    kinds = variables.params, variables.state, variables.constants
    return Variables(*({k: x for k, x in d.items() if not k.startswith(COMPANIONS)} for d in kinds))


def placed_shapes(state: Any, layout: Layout) -> Any:
    """The shapes of any state that has a method `shardings`, each with its sharding."""

    def placed(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(placed, state, state.shardings(layout))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").removeprefix("variables/")
