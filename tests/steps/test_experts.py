"""Experts in the step: their load, their balance and their cost, however the batch is divided."""

import functools
import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from ginrail.checks import programs
from ginrail.core import child, splittable
from ginrail.data import Batch
from ginrail.layers import Embedding, Experts, LocalAttention, Normal, Router
from ginrail.optim import SGD, Muon
from ginrail.runs.record import Record
from ginrail.runs.totals import Scale
from ginrail.training import LoRA
from ginrail.training.step.flops import count_flops, without_dead_code
from ginrail_models import DecoderLM, ReformerLM
from support.checks import assert_close, slow
from support.commands import CASES, command
from support.steps import random_state, stepped, steps_of

INPUTS, TARGET = np.random.default_rng(0).integers(8, size=(2, 8, 8), dtype=np.int32)
MASK = np.float32(np.arange(8) < 1 + np.arange(8)[:, None])
BATCH = Batch((INPUTS,), TARGET, MASK)
EXPERTS = Experts(4, 4, 2, router=Router(balance_weight=0.5, bias_rate=0.05, init=Normal(1.0)))
SHARDS = {"sharded": True, "sequence_parallel": 2, "microbatches": 2}


@splittable
def lone(tokens):
    return child("experts", EXPERTS)(child("embedding", Embedding(8, 8))(tokens))


@pytest.mark.slow
def test_the_load_is_of_the_whole_batch_without_padding_and_the_balance_follows_it(devices):
    devices(4)
    steps = steps_of(lone, BATCH, optimizer=SGD, ema_decay=0.9, expert_parallel=2, **SHARDS)
    state, load, bias = random_state(steps, BATCH), np.full(4, 0.25), np.zeros(4)
    for _ in range(3):
        params = jax.device_get(state.variables.params)
        odds = np.exp(params["embedding/table"] @ params["experts/router/kernel"])[INPUTS[MASK > 0]]
        scores = odds / odds.sum(1, keepdims=True)
        balance = 0.5 * 4 * load @ scores.mean(0)
        counts = np.bincount(np.argsort(-scores - bias)[:, :2].ravel(), minlength=4)
        load, bias = counts / counts.sum(), bias + 0.05 * np.sign(counts.mean() - counts)
        (outputs,), state = stepped(steps, BATCH, 1, state)
        row = {name: total / weight for name, (total, weight) in outputs.totals.items()}
        logged = [row[x] for x in ("balance_loss", "max_expert_load", "min_expert_load")]
        assert_close(logged, [balance, 4 * load.max(), 4 * load.min()])
        own = [state.averaged().state[f"experts/router/expert_{x}"] for x in ("load", "bias")]
        assert_close(own, [load, bias])


SIZES = {"n_layers": 2, "n_heads": 2, "dropout": 0.1, "feed_forward": replace(EXPERTS, n_shared=1)}
DECODER = DecoderLM(8, 8, **SIZES)
REFORMER = ReformerLM(8, 8, attention=LocalAttention(3), ff_chunk_size=8, **SIZES)
APART, MUON = {"expert_parallel": 2}, {"optimizer": functools.partial(Muon, eps=1e-2)}


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("model", "options", "layout"),
    [
        (
            lone,
            {"lora": LoRA(rank=2, dropout=0.3)},
            {"microbatches": 2, "tensor_parallel": 2} | APART,
        ),
        (lone, MUON, {"sharded": True, "tensor_parallel": 2}),
        (lone, MUON, {"sharded": True} | APART),
        (DECODER, MUON, {"sharded": True, "tensor_parallel": 2} | APART),
        (REFORMER, {}, SHARDS | APART),
    ],
)
def test_dividing_the_batch_and_the_experts_changes_nothing(devices, model, options, layout):
    def run(count, **layout):
        devices(count)
        steps = steps_of(model, BATCH, **{"optimizer": SGD} | options | layout)
        assert not steps.traced.poolings
        outputs, state = stepped(steps, BATCH, 3, random_state(steps, BATCH))
        return [(x.loss, x.gradient_norm, x.totals) for x in outputs], jax.device_get(
            state.variables
        )

    whole = run(1)
    assert_close(run(4, **layout), whole, 1e-3)
    for path, x in whole[1].state.items():
        # A frozen router keeps its bias, but its load is still counted.
        assert not path.endswith("expert_bias") or x.any() != ("lora" in options)
        assert not path.endswith("expert_load") or np.ptp(x)


