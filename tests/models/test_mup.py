"""muP, against its published form: a table of rates, and multipliers in the forward pass."""

import re
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from drills.processes import losses
from ginrail import UsageError
from ginrail.base.params import info_of
from ginrail.core import child, param, transform
from ginrail.data import Arrays
from ginrail.layers import (
    Conv,
    Dense,
    Experts,
    LearntPositions,
    LocalAttention,
    Normal,
    Orthogonal,
    VarianceScaling,
    lora,
)
from ginrail.optim import SGD, Adafactor, AdamW, Muon, ParameterGroups, described_by, mup
from ginrail.training import LoRA, Trainer
from ginrail_models import DecoderLM, ReformerLM
from support.checks import assert_close, normal

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(1, 20, (16, 17), np.int32)
DATA = Arrays((TOKENS[:, :-1], TOKENS[:, 1:]))
# Four times as wide as its base.
WIDE = DecoderLM(20, 32, 64, n_layers=1, n_heads=2, base_width=8)


def shapes(model):
    return jax.eval_shape(transform(model).init, KEY, TOKENS)


def updated(optimizer, variables, params, grads):
    def update(params, grads):
        return optimizer.update(grads, optimizer.init(params), params)[0]

    with described_by(variables.constants):
        return jax.jit(update)(params, grads)


def own_layers(x):
    width = x.shape[-1]
    router = Dense(4, False, Normal(1.0), axes=("model", None))
    axes = "expert", "model", "hidden"
    experts = param("experts", (4, width, width // 2), VarianceScaling(), axes=axes, role="hidden")
    y = child("plain", Dense(2 * width, init=Orthogonal()))(child("conv", Conv(width))(x))
    gate = child("router", router)(x) + child("marked", Dense(4, role="output"))(x)
    return y[..., :width] * gate.sum() * experts.sum()


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [(DecoderLM, AdamW), pytest.param(ReformerLM, Muon, marks=pytest.mark.slow)],
)
def test_at_the_base_width_the_program_is_the_same(kind, optimizer):
    def program(base_width):
        def start(key):
            model = kind(20, 8, 8, 1, 2, base_width=base_width)
            variables = transform(model).init(key, TOKENS)
            return variables, updated(optimizer(), variables, *[variables.params] * 2)

        lowered = jax.jit(start).lower(KEY)
        return lowered.as_text(), lowered.out_info[0].constants

    assert program(8) == program(None)


@pytest.mark.parametrize(
    ("options", "table"),
    [
        # By the start of a path: its multiplier in the forward pass, and its rate.
        ({}, {"blocks/0/attention/query": (1 / 2, 1 / 4), "head": (1 / 4, 1)}),
        (
            {"tied": True, "qk_norm": True, "positions": LearntPositions(64)},
            {"blocks/0/attention/query_norm": (1 / 2, 1), "norm": (1 / 4, 1)},
        ),
        ({"d_head": 4, "n_heads": 8}, {"head": (1 / 4, 1)}),
        (
            {"attention_scale": 0.5, "qk_norm": "all_heads", "block_norms": "both"},
            {"blocks/0/attention/query_norm": (1 / 4, 1), "head": (1 / 4, 1)},
        ),
    ],
)
def test_adamw_takes_the_step_of_the_published_form(options, table):
    """With a decay that is independent of the width, and an epsilon that falls as gradients do."""
    variables = shapes(replace(WIDE, **options))
    params = {path: normal(2, 3) for path in variables.params}
    params = {path: x if variables.params[path].ndim > 1 else x[0] for path, x in params.items()}
    grads = {path: 0.1 * x[::-1] for path, x in params.items()}
    updates = updated(AdamW(0.1, eps=0.2, weight_decay=0.3), variables, params, grads)
    for path, x in params.items():
        usual = 1, 1 / 4 if path.endswith("kernel") else 1
        multiplier, rate = table.get(path.rpartition("/")[0], usual)
        weight, grad = x / multiplier, grads[path] * multiplier
        step = 0.1 * rate * grad / (abs(grad) + 0.2 / 4) + 0.1 * 0.3 * weight * (x.ndim > 1)
        assert_close(updates[path], -multiplier * step)


def test_what_has_no_role_is_told_by_its_shape_and_axes():
    found = shapes(replace(WIDE, feed_forward=own_layers)).constants
    expected = {"conv/kernel": (4, 4), "plain/kernel": (4, 4), "plain/bias": (1, 4)}
    expected |= {"experts": (4, 4), "router/kernel": (4, 1), "marked/kernel": (4, 1)}
    for path, sides in expected.items():
        info = info_of(found, f"blocks/0/feed_forward/layer/{path}")
        assert (info.wider_in, info.wider_out) == sides


def test_experts_their_router_and_their_adapters_grow_on_the_right_sides():
    def adapted(tokens):
        lora.install(LoRA("blocks/*/feed_forward", rank=2), new_tokens=())
        return replace(WIDE, feed_forward=Experts(8, n_experts=64))(tokens)

    found = shapes(adapted).constants
    expected = {"router/kernel": (4, 1), "up/kernel": (4, 4), "down/kernel": (4, 4)}
    for path, sides in (expected | {"up/lora_a": (4, 1), "up/lora_b": (1, 4)}).items():
        info = info_of(found, f"blocks/0/feed_forward/layer/{path}")
        assert (info.wider_in, info.wider_out) == sides, path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed_forward": lambda x: x * Dense(1)(x)}, "which sides of .*layer/kernel"),
        ({"feed_forward": lambda x: x @ param("w", (32, 32), lambda *_: np.eye(32))}, "ignores"),
        ({"n_heads": 16}, "bind DecoderLM.d_head"),
        ({"n_heads": 8, "n_kv_heads": 2, "d_head": 4}, "under one at base_width = 8"),
        ({"tied": True, "norm": jax.nn.standardize}, "an RMSNorm or a LayerNorm"),
    ],
)
def test_a_model_that_cannot_be_scaled_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        shapes(replace(WIDE, **options))


