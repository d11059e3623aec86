"""Branches and loops in which devices may go different ways."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail.core import child, cond, examplewise, fori_loop, per_example, while_loop
from ginrail.core.pooling import Flow
from ginrail.data import Batch
from ginrail.layers import Embedding, Experts
from ginrail.optim import SGD
from support.checks import assert_close
from support.steps import random_state, stepped, steps_of


def halved(x):
    return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (halved, "statistic"),
        (jax.vmap(halved), "examples"),
        (lambda x: jax.lax.fori_loop(0, jnp.int32(3), lambda _, x: x / 2, x), "examples"),
        (lambda x: jnp.where(x.sum() > 1, x.sum(), 0), "statistic"),
        (lambda x: x.sum(0).max(), "statistic"),
        (lambda x: jnp.cos(x.sum()), "statistic"),
        (lambda x: 2 * x.sum(0).mean(), "sum"),
        (lambda x: jnp.cumprod(x, 0), "statistic"),
        (lambda x: jnp.cumprod(x, 1), "examples"),
    ],
)
def test_a_trace_shows_what_depends_on_several_examples(function, kind):
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((211, 4), jnp.float32))
    (origins,) = Flow(211).through(traced.jaxpr, [{"examples": ""}])
    assert ("statistic" if "statistic" in origins else "".join(origins)) == kind


def skipping(layer, x, tokens):
    wanted = tokens[..., None] > 3
    return x + cond(wanted.any(), lambda x: wanted * layer(x), jnp.zeros_like, x)


def pondering(layer, x, tokens):
    def of_example(x, tokens):
        return fori_loop(0, tokens[0] // 2, lambda _, x: jnp.tanh(layer(x)), x)

    return x + per_example(of_example)(x, tokens)


def settling(layer, x, tokens):
    def once_more(both):
        return both[0] + 2, jnp.tanh(layer(both[1]))

    return x + while_loop(lambda both: both[0] < tokens.max(), once_more, (0, x))[1]


def model(control_flow, tokens):
    x = child("embedding", Embedding(8, 8))(tokens)
    return control_flow(child("experts", Experts(4, 4, 2)), x, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    "control_flow",
    [skipping, examplewise(skipping), pondering, settling],
    ids=["cond", "declared cond", "loop for each example", "loop for the batch"],
)
def test_sharded_experts_work_where_only_some_devices_reach_them(devices, control_flow):
    tokens = np.int32(np.arange(8).reshape(4, 2))
    batch = Batch((tokens,), tokens[::-1], np.ones(tokens.shape, np.float32))

    def run(count, **layout):
        devices(count)
        steps = steps_of(functools.partial(model, control_flow), batch, optimizer=SGD, **layout)
        state = random_state(steps, batch)
        if control_flow in (pondering, settling):  # A loop of unknown length has no gradient.
            return steps.evaluate(state.variables, 0, [batch])
        (outputs,), state = stepped(steps, batch, 1, state)
        return outputs.loss, jax.device_get(state.variables)

    whole = run(1)
    assert_close(run(4, sharded=True, expert_parallel=2), whole, 1e-4)
