"""The loss a chunk at a time: its gradient, its arithmetic, its memory and its collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from ginrail.core import Variables, child, param, splittable, transform
from ginrail.core.log_probs import log_probs_of
from ginrail.core.shards import Shard, all_but_weights
from ginrail.core.transforms.chunks import scan_chunks, sum_chunks
from ginrail.data.loading.batches import Batch
from ginrail.layers import Dense, Embedding
from ginrail.training import cross_entropy, cross_entropy_with_z_loss
from ginrail.training.step.flops import count_flops
from support.checks import assert_close, normal
from support.steps import steps_of

X, KERNEL = normal(2, 10, 4), normal(4, 7)
TARGET = np.random.default_rng(0).integers(7, size=(2, 10))


def chunked_loss(kernel, x, temperature, chunk_size=6):
    def model(x):
        head = child("head", Dense(kernel.shape[1], bias=False))

        def body(chunk):
            features, target, mask = chunk
            return cross_entropy(head(features) / temperature, target, mask)

        target = jnp.resize(TARGET, x.shape[:2])
        return sum_chunks(body, (x, target, jnp.ones(target.shape)), chunk_size)

    return transform(model).apply(Variables({"head/kernel": kernel}), None, x)[0][0]


def test_the_gradient_is_numpy_s_also_for_what_the_body_closes_over():
    logits = np.float64(X) @ KERNEL / 2
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    loss = -np.log(np.take_along_axis(probabilities, TARGET[..., None], -1)).sum()
    d = (probabilities - np.eye(7)[TARGET]) / 2
    gradients = np.einsum("bld,blv->dv", X, d), d @ KERNEL.T, -(d * logits).sum()
    found = jax.jit(jax.value_and_grad(lambda *x: 3 * chunked_loss(*x), (0, 1, 2)))(KERNEL, X, 2.0)
    assert_close(found, jax.tree.map(lambda x: 3 * x, (loss, gradients)), 1e-4)


def test_a_figure_beside_the_loss_may_be_a_count():
    def model(x):
        return sum_chunks(lambda chunk: ((chunk**2).sum(), (chunk > 0).sum()), x, 6)

    summed = jax.grad(lambda x: transform(model).apply(Variables({}), None, x)[0], has_aux=True)
    assert_close(summed(X), (2 * X, (X > 0).sum()))


@pytest.mark.parametrize(("argnums", "products"), [((0, 1), 3), (1, 2)])
def test_no_logits_are_computed_twice_and_a_frozen_head_gets_no_gradient(argnums, products):
    gradient = jax.grad(functools.partial(chunked_loss, chunk_size=4), argnums)
    assert count_flops(jax.make_jaxpr(gradient)(KERNEL, X, 1.0).jaxpr) == products * 2 * 20 * 4 * 7


@pytest.mark.parametrize("policy", [None, all_but_weights])
def test_memory_doesn_t_grow_with_the_chunks(policy):
    loss = functools.partial(chunked_loss, chunk_size=8)
    loss = jax.checkpoint(loss, policy=policy) if policy else loss
    kernel, x = np.zeros((16, 1024), np.float32), np.zeros((1, 1024, 16), np.float32)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(kernel, x, 1.0).compile()
    all_logits = 4 * 1024 * 1024
    assert compiled.memory_analysis().temp_size_in_bytes < all_logits / 4


def test_an_unknown_class_has_no_log_probability_and_no_gradient():
    targets = np.array([-1, 2, 7])
    assert np.isnan(log_probs_of(X[0, :3], targets)).tolist() == [True, False, True]
    gradient = jax.grad(lambda x: jnp.nansum(log_probs_of(x, targets)))(X[0, :3])
    assert gradient.any(1).tolist() == [False, True, False]


@splittable
class Bigram:
    def __call__(self, tokens):
        features, head = self.features_and_head(tokens)
        return head(features)

    def features_and_head(self, tokens):
        return child("embedding", Embedding(512, 128))(tokens), child("head", Dense(512, False))


def collectives(jaxpr, is_in_loop=False):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("all_gather", "reduce_scatter"):
            yield is_in_loop, equation.outvars[0].aval.dtype.name
        for inner in jaxprs_in_params(equation.params):
            yield from collectives(inner, is_in_loop or equation.primitive.name == "scan")


@pytest.mark.parametrize("loss", [cross_entropy, cross_entropy_with_z_loss])
def test_a_sharded_head_and_table_travel_outside_the_loop_and_in_the_compute_type(devices, loss):
    devices(2)
    tokens = np.zeros((2, 8), np.int32)
    batch = Batch((tokens,), tokens, np.ones((2, 8), np.float32))
    options = {"sharded": True, "precision": "bfloat16", "loss_chunk_size": 2, "loss": loss}
    step, arguments = steps_of(Bigram(), batch, **options).update_shapes(batch)
    assert set(collectives(jax.make_jaxpr(step)(*arguments).jaxpr)) == {(False, "bfloat16")}


@pytest.mark.parametrize("is_eager", [True, False])
def test_the_chunks_gradients_for_a_bfloat16_shard_are_summed_in_float32(is_eager):
    """In bfloat16, 256 + 1 is 256."""

    def model(x):
        def body(chunk):
            weight = param("weight", (1,), None, jnp.bfloat16)
            return (weight * chunk).sum(dtype=jnp.float32), None

        if is_eager:
            return sum_chunks(body, x, 1)[0]
        return scan_chunks(lambda total, chunk: (total + body(chunk)[0], None), 0.0, x, 1)[0]

    def loss(part):
        variables = Variables({"weight": Shard(part, -1, ("devices",))})
        return transform(model).apply(variables, None, jnp.ones((1, 1024), jnp.bfloat16))[0]

    assert jax.jit(jax.vmap(jax.grad(loss), axis_name="devices"))(jnp.ones((1, 1))) == 1024
