import json
from pathlib import Path

import jax
import numpy as np

KEY = jax.random.key(0)
TRAX = json.loads(Path(__file__).with_name("trax_values.json").read_text())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(
            np.asarray(a, np.float64), np.asarray(b, np.float64), rtol=tolerance, atol=tolerance
        ),
        actual,
        expected,
    )


def run(layer, *inputs, mode="eval", key=KEY):
    """The output of a layer with fresh variables, and those variables."""
    from ginrail.core import transform

    def both(*inputs):
        model = transform(layer)
        return model.apply(model.init(KEY, *inputs), key, *inputs, mode=mode)

    return jax.jit(both)(*inputs)
