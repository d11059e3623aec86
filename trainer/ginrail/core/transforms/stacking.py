"""Equal layers as one scan, so that they are traced and compiled once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from ginrail.core.frame import Alias, ByPath, Seed, current_frame, is_initializing, mode
from ginrail.core.naming import Child, Layer, child
from ginrail.core.prefill import has_caches
from ginrail.core.shards import OfStack, is_sharded, unstacked
from ginrail.core.structure import structure
from ginrail.core.transforms.pure import Pure
from ginrail.core.transforms.recomputation import Recompute, checkpointed

# A constant that says that equal layers may differ in their variables all the same.
UNSTACKED = "#unstacked"
# A scan copies each kept activation into a stack and out again. Unrolling spares that, but what
# it compiles grows with depth, and isn't repaid while the activations fit a cache.
MAX_UNROLLED, _LEAST_UNROLLED_SIZE = 8, 2**20


def scan_layers(
    layers: Sequence[Layer], x: Any, *context: Any, recompute: Recompute = "none"
) -> Any:
    """Applies each layer in turn, as `x = child(str(index), layer)(x, *context)`.

    Where layers repeat, singly or with some period, only one period is compiled.

    Args:
        layers: each keeps the shape and type of `x`, and uses only its own variables.
        x: the first layer's input.
        context: passed to every layer, such as a mask.
        recompute: what the backward pass computes again: `'none'`, all of a layer
            `'except_products'` with its weights, or whole `'layers'` from their inputs.
    """
    if has_caches():
        for index, layer in enumerate(layers):
            x = unrolled(str(index), layer, x, *context)
        return x
    for scan in scans_of(layers):
        stacks = [Stack(list(map(str, equal)), layers[equal[0]]) for equal in scan.equal]
        if is_initializing():
            x = _initialize(stacks, scan.seeds(), x, context)
        else:
            x = _scan(stacks, scan.seeds(), x, context, recompute)
    return x


def unrolled(name: str, layer: Layer, x: Any, *context: Any) -> Any:
    """Calls one of several equal layers outside a scan."""
    frame = current_frame()
    params, prefix = frame.params, frame.scope.path_of(f"{name}/")
    own = {k: p for k, p in params.items() if isinstance(p, OfStack) and k.startswith(prefix)}
    if own:
        # XLA would otherwise slice every layer's weights out of their stacks before the first runs.
        x, own = jax.lax.optimization_barrier((x, own))
        frame.params = params | own
    x = child(name, layer)(x, *context)
    frame.params = params
    return x


class Scan(NamedTuple):
    """Consecutive layers that are compiled together, since their first `period` repeat."""

    indices: range
    period: int
    # Whether there are no other layers.
    is_alone: bool

    @property
    def equal(self) -> list[range]:
        """For each layer of the first period, its index and those of its repeats."""
        return [self.indices[first :: self.period] for first in range(self.period)]

    def seeds(self) -> Seed:
        """A seed for each iteration. A lone scan's layers draw keys by the first period's paths
        and the iteration. Others draw by their own paths, as if no layer repeated."""
        seed, scope = current_frame().seed, current_frame().scope
        paths = [tuple(scope.path_of(str(index)) for index in equal) for equal in self.equal]

        def of_iteration(index: jax.Array) -> Seed:
            if self.is_alone or len(paths[0]) == 1:
                return seed.for_iteration(index)
            aliases = *seed.aliases, *(Alias(index, own) for own in paths)
            return seed.for_iteration(0)._replace(aliases=aliases)

        return jax.vmap(of_iteration)(jnp.arange(len(paths[0])))


def scans_of(layers: Sequence[Any]) -> list[Scan]:
    """Cuts the layers into scans. Neighbours that don't repeat share a scan of one iteration."""
    is_unstacked = current_frame().constants.get(UNSTACKED)
    kinds = [i if is_unstacked else layers.index(layer) for i, layer in enumerate(layers)]
    scans: list[Scan] = []
    while (start := scans[-1].indices.stop if scans else 0) < len(kinds):
        length, period = _best_repetition(kinds[start:])
        stop = start + length
        if length == 1 and scans and scans[-1].period == len(scans[-1].indices):
            start = scans.pop().indices.start
            period = stop - start
        scans.append(Scan(range(start, stop), period, is_alone=stop - start == len(kinds)))
    return scans


