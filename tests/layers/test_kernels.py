"""The kernels of exact attention, against NumPy and the reference."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drills.processes import losses
from ginrail import core
from ginrail.checks.plan import example_batch, steps_for
from ginrail.core.frame import current_frame
from ginrail.data import Duplication
from ginrail.inference import TrainedModel
from ginrail.layers import DotProductAttention, LocalAttention
from ginrail.layers.attention.kernels import choice, cudnn, splash, xla
from ginrail.layers.attention.kernels.fitting import Target
from ginrail.layers.attention.kernels.mask import AttentionMask
from ginrail.training import Trainer
from ginrail.training.step.flops import count_flops
from ginrail_models import DecoderLM, ReformerLM
from support.checks import assert_close, normal, run, slow


@pytest.fixture
def cudnn_calls(monkeypatch):
    """JAX's plain form of the call stands in for cuDNN's, and refuses what that does."""
    real, calls = jax.nn.dot_product_attention, []

    def plain(q, k, v, *, implementation, mask, local_window_size, **rest):
        assert implementation == "cudnn"
        assert mask is None or (local_window_size is None and q.shape[1] % 2 == 0)
        calls.append(None if mask is None else mask.shape)
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        return real(q, k, v, mask=mask, local_window_size=local_window_size, **rest)

    monkeypatch.setattr(jax.nn, "dot_product_attention", plain)
    return calls


def with_kernels(layer, wanted, platform):
    """The layer as a Trainer's step calls it, and the choice that it leaves."""
    kernels = choice.Kernels(wanted, Target(platform), None)

    def call(*inputs):
        current_frame().kernels = kernels
        return layer(*inputs)

    return call, kernels


def inputs(length, key_heads, has_segments):
    ids = np.int32(np.arange(length) // np.array([[100], [70]]))
    arrays = [
        normal(2, length, heads, 8, seed=seed)
        for seed, heads in enumerate([4, key_heads, key_heads])
    ]
    return arrays, (ids, ids) if has_segments else None


def with_gradients(attend, arrays):
    def both(*arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, pull_back(normal(*out.shape, seed=9))

    return run(both, *arrays)[0]


def test_the_reference_equals_numpy():
    (q, k, v), ids = inputs(150, 2, True)
    actual = run(lambda *qkv: xla.attend(*qkv, AttentionMask(True, 40, ids), None, 32), q, k, v)[0]
    gaps = np.arange(150)[:, None] - np.arange(150)
    seen = (gaps >= 0) & (gaps < 40) & (ids[0][:, :, None] == ids[1][:, None])
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2))) * seen[:, None]
    assert_close(
        actual,
        np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 2)),
        1e-4,
    )


def test_blocks_give_one_block_s_gradients_and_noise_and_the_hidden_ones_are_skipped():
    (q, k, v), ids = inputs(150, 2, True)

    def attend(size, mask, rate=None):
        return lambda *qkv: xla.attend(*qkv, mask, rate, size)

    mask, rate = AttentionMask(True, 40, ids), jnp.float32(0.3)

    def with_noise(size):
        def loss(qkv):
            return (attend(size, mask, rate)(*qkv) * normal(*q.shape, seed=9)).sum()

        return run(core.value_and_grad(loss), (q, k, v))[0]

    assert_close(with_noise(32), with_noise(150), 1e-4)
    whole, causal, window = (
        count_flops(jax.make_jaxpr(attend(15, mask))(q, k, v).jaxpr)
        for mask in (AttentionMask(), AttentionMask(True), AttentionMask(True, 16))
    )
    assert (causal / whole, window / whole) == (0.55, 0.19)


@pytest.mark.slow
def test_a_soft_cap_has_the_gradients_of_its_formula_in_blocks_and_in_splash():
    arrays, _ = inputs(128, 2, False)
    mask = AttentionMask(True, soft_cap=1.5)

    def plain(q, k, v):
        scores = 1.5 * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 1.5)
        weights = jax.nn.softmax(scores, where=np.tri(128, dtype=bool))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, 2))

    expected = with_gradients(plain, arrays)
    assert_close(with_gradients(lambda *x: xla.attend(*x, mask, None, 32), arrays), expected, 1e-4)
    fused = with_gradients(lambda *x: splash.attend(*x, mask, Target("cpu")), arrays)
    assert_close(fused, expected, 1e-4)


def test_blocks_have_forward_derivatives_and_keep_no_scores():
    qkv, _ = inputs(40, 2, False)

    def attend(size):
        return lambda *qkv: xla.attend(*qkv, AttentionMask(True), None, size)

    assert_close(*(jax.jit(lambda n=n: jax.jvp(attend(n), qkv, qkv))() for n in (16, 40)), 1e-4)
    long = [jax.ShapeDtypeStruct((1, 8192, 1, 8), jnp.float32)] * 3
    gradient = jax.jit(jax.grad(lambda qkv: attend(128)(*qkv).sum())).lower(long).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 4 * 8192**2 / 50


