"""The state as the step holds it: equal layers' arrays lie stacked, as their scan reads them.

So the step copies nothing, and compiles one update for all of them. Evaluation and decoding take
them as they lie. Only checkpoints, and the weights that users are handed, have an array a layer.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.core.shards import OfStack, Stacked, by_layer
from ginrail.core.transforms.stacking import alike
from ginrail.optim.tensors import map_dicts
from ginrail.parallel.layouts import Layout
from ginrail.runs.lazy import Lazy, batch_bytes, bytes_per_device, fetched
from ginrail.runs.state import TrainState

# The paths of equal layers.
Group = tuple[str, ...]


class ParamSet(NamedTuple):
    """Some parameters, with all that is kept for each of them in dicts by its path."""

    params: ByPath
    optimizer: Any
    average: ByPath | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedState:
    """A stack's arrays have the paths of its group's first layer, and an axis over the layers."""

    rest: TrainState
    stacks: tuple[ParamSet, ...] = ()
    groups: tuple[Group, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, state: TrainState, groups: Sequence[Group]) -> "StackedState":
        """It takes the layers' arrays out of `state`, so that each stack frees its own. Those
        that are `Lazy` are fetched a stack at a time."""

        def stack(group: Group, node: Any) -> Any:
            if not isinstance(node, dict):
                return _stacked(*[node] * len(group))  # such as a count of steps
            own = [path for path in node if path.startswith(f"{group[0]}/")]
            return {k: jax.tree.map(_stacked, *map(node.pop, alike(k, group))) for k in own}

        rest = _part_of(state)
        stacks = tuple(map_dicts(functools.partial(stack, group), rest) for group in groups)
        return cls(fetched(_with_part(state, rest)), stacks, tuple(groups))

    def without(self, paths: Collection[str]) -> "StackedState":
        """Without some parameters."""
        rest = ({k: x for k, x in part.params.items() if k not in paths} for part in self.parts)
        return self.with_parts(
            [part._replace(params=own) for part, own in zip(self.parts, rest, strict=True)]
        )

    def by_layer(self) -> TrainState:
        """As a checkpoint has it. Nothing is copied: a layer of a stack is `Lazy`."""

        def merge(rest: Any, *nodes: Any) -> Any:
            if not isinstance(rest, dict):
                return rest
            return rest | {
                own: jax.tree.map(functools.partial(_lazy_layer, index=index), value)
                for group, node in zip(self.groups, nodes, strict=True)
                for path, value in node.items()
                for index, own in enumerate(alike(path, group))
            }

        return _with_part(self.rest, map_dicts(merge, *self.parts)) if self.groups else self.rest

    def averaged(self) -> Variables:
        """What is evaluated, as it lies."""
        parts = [ParamSet(part.params | (part.average or {}), None, None) for part in self.parts]
        state = self.rest.variables.state | self.rest.average_state()
        return self.with_parts(parts).with_model_state(state).variables

    @property
    def parts(self) -> list[ParamSet]:
        return [_part_of(self.rest), *self.stacks]

    def with_parts(self, parts: Sequence[ParamSet]) -> "StackedState":
        return replace(self, rest=_with_part(self.rest, parts[0]), stacks=tuple(parts[1:]))

    def map_parts(self, function: Callable[..., ParamSet], *arrays: ByPath) -> "StackedState":
        """`function(part, *its arrays)` sees one layer at a time, as if none were stacked."""

        def apply(function: Callable[..., ParamSet], part: ParamSet) -> ParamSet:
            return function(
                part,
                *({k: _array(x) for k, x in some.items() if k in part.params} for some in arrays),
            )

        rest, *stacks = self.parts
        return self.with_parts(
            [apply(function, rest), *(apply(jax.vmap(function), part) for part in stacks)]
        )

    def with_model_state(self, state: ByPath) -> "StackedState":
        return replace(self, rest=self.rest.with_model_state(state))

    def with_average_state(self, state: ByPath) -> "StackedState":
        if self.rest.average is None:
            return self
        return replace(self, rest=self.rest._replace(average=self.rest.average | state))

    @property
    def variables(self) -> Variables:
        """With the parameters as they lie."""
        stacks = {
            path: Stacked(x, alike(path, group))
            for group, part in zip(self.groups, self.stacks, strict=True)
            for path, x in part.params.items()
        }
        return replace(self.rest.variables, params=self.rest.variables.params | stacks)

    def shardings(self, layout: Layout) -> "StackedState":
        stacks = layout.shardings(self.stacks, self.rest.variables.constants, stacked=True)
        return replace(self, rest=self.rest.shardings(layout), stacks=stacks)


def save_bytes(state: StackedState) -> int:
    """What a save takes on each device beyond the state, of which the placed shapes will do."""
    (device, *_) = jax.tree.leaves(state)[0].sharding.device_set
    # A batch of layers, and each replica's slice of it. A CPU's memory has the encoded form too.
    return batch_bytes(state.by_layer()) * (3 if device.platform == "cpu" else 2)


def unstacked(variables: Variables) -> Variables:
    """With an array for each layer, which takes a copy of those that are stacked."""
    return fetched(lazily_unstacked(variables))


def lazily_unstacked(variables: Variables) -> Variables:
    params = {
        path: _lazy_layer(x.stacked, x.index) if isinstance(x, OfStack) else x
        for path, x in by_layer(variables.params).items()
    }
    return replace(variables, params=params)


def layer_paths(params: ByPath) -> list[str]:
    """In the order of `squared_norms`."""
    return [own for path, x in sorted(params.items()) for own in getattr(x, "paths", [path])]


def squared_norms(params: ByPath) -> jax.Array:
    """Of each layer's array."""
    sums = [
        jnp.square(_array(x)).sum(range(isinstance(x, Stacked), _array(x).ndim))
        for _, x in sorted(params.items())
    ]
    return jnp.hstack(sums or [jnp.zeros(0)])