def _best_repetition(kinds: list[int]) -> tuple[int, int]:
    """The length and the period of the beginning that spares the most layers their compilation."""
    found = [(1, 1)]
    for period in range(1, len(kinds) // 2 + 1):
        length = period
        while kinds[length : length + period] == kinds[:period]:
            length += period
        found.append((length, period))
    return max(found, key=lambda x: x[0] - x[1])


def note_stack(paths: Sequence[str]) -> None:
    structure().stacks.append(tuple(paths))
    structure().recomputes = True


def alike(path: str, paths: Sequence[str]) -> tuple[str, ...]:
    """Given a path under the first of `paths`, the same path under each of them."""
    return tuple(own + path.removeprefix(paths[0]) for own in paths)


class Stack:
    """Children that are the same layer, as one pure function under the first one's path."""

    def __init__(self, names: Sequence[str], layer: Layer) -> None:
        self.paths = [current_frame().scope.claim(name) for name in names]
        self.layer = Pure(Child(self.paths[0], layer))

    def own(self, variables: ByPath) -> ByPath:
        """The variables under the first child's path."""
        return {path: x for path, x in variables.items() if path.startswith(f"{self.paths[0]}/")}

    def stacked(self, variables: ByPath) -> ByPath:
        """The first child's variables, each with a new leading axis over the children."""

        def stack(path: str) -> Any:
            first, paths = variables[path], alike(path, self.paths)
            if isinstance(first, OfStack) and first.paths == paths:
                return first.stacked
            return jax.tree.map(
                lambda *xs: jnp.stack(xs), *(unstacked(variables[p]) for p in paths)
            )

        return {path: stack(path) for path in self.own(variables)}

    def apart(self, params: ByPath) -> ByPath:
        """In evaluation, each child's own array of every parameter that `stacked` would copy."""
        paths = self.own(params) if mode() == "eval" and len(self.paths) > 1 else ()
        found = {path: [params[own] for own in alike(path, self.paths)] for path in paths}
        return jax.lax.stop_gradient(
            {k: xs for k, xs in found.items() if not any(isinstance(x, OfStack) for x in xs)}
        )

    def unstacked(self, stacked: ByPath) -> ByPath:
        return {
            own: x[i]
            for path, x in stacked.items()
            for i, own in enumerate(alike(path, self.paths))
        }

    def commit(self, state: ByPath) -> None:
        self.layer.commit(self.unstacked(state))


def picked(sliced: ByPath, apart: ByPath, index: jax.Array) -> ByPath:
    """An iteration's slice of stacked parameters, taken from those that lie `apart` if it can be.

    Unless a gradient needs their stack, the compiler then drops it.
    """
    return sliced | _pick({path: sliced[path] for path in apart}, apart, index) if apart else sliced


@jax.custom_jvp
def _pick(sliced: ByPath, apart: ByPath, index: jax.Array) -> ByPath:
    def of_layer(*own: Any) -> ByPath:
        # Frozen layers may have another type than the rest.
        layer = dict(zip(apart, own, strict=True))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), layer, sliced)

    layers = zip(*apart.values(), strict=True)
    return jax.lax.switch(index, [functools.partial(of_layer, *own) for own in layers])


# The gradient of a switch would add to every layer's in each iteration.
_pick.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def _scan(stacks: Sequence[Stack], seeds: Seed, x: Any, context: Any, recompute: Recompute) -> Any:
    layers = [checkpointed(s.layer, recompute, in_scan=len(s.paths) > 1) for s in stacks]
    aparts = [stack.apart(current_frame().params) for stack in stacks]

    def repeat(x: Any, item: Any) -> tuple[Any, list[ByPath]]:
        variables, seed, index = item
        written = []
        for layer, apart, (params, state) in zip(layers, aparts, variables, strict=True):
            x, state = layer(picked(params, apart, index), state, seed, x, *context)
            written.append(state)
        return x, written

    indices = jnp.arange(len(stacks[0].paths))
    keeps_all = recompute == "none" and mode() == "train" and not is_sharded(current_frame().params)
    is_large = sum(map(jnp.size, jax.tree.leaves(x))) >= _LEAST_UNROLLED_SIZE
    unroll = keeps_all and is_large and len(indices) * len(stacks) <= MAX_UNROLLED
    x, state = jax.lax.scan(repeat, x, (_variables_of(stacks), seeds, indices), unroll=unroll)
    for stack, written in zip(stacks, state, strict=True):
        stack.commit(written)
    return x


def _initialize(stacks: Sequence[Stack], seeds: Seed, x: Any, context: Any) -> Any:
    """A later call finds the variables of the first, but may add to them, as `add_loss` does."""
    frame, calls = current_frame(), structure().calls

    def repeat(x: Any, item: Any) -> tuple[Any, Any]:
        variables, seed = item
        created = []
        for stack, (params, state) in zip(stacks, variables, strict=True):
            x, own = stack.layer.initialize(params, state, seed, x, *context)
            for path in own.constants.keys() - frame.constants.keys():
                frame.constants |= dict.fromkeys(alike(path, stack.paths), own.constants[path])
            new = {path: array for path, array in own.params.items() if path not in params}
            created.append((new, own.initial_state, own.state))
        return x, created

    x, created = jax.lax.scan(repeat, x, (_variables_of(stacks), seeds))
    for stack, (params, initial_state, state) in zip(stacks, created, strict=True):
        frame.params |= stack.unstacked(params)
        cast(ByPath, frame.initial_state).update(stack.unstacked(initial_state))
        stack.commit(state)
        note_stack(stack.paths)
    for paths in zip(*(stack.paths for stack in stacks), strict=True):
        for stack, own in zip(stacks, paths, strict=True):
            traced = [path for path in calls if f"{path}/".startswith(f"{stack.paths[0]}/")]
            calls |= {own + path.removeprefix(stack.paths[0]): calls[path] for path in traced}
    return x


def _variables_of(stacks: Sequence[Stack]) -> list[tuple[ByPath, ByPath]]:
    frame = current_frame()
    return [(stack.stacked(frame.params), stack.stacked(frame.state)) for stack in stacks]
