import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import transform
from ginrail.layers import (
    AxialPositions,
    BatchNorm,
    Branch,
    Dense,
    Dropout,
    LayerNorm,
    Parallel,
    Residual,
    Rotary,
    Select,
    Serial,
)
from support.checks import KEY, assert_close, normal, run


def test_combinators_route_values():
    layer = Serial(
        [
            Branch([jnp.negative, jnp.square, jnp.abs]),
            Select([1, 0]),
            Parallel([Residual(jnp.sqrt), jnp.exp]),
            jnp.subtract,
        ]
    )
    x = normal(4)
    assert_close(run(layer, x)[0], x**2 + abs(x) - np.exp(-x))


def test_dense_and_layer_norm_match_numpy():
    x = normal(2, 5, 4)
    y, variables = run(Serial([Dense(6), LayerNorm()]), x)
    z = x @ variables.params["0/kernel"]
    assert_close(y, (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5))


def test_batch_norm_trains_on_the_batch_and_evaluates_on_running_averages():
    x = 3 * normal(50, 4) + 1
    y, variables = run(BatchNorm(momentum=0.5), x, mode="train")
    assert_close(y, (x - x.mean(0)) / x.std(0), 1e-4)
    y, _ = transform(BatchNorm()).apply(variables, None, x)
    assert_close(y, (x - x.mean(0) / 2) / np.sqrt((x.var(0) + 1) / 2), 1e-4)


def test_dropout_keeps_the_mean_and_shares_its_mask():
    x = np.ones((100, 4, 100), np.float32)
    y = np.asarray(run(Dropout(0.25, shared_axes=[1]), x, mode="train")[0])
    assert abs((y == 0).mean() - 0.25) < 0.015 and abs(y.mean() - 1) < 0.02
    assert (y == y[:, :1]).all()
    assert np.array_equal(run(Dropout(0.25), x)[0], x)


def test_axial_positions_join_a_row_of_each_table():
    y, variables = run(AxialPositions(12, (3, 4), (2, 3)), np.zeros((1, 11, 5), np.float32))
    rows, columns = variables.params["axis_0"], variables.params["axis_1"]
    assert_close(y[0], np.stack([np.r_[rows[i // 4], columns[i % 4]] for i in range(11)]))


def test_axial_dropout_is_broadcast_over_grid_axes():
    layer = AxialPositions(16, (4, 4), dropout=0.5, dropout_shared_axes=(2, 3))
    y, _ = run(layer, np.zeros((8, 16, 6), np.float32), mode="train")
    dropped = np.asarray(y == 0).reshape(8, 4, -1)
    assert (dropped == dropped[..., :1]).all() and 0.2 < dropped.mean() < 0.8


def test_too_many_positions_are_refused():
    with pytest.raises(UsageError, match="max_len is 4"):
        transform(AxialPositions(4)).init(KEY, normal(1, 5, 2))


def test_rotary_positions_multiply_by_a_complex_phase():
    x = normal(1, 7, 2, 8)
    phase = np.exp(1j * np.arange(7)[:, None, None] * 10_000.0 ** (-np.arange(4) / 4))
    turned = (x[..., :4] + 1j * x[..., 4:]) * phase
    assert_close(Rotary()(x, jnp.arange(7)), np.concatenate([turned.real, turned.imag], -1))
