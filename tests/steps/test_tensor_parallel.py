"""Layers that are divided over devices give one device's steps, for a share of its work."""

import functools
import re
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail.base.axes import TENSOR
from ginrail.checks import programs
from ginrail.core import Variables, child, grad, log_probs, param, transform
from ginrail.core.frame import TensorSplit, current_frame
from ginrail.core.slices import Slice, own_slice
from ginrail.data import Batch, Text
from ginrail.layers import (
    Dense,
    DotProductAttention,
    FeedForward,
    LSHAttention,
    Normal,
    Rotary,
)
from ginrail.optim import SGD, Muon
from ginrail.training import LoRA, accuracy, cross_entropy_with_z_loss, smoothed_cross_entropy
from ginrail_models import DecoderLM, ReformerLM
from support.checks import KEY, assert_close, normal
from support.objectives import Prefer
from support.steps import random_state, stepped, steps_of

# No number of devices divides the vocabulary.
VOCAB = 17
TOKENS, TARGET, REJECTED = np.random.default_rng(0).integers(VOCAB, size=(3, 4, 8), dtype=np.int32)
DOCUMENTS = np.int32(1 + (np.arange(8) > 2 * np.arange(4)[:, None]))
BATCH = Batch((TOKENS, DOCUMENTS), TARGET, np.float32(TARGET > 2), {"rejected": REJECTED})
SIZES = {"vocab_size": VOCAB, "d_model": 8, "d_ff": 12, "n_layers": 2, "n_heads": 4, "dropout": 0.2}
DECODER = DecoderLM(
    **SIZES, n_kv_heads=1, attention=DotProductAttention(dropout=0.2), qk_norm=True, tied=True
)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, d: (jnp.clip(d, -0.01, 0.01),))


def own_feed_forward(x):
    """It names an axis and reads all of it, clips a gradient, and takes one."""
    x = clipped_gradient(x) @ param("in", (8, 12), Normal(1.0), axes=("model", "hidden"))
    x = child("out", Dense(8))(jax.nn.softmax(x))
    return grad(lambda x: child("energy", FeedForward(4, "tanh"))(x).sum())(x)


def norm_over_heads(x):
    return x / jnp.sqrt(jnp.square(x).mean((2, 3), keepdims=True))


class TalkingHeads(DotProductAttention):
    def attend(self, q, *rest):
        return super().attend(jnp.cumsum(q, 2), *rest)


@dataclass(frozen=True)
class OwnHead:
    body: DecoderLM

    def features_and_head(self, *inputs):
        x, head = self.body.features_and_head(*inputs)
        return x, lambda x: 5 * jax.nn.softmax(head(x))

    def __call__(self, *inputs):
        x, head = self.features_and_head(*inputs)
        return head(x)


def own_metric(logits, target, mask):
    return (logits.std(-1) * mask).sum(), mask.sum()


