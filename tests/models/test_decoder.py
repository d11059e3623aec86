"""DecoderLM against a plain NumPy version, and what its options cost."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import transform
from ginrail.decoding import Decoder
from ginrail.layers import DotProductAttention, LayerNorm, LearntPositions, LocalAttention, Rotary
from ginrail_models import DecoderLM, TransformerLM
from support.checks import KEY, assert_close, random_variables

TOKENS = np.random.default_rng(0).integers(11, size=(2, 12), dtype=np.int32)
DOCUMENTS = np.array([[1] * 5 + [2] * 7, [1] * 12], np.int32)
SMALL = DecoderLM(11, 16, 24, n_layers=2, n_heads=4)
MODELS = {
    "llama": replace(SMALL, n_kv_heads=2, rotary=Rotary(50, "llama3", 8, 1, 4, 32), d_head=8),
    "gpt2": replace(SMALL, positions=LearntPositions(12), rotary=False, norm=LayerNorm(), tied=True,
                    activation="gelu", gated=False, bias=True, attention_bias="all"),
    "windows": replace(SMALL, n_kv_heads=1, qk_norm=True, attention_bias="qkv", n_layers=4,
                       rotary=Rotary(scaling="linear", factor=4), activation="exact_gelu",
                       attention=[DotProductAttention(window=3, chunk_size=4), LocalAttention(5)]),
    "gemma": replace(SMALL, n_layers=1, n_kv_heads=2, block_norms="both", qk_norm="all_heads",
                     embedding_scale=3, attention_scale=0.9, logit_soft_cap=2, rotary=False,
                     attention=DotProductAttention(chunk_size=4, soft_cap=0.3)),
}  # fmt: skip


def numpy_logits(model, params, tokens, documents):
    p = {path: np.asarray(x, np.float64) for path, x in params.items()}
    length, d_head = len(tokens), model.d_head or model.d_model // model.n_heads

    def dense(path, x):
        return x @ p[f"{path}/kernel"] + p.get(f"{path}/bias", 0)

    def norm(path, x):
        x = x - x.mean(-1, keepdims=True) if isinstance(model.norm, LayerNorm) else x
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + model.norm.epsilon)
        return x * p[f"{path}/scale"] + p.get(f"{path}/bias", 0)

    def added(path, y):
        return norm(f"{path}/output_norm", y) if model.block_norms == "both" else y

    def capped(x, cap):
        return cap * np.tanh(x / cap) if cap else x

    def frequency(i):
        rotary = model.rotary
        plain = rotary.base ** (-2 * i / d_head)
        wavelength = 2 * math.pi / plain
        if rotary.scaling == "linear" or wavelength > rotary.original_max_len:
            return plain / rotary.factor
        if wavelength < rotary.original_max_len / 4:
            return plain
        smooth = (rotary.original_max_len / wavelength - 1) / 3
        return (1 - smooth) * plain / rotary.factor + smooth * plain

    def heads(path, x, has_position):
        x = dense(path, x)
        if has_position and model.qk_norm:
            x = norm(f"{path}_norm", x.reshape(length, -1, len(p[f"{path}_norm/scale"])))
        x = x.reshape(length, -1, d_head)
        if has_position and model.rotary:
            angles = np.outer(range(length), [frequency(i) for i in range(d_head // 2)])
            z = (x[..., : d_head // 2] + 1j * x[..., d_head // 2 :]) * np.exp(1j * angles)[:, None]
            x = np.concatenate([z.real, z.imag], -1)
        return x

    def attention(path, x, pattern):
        window, scale = pattern.window or length, model.attention_scale or d_head**-0.5
        q, k, v = (heads(f"{path}/{n}", x, n != "value") for n in ("query", "key", "value"))
        out = np.zeros_like(q)
        for t, h in np.ndindex(length, model.n_heads):
            seen = [s for s in range(t + 1) if t - s < window and documents[s] == documents[t]]
            j = h * k.shape[1] // model.n_heads
            weights = np.exp(capped(k[seen, j] @ q[t, h] * scale, pattern.soft_cap))
            out[t, h] = weights @ v[seen, j] / weights.sum()
        return dense(f"{path}/output", out.reshape(length, -1))

    activation = {
        "silu": lambda x: x / (1 + np.exp(-x)),
        "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "exact_gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    }[model.activation]
    patterns = model.attention if isinstance(model.attention, list) else [model.attention]
    places = [list(documents[:t]).count(documents[t]) for t in range(length)]
    x = p["embedding/table"][tokens] * model.embedding_scale
    x = x + (p["positions/axis_0"][places] if model.positions else 0)
    for index in range(model.n_layers):
        path, pattern = f"blocks/{index}/attention", patterns[index % len(patterns)]
        x = x + added(path, attention(path, norm(f"{path}/norm", x), pattern))
        path = f"blocks/{index}/feed_forward"
        y = norm(f"{path}/norm", x)
        up = dense(f"{path}/up", y)
        y = activation(dense(f"{path}/gate", y)) * up if model.gated else activation(up)
        x = x + added(path, dense(f"{path}/down", y))
    x = norm("norm", x)
    logits = x @ p["embedding/table"].T if model.tied else dense("head", x)
    return capped(logits, model.logit_soft_cap)


@pytest.mark.parametrize("name", MODELS)
def test_packed_logits_and_decoding_equal_numpy(name):
    model, variables = MODELS[name], random_variables(MODELS[name], TOKENS)
    logits = np.asarray(jax.jit(transform(model).apply)(variables, None, TOKENS, DOCUMENTS)[0])
    for row in range(2):
        assert_close(
            logits[row], numpy_logits(model, variables.params, TOKENS[row], DOCUMENTS[row]), 1e-4
        )
    decoder = Decoder(transform(model), variables, 12)
    cache = decoder.start(1)
    for position in range(12):
        step, cache = decoder.step(cache, TOKENS[1:, position])
        assert_close(step, logits[1:, position], 1e-4)


def test_decoding_with_longrope_ends_where_a_full_pass_does():
    rotary = Rotary(scaling="longrope", original_max_len=12, short_factors=(1.0, 2.0))
    model = replace(SMALL, n_layers=1, rotary=rotary)
    decoder = Decoder(transform(model), random_variables(model, TOKENS), 16)
    _, cache = decoder.prefill(TOKENS[:1].tolist())
    assert decoder.room == 12
    with pytest.raises(UsageError, match="needs 13 positions"):
        decoder.step(cache, TOKENS[:1, 0])


def loss_of(model):
    variables = random_variables(model, TOKENS)

    def loss(params):
        logits, _ = transform(model).apply(
            replace(variables, params=params), KEY, TOKENS, mode="train"
        )
        return jnp.sin(logits).sum()

    return loss, variables.params


DROPPING = [replace(SMALL, dropout=0.2), TransformerLM(11, 16, 24, 2, dropout=0.2, max_len=12)]


@pytest.mark.parametrize("model", DROPPING, ids=["decoder", "transformer"])
@pytest.mark.slow
def test_each_choice_of_recomputation_keeps_less(model):
    def kept(**changes):
        """The bytes that the backward pass gets, beyond the weights."""
        loss, params = loss_of(replace(model, **changes))
        saved = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(loss, params)[1]))
        return sum(x.size * x.dtype.itemsize for x in saved) - sum(
            x.nbytes for x in params.values()
        )

    def for_a_layer(**changes):
        return kept(n_layers=3, **changes) - kept(n_layers=2, **changes)

    none, some, layers = (for_a_layer(recompute=x) for x in ("none", "except_products", "layers"))
    stream = 4 * TOKENS.size * model.d_model
    assert none > 1.5 * some and some > 4 * stream and layers < 1.1 * stream
    if isinstance(model, DecoderLM):
        assert for_a_layer(recompute="layers", residual_precision="bfloat16") < 0.6 * stream


@pytest.mark.slow
@pytest.mark.parametrize("model", DROPPING, ids=["decoder", "transformer"])
def test_recomputation_leaves_the_gradients_as_they_are(model):
    losses = [loss_of(replace(model, recompute=x)) for x in ("none", "except_products", "layers")]
    plain, *others = (jax.jit(jax.grad(loss))(params) for loss, params in losses)
    assert_close(others, [plain] * 2, 1e-4)