def test_every_parameter_needs_an_optimizer_with_a_rule():
    variables = shapes(WIDE)
    params = {path: variables.params[path] for path in ("norm/scale", "head/kernel")}

    def require(optimizer):
        def update(params):
            return optimizer.update(params, optimizer.init(params), params)

        mup.require_followed(update, params, variables.constants)

    require(optax.chain(optax.clip(1), AdamW()))
    some = optax.partition({0: AdamW(), 1: optax.lion(1)}, {"norm/scale": 0, "head/kernel": 1})
    for optimizer in SGD(), Adafactor(), optax.adamw(1), some:
        with pytest.raises(UsageError, match="no muP rule for 'head/kernel'"):
            require(optimizer)


@pytest.mark.slow
def test_muon_moves_each_output_by_as_much_at_any_width():
    """A step of rank one, on the input that it was taken for."""

    def moves(width):
        variables = shapes(replace(WIDE, d_model=width, d_ff=2 * width, feed_forward=own_layers))
        names = "query|output|plain|conv|router|head|experts"
        kernels = {k: x.shape for k, x in variables.params.items() if re.search(names, k)}
        grads = {k: np.ones(shape, np.float32) for k, shape in kernels.items() if len(shape) > 1}
        updates = updated(Muon(), variables, grads, grads)
        return {path: np.asarray(x).sum(-2).mean() for path, x in updates.items()}

    base, wide = moves(8), moves(32)
    wide["blocks/0/attention/query/kernel"] *= 2  # It holds the scores' multiplier.
    assert len(base) == 7
    assert wide == pytest.approx(base, rel=0.01)


@pytest.mark.slow
def test_first_weights_shrink_from_the_base_models_whatever_their_initializer():
    def sizes(width):
        model = ReformerLM(20, width, 2 * width, 1, 2, attention=LocalAttention(4), base_width=64)
        model = replace(model, positions=LearntPositions(32), feed_forward=own_layers)
        key = jax.random.key(0, impl="unsafe_rbg")
        params = jax.jit(transform(model).init)(key, TOKENS).params
        return {path: np.sqrt(np.mean(np.square(np.asarray(x)))) for path, x in params.items()}

    base, wide = sizes(64), sizes(256)
    for path, size in base.items():
        factor = 1 / 2 if re.search("kernel|experts", path) else 1
        factor /= 2 if re.search("query|router|marked|logits", path) else 1
        assert wide[path] == pytest.approx(factor * size, rel=0.15), path


@pytest.mark.slow
@pytest.mark.release
def test_a_sharded_run_with_adapters_and_groups_takes_the_rates_and_resumes(tmp_path, devices):
    def trainer(name, **options):
        groups = [{"params": "head", "learning_rate_scale": 3}]
        return Trainer(
            replace(WIDE, n_layers=2),
            DATA,
            tmp_path / name,
            batch_size=8,
            steps=4,
            log_every=1,
            optimizer=ParameterGroups(groups, lambda: AdamW(0.01, b1=0, b2=0, eps=1e-15)),
            lora=LoRA("blocks", rank=2, also_train="head"),
            **options,
        )

    devices(4)
    with trainer("resumed", sharded=True).open() as run:
        run.advance(1)
        before = jax.device_get(run.variables.params)
        run.advance(1)
        after = jax.device_get(run.variables.params)
    rates = {"head/kernel": 3 / 4, "blocks/1/feed_forward/up/kernel": 0}
    rates |= {"blocks/1/feed_forward/up/lora_a": 1 / 4, "blocks/1/feed_forward/up/lora_b": 1}
    rates |= {"blocks/1/attention/query/lora_a": 1 / 4, "blocks/1/attention/query/lora_b": 1 / 2}
    for path, rate in rates.items():
        assert np.median(abs(after[path] - before[path])) == pytest.approx(0.01 * rate, rel=0.01)
    trainer("resumed", sharded=True).train()
    devices(1)
    trainer("whole").train()
    np.testing.assert_allclose(losses(tmp_path / "resumed"), losses(tmp_path / "whole"), 1e-4)


@pytest.mark.slow
def test_a_run_refuses_an_optimizer_with_no_rule(tmp_path):
    with pytest.raises(UsageError, match="no muP rule"):
        Trainer(WIDE, DATA, tmp_path / "sgd", batch_size=8, optimizer=SGD).preflight()