def take_stacks(params: ByPath, like: ByPath) -> ByPath:
    """Moves those stacks of `like` out of `params` that it has every layer of, one at a time."""
    stacks = [x.paths for x in like.values() if isinstance(x, Stacked)]
    return {
        paths[0]: Stacked(_stacked(*map(params.pop, paths)), paths)
        for paths in stacks
        if params.keys() >= set(paths)
    }


def stackable(groups: Sequence[Group], params: ByPath, frozen: Collection[str]) -> list[Group]:
    """The outermost groups of several layers whose parameters are frozen alike."""
    found: list[Group] = []
    for group in sorted({x for x in groups if len(x) > 1}, key=lambda x: (len(x[0]), x)):
        own = [path for path in params if path.startswith(f"{group[0]}/")]
        is_inner = any(f"{a}/".startswith(f"{b}/") for a in group for other in found for b in other)
        kinds = ({(p in params, p in frozen) for p in alike(path, group)} for path in own)
        is_uniform = all(len(kind) == 1 for kind in kinds)
        if own and is_uniform and not is_inner:
            found.append(group)
    return found


def _array(param: Any) -> Any:
    return param.layers if isinstance(param, Stacked) else param


def _part_of(state: TrainState) -> ParamSet:
    """Without the model's state, which is never stacked."""
    average = state.average and {
        path: x for path, x in state.average.items() if path not in state.variables.state
    }
    return ParamSet(state.variables.params, state.optimizer, average)


def _with_part(state: TrainState, part: ParamSet) -> TrainState:
    average = None if part.average is None else part.average | state.average_state()
    return TrainState(replace(state.variables, params=part.params), part.optimizer, average)


def _stacked(*layers: Any) -> jax.Array:
    # The layers are freed only once it is made, and the next stack needs their room.
    return jax.block_until_ready(_stack(*fetched(layers)))


def _lazy_layer(stacked: jax.Array, index: int) -> Lazy:
    size = bytes_per_device(stacked) // stacked.shape[0]
    return Lazy(stacked.shape[1:], stacked.dtype, size, _layers, (stacked, index))


def _layers(places: list[tuple[jax.Array, int]]) -> list[jax.Array]:
    return [_layer(*place) for place in places]


# Each is compiled once for a shape, however many layers there are.


@jax.jit
def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


@jax.jit
def _layer(stacked: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stacked, index, keepdims=False)
