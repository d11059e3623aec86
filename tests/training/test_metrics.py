import numpy as np
import optax
import pytest

from ginrail import training
from support.checks import assert_close, normal

LOGITS, MASK = normal(4, 3), np.float32([1, 0, 2, 1])
CLASSES, BITS = np.array([0, 99, 2, 1]), np.float32(normal(4, 3, seed=1) > 0)
SMOOTHED = optax.smooth_labels(np.eye(3)[CLASSES % 3], 0.1)


@pytest.mark.parametrize(
    ("name", "output", "target", "values"),
    [
        ("smoothed_cross_entropy", LOGITS, CLASSES, optax.softmax_cross_entropy(LOGITS, SMOOTHED)),
        (
            "binary_cross_entropy",
            LOGITS[:, 0],
            BITS[:, 0],
            np.log1p(np.exp(LOGITS * (1 - 2 * BITS)))[:, 0],
        ),
        ("bit_error_rate", LOGITS[:, 0], BITS[:, 0], (LOGITS * (2 * BITS - 1) < 0)[:, 0]),
        ("bits_per_dim", LOGITS[:, 0], CLASSES, -np.log2(np.exp(LOGITS[:, 0]))),
    ],
)
def test_a_metric_is_the_weighted_sum_of_its_definition(name, output, target, values):
    assert_close(getattr(training, name)(output, target, MASK), (MASK @ values, 4))
