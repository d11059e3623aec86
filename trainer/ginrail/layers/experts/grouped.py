"""Running each expert on its own rows, and on no others.

XLA's `ragged_dot` skips the other experts only on a TPU. Elsewhere, batched products take a little
over an even share of each expert's rows, with the weights where they lie. A loop then visits the
experts that have more, slices each one's weights once, and takes those rows a tile at a time. In
decoding, most experts have no rows, and the loop does it all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.core.frame import ByPath, current_frame, for_device, platform
from ginrail.core.prefill import has_caches
from ginrail.core.shards import OfStack, unstacked
from ginrail.layers.experts.dispatch import Dispatch, Rows, take

Product = Callable[[jax.Array, jax.Array], jax.Array]
# (the product to use, weights, rows, their gates, their noise) -> the rows' outputs
Expert = Callable[[Product, ByPath, jax.Array, jax.Array, Any], jax.Array]

# In percent of an even share of the rows. A GPU waits for the host at each step of a loop.
_BATCHED = {"cpu": 106, "gpu": 125, "tpu": 125}
_TILE = {"cpu": 12, "gpu": 100}
_MAX_TILE = {"cpu": 256, "gpu": 4096}


class Tokens(NamedTuple):
    """[tokens, features], and arrays of [tokens, top_k]. The noise has no gradient."""

    x: jax.Array
    gates: jax.Array
    noise: Any = None


def run_experts(
    expert: Expert, weights: ByPath, tokens: Tokens, dispatch: Dispatch, n_experts: int
) -> jax.Array:
    """The sum of each token's outputs. `weights` are the local experts', out of `n_experts`."""
    frame = current_frame()
    is_counted = frame.kernels is not None and frame.kernels.counts
    # ragged_dot can't be mapped, as the rows of a batch are when their prompts differ in length.
    # And it takes a row for every assignment, which are mostly for other devices if those share.
    is_ragged = not (frame.is_mapped or has_caches()) and frame.expert_parts == 1
    if is_ragged and (platform() == "tpu" or is_counted):
        product = functools.partial(jax.lax.ragged_dot, group_sizes=dispatch.sizes)
        return _on_rows(expert, product, dispatch.all_rows(), weights, tokens)
    even = tokens.gates.size / n_experts

    def rows(percent: dict[str, int]) -> int:
        return min(len(tokens.x), 8 * math.ceil(even * for_device(percent) / 800))

    tile = min(rows(_TILE), for_device(_MAX_TILE))
    plan = _Plan(expert, rows(_BATCHED) if even >= 1 else 0, tile)
    run = _Plan.run if frame.mode == "decode" else _in_two_parts
    return run(plan, weights, tokens, dispatch)


def _on_rows(
    expert: Expert, product: Product, rows: Rows, weights: ByPath, tokens: Tokens
) -> jax.Array:
    gates, noise = jax.tree.map(rows.pick, tokens[1:])
    return rows.collect(expert(product, weights, rows.spread(tokens.x), gates, noise))


class _Plan(NamedTuple):
    """Each expert's first `batched` rows go in one product, and the rest `tile` at a time."""

    expert: Expert
    batched: int
    tile: int

    def run(self, *operands: Any) -> jax.Array:
        return self.add_the_rest(self.on_batched(*operands), *operands)

    def on_batched(self, weights: ByPath, tokens: Tokens, dispatch: Dispatch) -> jax.Array:
        if not self.batched:
            return jnp.zeros_like(tokens.x)
        weights = {name: unstacked(x) for name, x in weights.items()}
        return _on_rows(self.expert, jnp.matmul, dispatch.first_rows(self.batched), weights, tokens)

    def over_experts(self, dispatch: Dispatch, visit: Callable[..., Any], carry: Any) -> Any:
        """`visit(carry, index, over_tiles)` for each expert that has more than the batched rows.

        `over_tiles(step, carry)` in turn calls `step(carry, a tile's tokens, which of their k)`.
        """
        left = dispatch.sizes - self.batched
        (indices,) = jnp.nonzero(left > 0, size=len(left))

        def over_tiles(index: jax.Array, step: Callable[..., Any], carry: Any) -> Any:
            def of_tile(number: jax.Array, carry: Any) -> Any:
                ranks = self.batched + number * self.tile + jnp.arange(self.tile)
                own = dispatch.assignments(index, ranks)
                return step(carry, *jnp.divmod(own, dispatch.ranks.shape[1]))

            return jax.lax.fori_loop(0, -(-left[index] // self.tile), of_tile, carry)

        def of_expert(number: jax.Array, carry: Any) -> Any:
            return visit(carry, indices[number], functools.partial(over_tiles, indices[number]))

        return jax.lax.fori_loop(0, (left > 0).sum(), of_expert, carry)

    def add_the_rest(
        self, y: jax.Array, weights: ByPath, tokens: Tokens, dispatch: Dispatch
    ) -> jax.Array:
        def visit(y: jax.Array, index: jax.Array, over_tiles: Any) -> jax.Array:
            own = {name: _of_one(x, index).astype(y.dtype) for name, x in weights.items()}

            def step(y: jax.Array, at: jax.Array, k: jax.Array) -> jax.Array:
                return y.at[at].add(
                    self.expert(jnp.matmul, own, *_tile(tokens, at, k)), mode="drop"
                )

            return over_tiles(step, y)

        return self.over_experts(dispatch, visit, y)


def _of_one(weight: Any, index: jax.Array) -> jax.Array:
    """One expert's matrix, taken straight from a stack of layers if it lies in one."""
    x, layer = (weight.stacked, [weight.index]) if isinstance(weight, OfStack) else (weight, [])
    if not jax.typeof(x).sharding.mesh.auto_axes:
        return x[*layer, index]
    # On a mesh, the compiler moves all experts for a slice, and only the one for a gather.
    return x[*layer, index[None]][0]


def _forward(plan: _Plan, *marked: Any) -> tuple[jax.Array, Any]:
    weights, tokens, dispatch = operands = jax.tree.map(lambda x: x.value, marked)
    trained = {name: x.value for name, x in marked[0].items() if x.perturbed}

    def batched(trained: ByPath, x: jax.Array, gates: jax.Array) -> jax.Array:
        return plan.on_batched(weights | trained, Tokens(x, gates, tokens.noise), dispatch)

    y, pull_back = jax.vjp(batched, trained, tokens.x, tokens.gates)
    return plan.add_the_rest(y, *operands), (pull_back, operands)


def _backward(plan: _Plan, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    """The loop has kept nothing. It runs each tile again, and adds to the batched gradients."""
    pull_back, (weights, tokens, dispatch) = saved

    def visit(carry: Any, index: jax.Array, over_tiles: Any) -> Any:
        own, (d_weights, *d_tokens) = {name: x[index] for name, x in weights.items()}, carry

        def step(carry: Any, at: jax.Array, k: jax.Array) -> Any:
            (sums, d_x, d_gates), (x, gates, noise) = carry, _tile(tokens, at, k)

            def run(trained: ByPath, x: jax.Array, gates: jax.Array) -> jax.Array:
                return plan.expert(jnp.matmul, own | trained, x, gates, noise)

            more = jax.vjp(run, {name: own[name] for name in sums}, x, gates)[1](take(d_y, at))
            return (
                jax.tree.map(jnp.add, sums, more[0]),
                d_x.at[at].add(more[1], mode="drop"),
                d_gates.at[at, k].add(more[2][:, 0], mode="drop"),
            )

        sums = {name: x[index].astype(jnp.float32) for name, x in d_weights.items()}
        sums, *d_tokens = over_tiles(step, (sums, *d_tokens))
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(lambda x, new: put(x, new.astype(x.dtype)), d_weights, sums), *d_tokens

    d_weights, *d_tokens = plan.over_experts(dispatch, visit, pull_back(d_y))
    return dict.fromkeys(weights) | d_weights, Tokens(*d_tokens), None


_in_two_parts: Any = jax.custom_vjp(_Plan.run, nondiff_argnums=(0,))
_in_two_parts.defvjp(_forward, _backward, symbolic_zeros=True)


def _tile(tokens: Tokens, at: jax.Array, k: jax.Array) -> Tokens:
    by_assignment = jax.tree.map(lambda x: take(x, (at, k))[:, None], tokens[1:])
    return Tokens(take(tokens.x, at), *by_assignment)
