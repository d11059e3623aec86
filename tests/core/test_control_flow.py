import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail.core import (
    Variables,
    child,
    next_key,
    param,
    per_example,
    remat,
    scan,
    scan_layers,
    set_state,
    state,
    transform,
)
from ginrail.layers import Chunked, Dense, Dropout, Serial
from support.checks import KEY, assert_close, normal, random_variables, run

NOISY = Serial([Dense(6), Dropout(0.5), jnp.tanh, Dense(4)])


def output_and_gradient(layer, x):
    model = transform(layer)

    def loss(params, variables):
        y, _ = model.apply(Variables(params, variables.state), KEY, x, mode="train")
        return jnp.square(y).sum(), y

    variables = random_variables(layer, x)
    return jax.jit(jax.grad(loss, has_aux=True))(variables.params, variables)


@pytest.mark.parametrize("wrapped", [remat(NOISY), Chunked(NOISY, 6), Chunked(remat(NOISY), 8)])
def test_saving_memory_changes_neither_noise_nor_gradients(wrapped):
    x = normal(2, 11, 4)
    assert_close(output_and_gradient(wrapped, x), output_and_gradient(NOISY, x), 1e-4)


@pytest.mark.parametrize("batch_axes", [1, 2])
def test_chunks_do_not_change_the_noise_of_a_layer_for_one_example(batch_axes):
    layer, x = per_example(Dropout(0.5), batch_axes), normal(2, 6, 4)
    assert_close(run(Chunked(layer, 4), x, mode="train")[0], run(layer, x, mode="train")[0])


def test_scan_shares_parameters_threads_state_and_draws_fresh_keys():
    def step(h, x):
        set_state("calls", state("calls", lambda: 0) + 1)
        return child("dense", Dense(3, bias=False))(h) + x, jax.random.uniform(next_key())

    xs = normal(5, 3)
    (h, draws), variables = run(lambda xs: scan(step, jnp.zeros(3), xs), xs)
    expected = np.zeros(3)
    for x in xs:
        expected = expected @ variables.params["dense/kernel"] + x
    assert_close(h, expected)
    assert variables.state["calls"] == 5 and len(set(draws.tolist())) == 5


@pytest.mark.parametrize("period", [1, 2, 4])
def test_equal_layers_are_traced_once_and_equal_a_loop(period):
    traced = []

    def block(power):
        def call(x, shift):
            traced.append(power)
            set_state("calls", state("calls", lambda: 0) + power)
            return jnp.tanh(x @ param("w", (3, 3), jax.random.normal)) ** power + shift

        return call

    layers, x = [block(power + 1) for power in range(period)] * (4 // period), normal(2, 3)
    model = transform(lambda x: scan_layers(layers, x, 0.5))
    variables = jax.jit(model.init)(KEY, x)
    traced.clear()
    y, after = jax.device_get(jax.jit(model.apply)(variables, KEY, x))
    for index in range(4):
        x = np.tanh(x @ np.asarray(variables.params[f"{index}/w"])) ** (index % period + 1) + 0.5
        assert after.state[f"{index}/calls"] == index % period + 1
    assert_close(y, x)
    assert len(traced) == period
