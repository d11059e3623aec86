import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ginrail import UsageError
from ginrail.layers import AvgPool, Conv, MaxPool, Orthogonal, Pick, RMSNorm, Slice, VarianceScaling
from support.checks import KEY, assert_close, normal, run

X = normal(2, 7, 10, 3)
SHAPES = [((3, 3), (1, 1), "SAME"), ((2, 5), (2, 3), "SAME"), ((3, 2), (2, 1), "VALID")]


def windows(size, strides, padding):
    """[batch, height, width, channels, *size], with NaN for padding."""
    totals = [
        max(0, (-(-n // s) - 1) * s + k - n) * (padding == "SAME")
        for n, k, s in zip(X.shape[1:3], size, strides, strict=True)
    ]
    pads = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    padded = np.pad(X, pads, constant_values=np.nan)
    return sliding_window_view(padded, size, (1, 2))[:, :: strides[0], :: strides[1]]


@pytest.mark.parametrize("shape", SHAPES)
def test_convolution_and_pooling_match_numpy_on_a_non_square_image(shape):
    y, variables = run(Conv(4, *shape), X)
    expected = np.einsum(
        "bhwcij,ijcf->bhwf", np.nan_to_num(windows(*shape)), variables.params["kernel"]
    )
    assert_close(y, expected)
    assert_close(run(MaxPool(*shape), X)[0], np.nanmax(windows(*shape), (4, 5)))
    assert_close(run(AvgPool(*shape), X)[0], np.nanmean(windows(*shape), (4, 5)))


def test_the_mean_of_bytes_does_not_overflow():
    assert AvgPool()(np.full((1, 2, 2, 1), 200, np.uint8)) == 200


def test_a_slice_of_an_axis_that_is_not_there_is_refused():
    with pytest.raises(UsageError, match="axis is 4, but the input has 4 axes"):
        Slice(1, axis=4)(X)


def test_slicing_picking_and_rms_norm_match_numpy():
    assert_close(run(Slice(1, -2, 3, axis=-2), X)[0], X[:, :, 1:-2:3])
    assert_close(run(Pick(), X, np.array([6, 2]))[0], np.stack([X[0, 6], X[1, 2]]))
    assert_close(run(RMSNorm(), X)[0], X / np.sqrt((X**2).mean(-1, keepdims=True) + 1e-6))


@pytest.mark.parametrize("shape", [(), (5,), (3, 7), (7, 3), (3, 2, 4, 5)])
def test_an_orthogonal_start_fits_any_shape(shape):
    value = np.asarray(jax.jit(lambda: Orthogonal(2.0)(KEY, shape))())
    matrix = np.reshape(value, (-1, shape[-1] if shape else 1))
    assert value.shape == shape
    assert_close(np.linalg.svd(matrix)[1], np.full(min(matrix.shape), 2))


def test_an_orthogonal_start_favours_no_sign():
    corner = jax.jit(jax.vmap(lambda key: Orthogonal()(key, (3, 3))[0, 0]))
    corners = np.asarray(corner(jax.random.split(KEY, 1000)))
    assert abs(corners.mean()) < 0.06  # Plain QR gives -0.5.


@pytest.mark.parametrize("distribution", ["uniform", "normal", "truncated_normal"])
@pytest.mark.parametrize(("fan", "size"), [("fan_in", 180), ("fan_out", 540), ("fan_avg", 360)])
def test_variance_scaling_counts_the_kernel_s_extent(distribution, fan, size):
    value = VarianceScaling(2.0, fan, distribution)(KEY, (3, 3, 20, 60))
    assert value.var() * size == pytest.approx(2, rel=0.05)
