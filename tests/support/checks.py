import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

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


def random_variables(layer, *inputs):
    """Weights from NumPy, since compiling a model's own draws takes longer than most tests."""
    from ginrail.core import transform

    shapes = jax.eval_shape(transform(layer).init, KEY, *inputs)
    controls = {path: np.float32(shapes.constants[path]) for path in shapes.state}
    return replace(shapes, params=random_like(shapes.params), state=controls)


def random_like(params):
    rng = np.random.default_rng(1)
    return {path: np.float32(rng.normal(0, 0.5, x.shape)) for path, x in params.items()}


def picked(logits, seed, position):
    """What a plain Sampler draws from a small vocabulary."""
    return int(jax.random.categorical(jax.random.fold_in(jax.random.key(seed), position), logits))


def slow(*values):
    """A case of `parametrize` that only CI runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
