"""Every layer, through every transform, bfloat16 and a checkpoint."""

import inspect
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import layers as L
from ginrail.base.paths import as_path
from ginrail.core import check_gradients, remat, transform, vmap
from ginrail.parallel.layouts import Replicated
from ginrail.runs.checkpoints.restoring import restore, stored_shapes
from ginrail.runs.checkpoints.storage import CheckpointWriter
from ginrail.runs.record import Record
from ginrail.runs.state import TrainState
from support.checks import KEY, assert_close, normal, slow

SEQUENCE, IMAGE = normal(2, 6, 4), normal(2, 4, 6, 2)
LENGTHS = np.array([5, 2])
BLOCK = L.ReversibleBlock(L.Dense(4), L.Chunked(L.FeedForward(5, "tanh"), 4))
CATALOGUE = [
    (L.Serial([L.Branch([L.Dense(3, init=L.Orthogonal()), L.LayerNorm()]), L.Select([1, 0]),
               L.Parallel([L.RMSNorm(), L.Flatten()])]), SEQUENCE),
    (L.Residual(L.Dense(2, init=L.Normal(1.0)), L.Dense(2, init=L.Constant(0.5))), SEQUENCE),
    (L.Serial([L.Embedding(7, 4, L.VarianceScaling()), L.Dropout(0.3)]), LENGTHS[:, None]),
    (L.Serial([L.AxialPositions(6, dropout=0.2), L.LearntPositions(8)]), SEQUENCE),
    (L.Serial([L.Slice(1, None, 2), L.Reshape([-1, 2])]), SEQUENCE),
    (L.Pick(), SEQUENCE, LENGTHS),
    (L.BatchNorm(), IMAGE),
    (L.Conv(3, (3, 2), (1, 2)), IMAGE),
    (L.Branch([L.MaxPool(3, 2, "SAME"), L.AvgPool()]), IMAGE),
    (L.GRU(3), SEQUENCE, LENGTHS),
    (L.LSTM(3, reverse=True), SEQUENCE, LENGTHS),
    (L.NTM(3, 5, 2, 2, 2), SEQUENCE[:, :3], LENGTHS),
    (L.SelfAttention(L.DotProductAttention(dropout=0.2, chunk_size=4), 2, rotary=True), SEQUENCE),
    (L.Serial([L.SelfAttention(L.DotProductAttention(window=2, chunk_size=2), 2, 4, L.Rotary(100),
                               n_kv_heads=1, qk_norm=L.RMSNorm(), bias="all"),
               L.FeedForward(5, "exact_gelu", gated=True)]), SEQUENCE),
    (L.SelfAttention(L.LocalAttention(3, 0.2), 2), SEQUENCE),
    (L.SelfAttention(L.LSHAttention(2, 2, 2, dropout=0.2), 1), SEQUENCE),
    (L.SelfAttention(L.LSHAttention(2, 2, 2, dropout=0.2, published=True), 1), SEQUENCE),
    (L.CrossAttention(2, dropout=0.2), SEQUENCE, normal(2, 3, 6), np.arange(3) < LENGTHS[:, None]),
    (L.Experts(5, 3, 3, router=L.Router("sigmoid")), SEQUENCE),
    (L.ReversibleStack([BLOCK] * 2), SEQUENCE),
    (L.Flow([L.Squeeze(), L.ActNorm(), L.InvertibleConv(), L.AffineCoupling(L.Conv(3))]), IMAGE),
    (L.Dequantize(4), np.float32(1 + (IMAGE > 0)) / 3),
]  # fmt: skip


def each(slow_if):
    cases = [slow(case) if re.search(slow_if, repr(case[0])) else case for case in CATALOGUE]
    return pytest.mark.parametrize("case", cases, ids=lambda case: repr(case[0])[:50])


def test_the_catalogue_has_every_layer():
    names = [name for name in L.__all__ if inspect.isclass(getattr(L, name)) and name != "Pattern"]
    assert [name for name in names if f"{name}(" not in repr([c[0] for c in CATALOGUE])] == []


@each(slow_if="NTM|LSTM|Flow|SelfAttention|Reversible|Experts")
def test_gradients_match_finite_differences(case):
    check_gradients(*case)


@each(slow_if="NTM|LSTM|Flow|Attention|Experts")
def test_transforms_and_bfloat16_change_nothing(case, tmp_path):
    layer, *inputs = case
    variables = jax.jit(transform(layer).init)(KEY, *inputs)

    def output_and_gradient(layer, dtype=jnp.float32):
        def loss(params):
            used = replace(variables, params=params)
            y, _ = transform(layer, dtype).apply(used, KEY, *inputs, mode="train")
            return sum(jnp.sin(x.astype(jnp.float32)).mean() for x in jax.tree.leaves(y)), y

        return jax.grad(loss, has_aux=True)(variables.params)

    def mapped(*inputs):
        twice = [jnp.stack([x, x]) for x in inputs]
        return jax.tree.map(lambda y: y[1], vmap(layer, split_rng=False)(*twice))

    @jax.jit
    def variants():
        # Batch norm sets its state from the inputs, which vmap refuses in training.
        transformed = remat(layer if layer == L.BatchNorm() else mapped)
        return *map(output_and_gradient, [layer, transformed]), output_and_gradient(
            layer, jnp.bfloat16
        )

    plain, transformed, rounded = jax.device_get(variants())
    assert_close(transformed, plain, 1e-4)
    assert_close(rounded, plain, 0.1)
    # Most gradients are below that tolerance, so each is also held to its own size.
    floor = 0.01 * max(map(np.linalg.norm, plain[0].values()), default=0)
    for path, exact in plain[0].items():
        assert np.linalg.norm(rounded[0][path] - exact) <= 0.1 * max(
            np.linalg.norm(exact), floor
        ), path
    assert all(gradient.dtype == jnp.float32 for gradient in rounded[0].values())


@pytest.mark.slow
def test_every_layer_survives_a_checkpoint(tmp_path):
    model = transform(
        L.Branch([lambda c=case: c[0](*map(jnp.asarray, c[1:])) for case in CATALOGUE])
    )
    variables, saver = jax.jit(model.init)(KEY), CheckpointWriter(as_path(tmp_path), 60)
    saver.save(TrainState(variables), Record(step=1))
    saver.wait()
    layout = Replicated(jax.devices())
    restored = restore(
        as_path(tmp_path), lambda r: stored_shapes(r).placed_shapes(layout), lambda x, _: x, False
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, restored.variables, variables))