@pytest.mark.parametrize(
    ("length", "causal", "window", "key_heads", "has_segments"),
    [
        (300, True, 50, 2, True),
        slow(256, True, None, 4, False),
        slow(384, True, 130, 1, False),
        slow(384, True, None, 2, True),
        slow(130, False, None, 2, False),
        slow(200, False, None, 4, True),
    ],
)
def test_splash_equals_the_reference_forward_and_backward(
    length, causal, window, key_heads, has_segments
):
    arrays, ids = inputs(length, key_heads, has_segments)
    mask = AttentionMask(causal, window, ids)
    actual = with_gradients(lambda *qkv: splash.attend(*qkv, mask, Target("cpu")), arrays)
    assert_close(actual, with_gradients(lambda *qkv: xla.attend(*qkv, mask), arrays), 1e-4)


@pytest.mark.parametrize(
    ("length", "causal", "window", "has_segments", "mask_shape"),
    [
        (131, True, None, True, (2, 1, 256, 256)),
        slow(131, False, None, True, (2, 1, 256, 256)),
        slow(1001, True, 50, True, (6, 1, 384, 384)),
        slow(131, True, 50, False, None),
    ],
)
def test_cudnn_is_asked_for_what_the_reference_computes(
    cudnn_calls, length, causal, window, has_segments, mask_shape
):
    arrays, ids = inputs(length, 2, has_segments)
    mask = AttentionMask(causal, window, ids)
    actual = with_gradients(lambda *qkv: cudnn.attend(*qkv, mask, Target("gpu")), arrays)
    expected = with_gradients(lambda *qkv: xla.attend(*qkv, mask, None, length), arrays)
    assert_close(actual, expected, 1e-4)
    assert set(cudnn_calls) == {mask_shape}


def test_the_mask_of_a_window_grows_only_as_the_length_does(cudnn_calls):
    q, ids = jnp.zeros((1, 2**17, 1, 8), jnp.bfloat16), jnp.zeros((1, 2**17), bool)
    jax.eval_shape(lambda: cudnn.attend(q, q, q, AttentionMask(True, 128, (ids, ids)), None))
    assert np.prod(cudnn_calls[0]) < 700 * 2**17


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["window", "second row"])
def test_the_self_test_finds_a_kernel_that_loses_part_of_the_mask(cudnn_calls, monkeypatch, lost):
    def faulty(q, k, v, mask, target, real=cudnn.attend):
        first = (mask.segment_ids[0][jnp.array([0, 0])],) * 2
        change = {"segment_ids": first} if lost == "second row" else {lost: None}
        return real(q, k, v, mask._replace(**change), target)

    case = choice.Case(True, True, True, 1, 8, jnp.bfloat16)
    assert lost != "window" or choice.self_test("cudnn", Target("gpu"), case) is None
    monkeypatch.setattr(cudnn, "attend", faulty)
    assert "its output is" in choice.self_test("cudnn", Target("gpu"), case)


@pytest.mark.parametrize(
    ("wanted", "pattern", "key_heads"),
    [
        ("cudnn", LocalAttention(20), 4),
        slow("splash", LocalAttention(20), 4),
        slow("cudnn", LocalAttention(20, next_values=True), 4),
        slow("splash", DotProductAttention(next_values=True), 2),
    ],
    ids=str,
)
def test_a_pattern_is_the_same_on_a_kernel(cudnn_calls, monkeypatch, wanted, pattern, key_heads):
    monkeypatch.setattr(cudnn, "obstacle", lambda *_: None)  # for float32
    monkeypatch.setattr(splash, "PIECE", 128)
    monkeypatch.setattr(Target.__new__, "__defaults__", (128,))
    arrays, _ = inputs(200, key_heads, False)
    # Padding at both ends, and a document whose number comes again within the window.
    mask = np.repeat([[0, 1, 2, 1, 0], [1, 1, 1, 2, 3]], [3, 90, 4, 100, 3], 1)

    def plain(*qkv):
        return pattern.attend(*qkv, mask, None)

    def both(attend):
        def loss(qkv):
            return (attend(*qkv) * normal(*qkv[0].shape, seed=9)).sum()

        apply = core.transform(core.value_and_grad(loss)).apply
        return jax.jit(lambda x: apply(core.Variables({}), None, x)[0])(arrays)

    fused, kernels = with_kernels(plain, wanted, "cpu")
    assert_close(both(fused), both(plain), 1e-4)
    assert list(kernels.in_use) == [wanted] and bool(cudnn_calls) == (wanted == "cudnn")


