"""The coordinate check passes muP, and fails it with any one rule broken."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import optax
import pytest

from ginrail.checks.coordinates import steadiness
from ginrail.checks.subject import CheckFailed, NotApplicable
from ginrail.core import child
from ginrail.data import Arrays
from ginrail.layers import Dense, FeedForward, Normal
from ginrail.optim import AdamW
from ginrail.training import Trainer
from ginrail_models import DecoderLM, mup

pytestmark = pytest.mark.slow

TEXT = np.frombuffer(b"To be, or not to be, that is the question: wheth", np.uint8)
TOKENS = TEXT.reshape(2, 24).astype(np.int32)
MODEL = DecoderLM(n_layers=1, tied=True, feed_forward=FeedForward(256, bias=False), base_width=64)


def checked(folder, model=MODEL, optimizer=AdamW):
    trainer = Trainer(model, Arrays((TOKENS, TOKENS)), folder, batch_size=2, optimizer=optimizer)
    return steadiness(SimpleNamespace(trainer=trainer, batch=SimpleNamespace(inputs=[TOKENS])), 0)


def test_the_rules_pass(tmp_path):
    assert "each layer moves as much" in checked(tmp_path)


def test_a_layer_of_one_size_is_skipped(tmp_path):
    def fixed(x):
        hidden = child("up", Dense(64, role="hidden"))(x)
        return child("down", Dense(x.shape[-1], role="hidden"))(hidden)

    with pytest.raises(NotApplicable, match="doesn't follow from the width"):
        checked(tmp_path, replace(MODEL, feed_forward=fixed))


@pytest.mark.release
def test_one_rate_for_all_fails(tmp_path):
    with pytest.raises(CheckFailed, match="attention/value' moves by"):
        checked(tmp_path, optimizer=optax.adam)


@pytest.mark.release
def test_a_wrong_role_fails(tmp_path):
    def layer(x):
        return Dense(x.shape[-1], init=Normal(), role="input")(x)

    with pytest.raises(CheckFailed, match="feed_forward/layer' starts at"):
        checked(tmp_path, replace(MODEL, feed_forward=layer))


@pytest.mark.parametrize(
    ("lost", "where"),
    [("query", "scores"), pytest.param("norm", "'(norm|logits)", marks=pytest.mark.release)],
)
def test_a_lost_multiplier_fails(tmp_path, monkeypatch, lost, where):
    right = mup._multipliers
    monkeypatch.setattr(
        mup, "_multipliers", lambda *a: {k: x for k, x in right(*a).items() if lost not in k}
    )
    with pytest.raises(CheckFailed, match=where):
        checked(tmp_path)
