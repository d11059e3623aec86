"""Equal layers that a step holds stacked learn what each would alone."""

import jax
import numpy as np
import optax
import pytest

from ginrail.core import scan_layers
from ginrail.data import Batch
from ginrail.layers import Dense, Serial
from ginrail.optim import SM3, Adafactor, AdamW
from ginrail.runs.lazy import fetched
from ginrail.training.step.passes import StepInputs
from ginrail.training.step.stacked import save_bytes
from support.checks import assert_close, normal, slow
from support.steps import stepped, steps_of

BATCH = Batch((normal(4, 3),), np.int32([0, 1, 2, 0]), np.ones(4, np.float32))
BLOCK = Serial({"fixed": Dense(3, bias=False), "free": Dense(3)})


def model(x):
    return scan_layers([BLOCK] * 2, x)


@pytest.mark.parametrize("optimizer", [Adafactor, SM3, slow(AdamW)])
def test_stacked_layers_are_updated_and_stored_as_if_each_were_alone(optimizer):
    options = {"ema_decay": 0.9, "frozen": "*/fixed"}
    # An unmarked transformation may do anything, so nothing is stacked for it.
    unmarked = optax.GradientTransformation(*optimizer())
    alone, stacked = (steps_of(model, BATCH, optimizer=x, **options) for x in (unmarked, optimizer))
    assert stacked.traced.groups and not alone.traced.groups
    _, expected = stepped(alone, BATCH, 3)
    _, state = stepped(stacked, BATCH, 2)
    resumed = stacked.stacked(fetched(state.by_layer()))  # As through a checkpoint.
    state, _, _ = stacked.update(resumed, StepInputs.of(0, 3), BATCH)
    assert_close(
        *jax.device_get(
            (fetched(state.by_layer()).by_name(), fetched(expected.by_layer()).by_name())
        )
    )


def test_a_save_s_memory_follows_from_shapes(devices):
    devices(4)
    wide = Serial([Dense(2048, bias=False)])
    batch = BATCH._replace(inputs=(normal(4, 2048),))
    steps = steps_of(lambda x: scan_layers([wide] * 64, x), batch, optimizer=AdamW, sharded=True)
    stack = 64 * 2048 * 2048 * 4 // 4
    assert stack / 64 < save_bytes(steps.stacked_shapes) < stack / 3
