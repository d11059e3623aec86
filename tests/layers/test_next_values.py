"""Next values in whole models. test_attention.py compares each pattern with NumPy."""

import jax
import numpy as np
import pytest

from ginrail.core import transform
from ginrail.data import Batch, Text
from ginrail.decoding import Decoder
from ginrail.decoding.cached import Cached
from ginrail.layers import DotProductAttention, LocalAttention
from ginrail.optim import SGD
from ginrail_models import DecoderLM
from support.checks import assert_close, random_variables
from support.steps import random_state, stepped, steps_of

pytestmark = pytest.mark.slow

PATTERNS = DotProductAttention(next_values=True), LocalAttention(4, next_values=True)
MODEL = DecoderLM(16, 8, 8, n_layers=2, n_heads=4, n_kv_heads=2, attention=PATTERNS)
TOKENS, TARGET = np.random.default_rng(0).integers(16, size=(2, 4, 16), dtype=np.int32)


def test_steps_and_prefill_give_the_logits_of_the_full_pass(monkeypatch):
    model, variables = transform(MODEL), random_variables(MODEL, TOKENS)
    full = np.asarray(jax.jit(model.apply)(variables, None, TOKENS)[0])
    monkeypatch.setattr("ginrail.decoding.decoder.FullPasses", lambda *_: pytest.fail("No cache."))
    decoder = Decoder(model, variables, capacity=16)
    cache = decoder.start(4)
    for position, column in enumerate(TOKENS.T):
        logits, cache = decoder.step(cache, column)
        assert_close(logits, full[:, position], 1e-4)
    rows, lengths = np.arange(4), np.array([1, 3, 4, 9])
    with monkeypatch.context() as patch:
        patch.setattr(Cached, "_advance", lambda *_: pytest.fail("It read token by token."))
        logits, cache = decoder.prefill([row[:n] for row, n in zip(TOKENS, lengths, strict=True)])
    for more in range(6):
        assert_close(logits, full[rows, lengths + more - 1], 1e-4)
        logits, cache = decoder.step(cache, TOKENS[rows, lengths + more])


def test_packed_sequences_split_over_devices_take_the_steps_of_one(devices):
    # A row's second document starts before, at or after where the devices divide it.
    documents = np.int32(1 + (np.arange(16) >= np.array([[1], [7], [8], [9]])))
    batch = Batch((TOKENS, documents), TARGET, np.float32(TARGET > 2))

    def run(**layout):
        steps = steps_of(MODEL, batch, Text("", 16, pack=True), optimizer=SGD, **layout)
        outputs, state = stepped(steps, batch, state=random_state(steps, batch))
        return [(x.loss, x.gradient_norm) for x in outputs], jax.device_get(state.variables.params)

    expected = run()
    devices(4)
    assert_close(run(sequence_parallel=2, sharded=True), expected, 2e-5)
