"""The layer of experts, against plain versions that run every expert on every token."""

import re
from dataclasses import replace
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from ginrail import UsageError
from ginrail.core import remember, transform
from ginrail.core.frame import current_frame
from ginrail.decoding import Decoder
from ginrail.layers import Chunked, Dense, Experts, ReversibleBlock, ReversibleStack, Router, Serial
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.layers.attention.kernels.fitting import Target
from ginrail.layers.experts.dispatch import Dispatch
from ginrail.layers.experts.grouped import Tokens, run_experts
from ginrail.layers.lora import LoRA, install, merged
from ginrail.parallel.topologies import named_topology
from ginrail.training.step.flops import count_flops
from ginrail_models import DecoderLM
from support.checks import KEY, assert_close, normal, random_like, slow

# The tokens have much in common, so some experts get far more than their share.
X = normal(2, 30, 6) + 2 * normal(6, seed=1)


def variables_of(layer, *inputs):
    shapes = jax.eval_shape(transform(layer).init, KEY, *inputs)
    return replace(shapes, params=random_like(shapes.params), state=random_like(shapes.state))


def on(platform, layer):
    def placed(*inputs):
        current_frame().kernels = Kernels("xla", Target(platform), None)
        return layer(*inputs)

    return placed


def in_numpy(layer, variables, token):
    def expert(prefix, *index):
        up, gate, down = (
            variables.params[f"{prefix}{name}/kernel"][index] for name in ("up", "gate", "down")
        )
        return (token @ up * (token @ gate) / (1 + np.exp(-token @ gate))) @ down

    router, odds = layer.router, np.exp(np.float64(token @ variables.params["router/kernel"]))
    scores = odds / odds.sum() if router.scores == "softmax" else odds / (1 + odds)
    best = np.argsort(-scores - variables.state.get("router/expert_bias", 0))[: layer.top_k]
    gates = scores[best] / (scores[best].sum() if layer.top_k > 1 else 1)
    gates = scores[best] if router.renormalize is False else gates
    routed = sum(router.scale * gate * expert("", e) for gate, e in zip(gates, best, strict=True))
    return routed + (expert("shared/") if layer.n_shared else 0)