def chosen(wanted="auto", platform="gpu", dtype="bfloat16", length=128, **more):
    q = jax.ShapeDtypeStruct((1, length, 2, 8), dtype)
    ids = (jnp.zeros((1, length), int),) * 2 if more.get("packed") else None
    mask = AttentionMask(True, more.get("window"), ids, more.get("soft_cap"))

    def choose(x):
        current_frame().kernels.choose(q, q, mask, "dropout" in more)
        return x

    layer = core.vmap(choose, split_rng=False) if "vmap" in more else choose
    call, kernels = with_kernels(layer, wanted, platform)
    jax.eval_shape(core.transform(call).apply, core.Variables({}), None, jnp.zeros(2))
    return ", ".join(kernels.in_use)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"platform": "cpu"}, "xla"),
        ({"platform": "tpu", "dtype": "float32", "packed": True}, "splash"),
        ({"platform": "tpu", "wanted": "xla"}, "xla"),
        ({"platform": "tpu", "dropout": True}, "xla (splash doesn't take dropout)"),
        ({}, "cudnn"),
        ({"dtype": "float32"}, "xla (cudnn doesn't take float32)"),
        ({"packed": True, "length": 32768}, "cudnn"),
        ({"packed": True, "length": 65536, "window": 4096}, "cudnn"),
        ({"length": 65536}, "cudnn"),
        ({"soft_cap": 50}, "xla (cudnn doesn't take a soft cap)"),
        (
            {"packed": True, "length": 65536},
            "xla (cudnn doesn't take over 32,768 packed or padded tokens)",
        ),
        ({"vmap": True}, "cudnn"),
        ({"vmap": True, "packed": True}, "xla (cudnn doesn't take a mask under vmap)"),
    ],
)
def test_a_kernel_is_chosen_where_it_applies(case, expected):
    assert chosen(**case) == expected


def test_splash_is_not_asked_for_exact_products_of_bfloat16():
    with jax.default_matmul_precision("highest"):
        assert chosen(platform="tpu", dtype="float32") == "splash"
        assert chosen(platform="tpu").startswith("xla")


@pytest.mark.slow
def test_splash_s_block_size_is_the_trainer_s():
    options = {"batch_size": 1, "attention_kernel": "splash", "splash_block_size": 256}
    trainer = Trainer(DecoderLM(8, 8, 8, 1, 1), Duplication(1024), **options)
    batch = example_batch(trainer)
    step, arguments = steps_for(trainer, jax.devices(), batch).evaluation_shapes(batch)
    traced = str(jax.make_jaxpr(step)(*arguments))
    assert "f32[256,256]" in traced and "f32[512,512]" not in traced


@pytest.mark.slow
def test_a_long_reformer_takes_few_turns_of_its_loops_on_a_gpu():
    model, tokens = ReformerLM(8, 8, 8, 1, 2), jnp.zeros((1, 65536), int)

    def longest_loop(platform):
        layer = core.transform(with_kernels(model, "auto", platform)[0])
        variables = jax.eval_shape(layer.init, jax.random.key(0), tokens)
        traced = jax.make_jaxpr(layer.apply)(variables, None, tokens)
        return max(map(int, re.findall(r"\blength=(\d+)", str(traced))))

    assert (longest_loop("cpu"), longest_loop("gpu")) == (64, 4)


def test_a_kernel_s_flops_are_counted():
    (q, k, v), _ = inputs(256, 2, False)
    traced = jax.make_jaxpr(lambda: splash.attend(q, k, v, AttentionMask(), Target("tpu")))()
    assert count_flops(traced.jaxpr) == 2 * (2 * q.size * 256)


@pytest.mark.slow
def test_a_run_names_its_kernel_falls_back_from_one_that_fails_and_exports_without(
    tmp_path, capsys, devices
):
    def trained(kernel, **changes):
        options = {"precision": "bfloat16", "steps": 3, "log_every": 1, "batch_size": 2}
        model = DecoderLM(128, 16, 16, 2, 2, 1, recompute="layers")
        trainer = Trainer(
            model,
            Duplication(128),
            tmp_path / kernel,
            eval_examples=2,
            attention_kernel=kernel,
            **options | changes,
        )
        trainer.train()
        return losses(tmp_path / kernel), capsys.readouterr().err, trainer

    plain, said, _ = trained("auto")
    assert "Kernel   xla\n" in said
    fallen, said, _ = trained("cudnn")
    assert (
        "falls back to XLA" in said
        and "xla (cudnn failed its self-test)" in said
        and fallen == plain
    )
    devices(2)
    interpreted, said, trainer = trained("splash", sequence_parallel=2)
    assert "Kernel   splash\n" in said and "Warning" not in said
    assert_close(interpreted, plain, 2e-3)
    TrainedModel(trainer).export(tmp_path / "export")
    forward = jax.export.deserialize(bytearray((tmp_path / "export/forward.jax").read_bytes()))
    assert "splash" not in forward.mlir_module() and "tpu_custom_call" not in forward.mlir_module()
