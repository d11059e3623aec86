import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail.core import Variables, child, next_key, remat, scan, set_state, state, transform
from ginrail.layers import Chunked, Dense, Dropout, Serial
from support.checks import KEY, assert_close, normal, run

NOISY = Serial([Dense(6), Dropout(0.5), jnp.tanh, Dense(4)])


def output_and_gradient(layer, x):
    model = transform(layer)

    def loss(params, variables):
        y, _ = model.apply(Variables(params, variables.state), KEY, x, mode="train")
        return jnp.square(y).sum(), y

    variables = model.init(KEY, x)
    return jax.jit(jax.grad(loss, has_aux=True))(variables.params, variables)


@pytest.mark.parametrize("wrapped", [remat(NOISY), Chunked(NOISY, 6), Chunked(remat(NOISY), 8)])
def test_saving_memory_changes_neither_noise_nor_gradients(wrapped):
    x = normal(2, 11, 4)
    assert_close(output_and_gradient(wrapped, x), output_and_gradient(NOISY, x), 1e-4)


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