@pytest.mark.slow
def test_experts_stay_on_their_devices_and_each_does_its_share(devices):
    def wide(tokens):
        return child("experts", Experts(512, 16, 2))(child("embedding", Embedding(8, 8))(tokens))

    devices(4)
    batch = jax.tree.map(lambda x: np.tile(x, (1, 128)), BATCH)
    steps = steps_of(wide, batch, optimizer=SGD, expert_parallel=4, sharded=True)
    update, arguments = steps.update_shapes(batch)
    params = arguments[0].variables.params
    assert params["experts/up/kernel"].sharding.shard_shape((16, 8, 512)) == (4, 8, 512)
    assert params["embedding/table"].sharding.shard_shape((8, 8)) == (2, 8)
    traced = update.trace(*arguments)
    assert 1 <= count_flops(without_dead_code(traced.jaxpr.jaxpr)) / steps.model_flops(batch) < 1.2
    # No collective has the hidden units, or even a weight's part of them. The tokens travel.
    text = traced.lower().compile().as_text()
    sent = " ".join(re.findall(rf"= (.*) (?:{'|'.join(programs.COLLECTIVES)})\(", text))
    assert "f32[8192,8]" in sent and not re.search(r"[\[,](512|128)[,\]]", sent)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loss_in_chunks_adds_no_pass_to_the_count_of_flops(devices, microbatches):
    devices(2)

    def flops(chunk_size):
        mesh = {"expert_parallel": 2, "microbatches": microbatches}
        steps = steps_of(DECODER, BATCH, optimizer=SGD, loss_chunk_size=chunk_size, **mesh)
        update, arguments = steps.update_shapes(BATCH)
        return count_flops(without_dead_code(update.trace(*arguments).jaxpr.jaxpr))

    assert flops(8) == flops(64)


@pytest.mark.parametrize("lora", [None, slow(LoRA("*/up"))])
def test_only_active_flops_and_parameters_count(lora):
    steps = steps_of(lone, BATCH, lora=lora)
    kernels, router, adapter = 8 * 4, 8 * 4, 8 * 8 + 8 * 4
    # With LoRA, only the last kernel and the adapter's second factor pass a gradient on.
    each = 2 * (4 * kernels + 2 * adapter + 8 * 4) + router if lora else 3 * (6 * kernels + router)
    assert steps.model_flops(BATCH) == 2 * INPUTS.size * each
    idle = steps.shapes.count_parameters() - steps.shapes.count_active()
    assert idle == 2 * (3 * kernels + adapter * bool(lora))
    # A report has only what a checkpoint's record says.
    variables = steps.shapes.variables
    arrays = {f"params/{path}": {"shape": x.shape} for path, x in variables.params.items()}
    record = Record(**json.loads(json.dumps({"arrays": arrays, "constants": variables.constants})))
    assert Scale.of(record, [], 0).parameters == steps.shapes.count_active()


@pytest.mark.slow
@pytest.mark.release
def test_the_shipped_config_passes_the_deep_check():
    flags = f"--data={CASES / 'prose.txt'}", "--gin.Text.pack=True", "--gin.SEQ_LEN=16"
    shown = command("check", "--config=moe_tiny.gin", "--deep", *flags).stdout
    assert "active for each token" in shown and "equal plain autodiff" in shown
    assert "skipped" not in shown