@pytest.mark.parametrize(
    "layer",
    [
        Experts(5, 7, 3, n_shared=2),
        slow(Experts(5, 7, 2, router=Router("sigmoid", False, scale=2.5, bias_rate=0.1))),
        slow(Experts(5, 70, 1)),
    ],
)
def test_a_token_gets_the_weighted_sum_of_its_experts(layer):
    variables = variables_of(layer, X)
    expected = [[in_numpy(layer, variables, token) for token in row] for row in X]
    assert_close(jax.jit(transform(layer).apply)(variables, None, X)[0], np.array(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_range_of_experts_gives_its_own_part_and_its_gradients(platform):
    rng = np.random.default_rng(0)
    # Of the local experts 1 to 4, one has most tokens and one has none.
    odds = [0.1, 0.05, 0.7, 0, 0.1, 0.05]
    choices = np.int32([rng.choice(6, 2, replace=False, p=odds) for _ in range(60)])

    def grouped(kernels, x, gates):
        def expert(product, weights, rows, gates, _):
            return jnp.tanh(product(rows, weights["w"])) * gates

        dispatch = Dispatch.of(choices, 4, first=jnp.int32(1))
        layer = on(
            platform, lambda: run_experts(expert, {"w": kernels}, Tokens(x, gates), dispatch, 6)
        )
        return transform(layer).init_with_output(KEY)[0]

    def plain(kernels, x, gates):
        weights = ((choices[..., None] == np.arange(1, 5)) * gates[..., None]).sum(1)
        return jnp.einsum("te,etf->tf", weights, jnp.tanh(x @ kernels))

    def both_passes(function, *inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(normal(60, 6, seed=2))

    inputs = normal(4, 6, 6), X.reshape(60, 6), normal(60, 2)
    assert_close(
        *(jax.jit(both_passes, static_argnums=0)(f, *inputs) for f in (grouped, plain)), 1e-4
    )


def loops_in(jaxpr, depth=0):
    for equation in jaxpr.eqns:
        is_loop = equation.primitive.name == "while"
        if is_loop:
            yield depth, equation
        for inner in jaxprs_in_params(equation.params):
            yield from loops_in(inner, depth + is_loop)


@pytest.mark.parametrize("platform", ["gpu", slow("cpu"), slow("tpu")])
def test_at_qwen3_s_size_no_platform_computes_or_copies_the_other_experts(platform):
    layer, x = on(platform, Experts(768, 128, 8)), jax.ShapeDtypeStruct((4, 4096, 2048), "float32")
    model = transform(layer)
    variables = jax.eval_shape(model.init, KEY, x)
    both = jax.grad(lambda own, x: model.apply(own, None, x)[0].sum(), (0, 1))
    traced = jax.jit(both).trace(variables, x)
    active = 3 * 2 * x.size * 8 * 3 * 768
    assert active <= count_flops(traced.jaxpr.jaxpr) < 1.3 * active
    if platform == "tpu":
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count('chlo.ragged_dot"') >= 8
        return
    # The loops over tiles are given one expert's weights, so they slice none.
    inner = [loop for depth, loop in loops_in(traced.jaxpr.jaxpr) if depth]
    assert len(inner) == 2 and max(x.aval.ndim for loop in inner for x in loop.invars) == 2


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs ginrail[cuda13]")
def test_compiled_for_an_h100_each_expert_has_only_its_own_rows(optimised):
    placed = jax.NamedSharding(jax.sharding.Mesh(named_topology("h100:1x1").devices, "x"), jax.P())
    model = transform(on("gpu", Experts(768, 128, 8)), "bfloat16")
    x = jax.ShapeDtypeStruct((4, 4096, 2048), "bfloat16")
    given = jax.eval_shape(model.init, KEY, x), x
    both = jax.grad(lambda own, x: jnp.square(model.apply(own, None, x)[0]).sum(), (0, 1))
    compiled = jax.jit(both, in_shardings=placed).lower(*given).compile()
    shapes = re.findall(r"= \(?bf16\[([\d,]+)\].*(?: dot\(|__cublas)", compiled.as_text())
    # An even share is 1,024 rows. The others are the weights' gradients.
    assert {x.split(",")[1] for x in shapes if x.startswith("128,")} == {"1280", "768", "2048"}
    assert not re.search(r"\[128,\d{3,},\d{3,}\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30


@pytest.mark.slow
def test_decoding_gives_the_full_pass_and_reads_no_idle_expert():
    layer = Experts(4, 16, 2, router=Router(bias_rate=0.1))
    model, tokens = (
        transform(DecoderLM(11, 8, n_layers=1, n_heads=2, feed_forward=layer)),
        [3, 1, 4],
    )
    variables = variables_of(model.layer, np.int32([tokens]))
    decoder = Decoder(model, variables, capacity=4)
    logits, _ = decoder.step(decoder.prefill([tokens[:2], tokens[:1]])[1], np.int32([4, 1]))
    full = jax.jit(model.apply)(variables, None, np.int32([tokens]))[0]
    assert_close(logits, full[0, [2, 1], :], 1e-4)

    def step(variables):
        return transform(layer, jnp.bfloat16).apply(variables, None, X[:1, :1], mode="decode")[0]

    jaxpr = jax.make_jaxpr(step)(variables_of(layer, X)).jaxpr
    assert count_flops(jaxpr) == 2 * 6 * (16 + 3 * 4)  # The router, and a turn of the loop.
    assert "bf16[16," not in str(jaxpr)


def by_last_bit(x, n_experts, top_k):
    """A router whose choice any rounding may change."""
    choices = remember(lambda: jax.lax.bitcast_convert_type(x[..., :1], jnp.int32) % n_experts)
    return choices, jax.nn.sigmoid(x[..., 1:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda x: Chunked(x, 16),
        pytest.param(lambda x: x, marks=pytest.mark.release),
        pytest.param(lambda x: Serial([Chunked(x, 16)]), marks=pytest.mark.release),
    ],
)
def test_a_reversible_stack_replays_the_routing(wrapped):
    layer = wrapped(Experts(3, 2, 1, router=by_last_bit, activation="tanh", gated=False))
    blocks = [ReversibleBlock(Dense(6), layer)] * 2
    variables = variables_of(ReversibleStack(blocks), X)

    def gradients(recompute):
        def loss(variables):
            stack = transform(on("tpu", ReversibleStack(blocks, recompute)))
            return sum(jnp.sin(y).sum() for y in stack.apply(variables, None, X, mode="train")[0])

        return jax.jit(jax.grad(loss))(variables).params

    assert_close(gradients(True), gradients(False), 2e-3)


@pytest.mark.slow
def test_each_expert_s_adapter_equals_its_merged_kernel():
    def adapted(x):
        install(LoRA(rank=2))
        return layer(x)

    layer = Experts(5, 4, 2, gated=False)
    variables, apply = variables_of(adapted, X), jax.jit(transform(layer).apply)
    assert variables.params["down/lora_a"].shape == (4, 5, 2)
    assert_close(apply(variables, None, X)[0], apply(merged(variables), None, X)[0], 1e-3)


def test_more_choices_than_experts_are_refused():
    with pytest.raises(UsageError, match="top_k is 3, but there are 2"):
        variables_of(Experts(5, 2, 3), X)