OWN = replace(DECODER, n_kv_heads=2, attention=TalkingHeads(), feed_forward=own_feed_forward)
CASES = {
    "decoder": (
        replace(DECODER, d_head=8, bias=True, attention_bias="all", recompute="layers"),
        {"loss": cross_entropy_with_z_loss, "lora": LoRA(rank=2, dropout=0.2, also_train="*")}
        | {"metrics": {"accuracy": accuracy}, "train_metrics": True, "clip_norm": 0.1},
        {"tensor_parallel": 2, "sharded": True, "microbatches": 2},
    ),
    "reformer": (
        ReformerLM(**SIZES, attention=LSHAttention(2, 2, 2, dropout=0.2), ff_chunk_size=16),
        {"optimizer": functools.partial(Muon, eps=1e-2), "loss": smoothed_cross_entropy},
        {"tensor_parallel": 2, "sequence_parallel": 2, "sharded": True},
    ),
    "every family's options": (
        replace(
            DECODER,
            n_layers=1,
            n_kv_heads=2,
            d_head=6,
            qk_norm="all_heads",
            block_norms="both",
            embedding_scale=3,
            attention_scale=0.9,
            logit_soft_cap=2,
            rotary=Rotary(50, "yarn", 3, original_max_len=16, fraction=0.7),
            attention=DotProductAttention(chunk_size=4, window=5, soft_cap=0.5),
        ),
        {"lora": LoRA(rank=2, also_train="*")},
        {"tensor_parallel": 2, "sequence_parallel": 2, "sharded": True},
    ),
    "own layers": (
        OwnHead(replace(OWN, norm=lambda x: norm_over_heads(x) if x.ndim == 4 else x, n_layers=1)),
        {},
        {"tensor_parallel": 4},
    ),
    "preferences": (
        replace(DECODER, tied=False, n_layers=1),
        {"objective": Prefer(), "metrics": {"own": own_metric}, "train_metrics": True},
        {"tensor_parallel": 2},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["decoder", *(pytest.param(x, marks=pytest.mark.release) for x in list(CASES)[1:])]
)
def test_it_takes_the_steps_of_one_device(devices, case):
    model, options, mesh = CASES[case]

    def run(**mesh):
        given = {"optimizer": SGD, "loss_chunk_size": 8} | options | mesh
        steps = steps_of(model, BATCH, Text("", 8, pack=True), **given)
        outputs, state = stepped(steps, BATCH, state=random_state(steps, BATCH))
        assert all(x.finite.all() for x in outputs)
        return outputs, jax.device_get(state.variables.params)

    expected = run()
    devices(4)
    assert_close(run(**mesh), expected, 5e-5)


@pytest.mark.parametrize("classes", [2, 7])
def test_slices_of_logits_give_what_whole_ones_do(devices, classes):
    devices(4)
    logits, targets = np.round(normal(6, classes)) - 5, np.arange(6) * 2  # Ties, and all below 0.

    def figures(logits):
        current_frame().tensor = TensorSplit()
        own = Slice(own_slice(logits, -1), -1, TENSOR, classes)
        return log_probs.log_probs_of(own, targets), log_probs.mean_of(own), log_probs.best_of(own)

    def on_device(logits):
        return transform(figures).apply(Variables({}), None, logits)[0]

    mesh, everywhere = jax.sharding.Mesh(jax.devices(), TENSOR), jax.P()
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    every = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    expected = np.where(targets < classes, every[np.arange(6), targets % classes], np.nan)
    assert_close(jax.jit(mapped)(logits), (expected, logits.mean(1), logits.argmax(1)))


@pytest.mark.slow
def test_a_device_has_a_share_of_each_product_and_never_the_whole_vocabulary(devices):
    devices(4)
    # Its 12 heads of 10 over 4, its 88 hidden units and its 101 tokens show in any shape.
    model = DecoderLM(101, 16, 88, n_layers=3, n_heads=12, n_kv_heads=4, d_head=10)
    options = {"tensor_parallel": 4, "loss_chunk_size": 16, "optimizer": SGD}
    steps = steps_of(model, BATCH, Text("", 8, pack=True), **options)
    update, arguments = steps.update_shapes(BATCH)
    text = update.lower(*arguments).compile().as_text()

    def sizes(operation):
        shapes = re.findall(rf"f32\[([\d,]+)\]\S* {operation}\(", text)
        return {tuple(map(int, shape.split(","))) for shape in shapes}

    in_products = {size for shape in sizes("dot") for size in shape}
    assert in_products >= {30, 22, 26} and in_products.isdisjoint({120, 40, 88, 101, 104})
    # The table and the head are stored with all their tokens, and a quarter of their width.
    assert max(np.prod(x) for x in sizes(r"[\w-]+") if {101, 104} & set(x)) == 104 * 4
    found = list(programs.instructions(text))
    # Of the activations: two sums in each pass of a layer, and one for the table and the head.
    needed = (4 * 3 + 2) * TOKENS.size * 16 * 4
    sums = sum(x.collective_bytes for x in found if x.opcode == "all-reduce")
    assert needed <= sums < 1.05 * needed
    # No weight is gathered. The table and the head are turned once, whatever the chunks.
    assert max(x.result_bytes for x in found if x.opcode == "all-gather") == 16 * 4 * 4
    assert sum(x.times for x in found if x.opcode == "all-to-all") == 4


@pytest.mark.slow
def test_plain_jit_takes_the_weights_as_they_lie(devices):
    devices(4)
    steps = steps_of(DECODER, BATCH, Text("", 8, pack=True), tensor_parallel=2, sharded=True)
    variables = random_state(steps, BATCH).variables
    up, table = (
        variables.params[x] for x in ("blocks/0/feed_forward/up/kernel", "embedding/table")
    )
    assert [x.sharding.shard_shape(x.shape) for x in (up.layers, table)] == [(2, 4, 6), (17, 2)]
    apply = jax.jit(lambda variables: transform(DECODER).apply(variables, KEY, TOKENS)[0])
    assert_close(apply(variables), apply(jax.device_get(variables)))
