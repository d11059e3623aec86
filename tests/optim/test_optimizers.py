import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ginrail import UsageError
from ginrail.optim import SM3, AdamW, DecayOnStall, MultifactorSchedule, PiecewiseSchedule
from support.checks import TRAX, assert_close


@pytest.mark.parametrize("case", TRAX["SM3"])
def test_sm3_matches_trax(case):
    optimizer, weights = SM3(case["learning_rate"], case["momentum"]), jnp.array(case["weights"])
    state = optimizer.init(weights)
    for gradient, expected in zip(case["gradients"], case["weights_after_each_step"], strict=True):
        update, state = optimizer.update(jnp.array(gradient), state)
        weights = optax.apply_updates(weights, update)
        assert_close(weights, np.array(expected))


def test_sm3_takes_scalars_and_zero_gradients():
    optimizer, gradients = SM3(0.1, 0.0), {"scalar": jnp.float32(3), "idle": jnp.zeros((2, 2))}
    update, _ = optimizer.update(gradients, optimizer.init(gradients))
    assert_close(update, {"scalar": -0.1, "idle": np.zeros((2, 2))})


def test_weight_decay_spares_vectors():
    optimizer, params = AdamW(1.0, weight_decay=0.1), {"m": jnp.ones((1, 1)), "v": jnp.ones(1)}
    update, _ = optimizer.update(
        {k: 0 * x for k, x in params.items()}, optimizer.init(params), params
    )
    assert_close(update, {"m": np.full((1, 1), -0.1), "v": np.zeros(1)})


@pytest.mark.parametrize("case", TRAX["MultifactorSchedule"], ids=lambda case: case["factors"])
def test_the_multifactor_schedule_matches_trax(case):
    arguments = {k: v for k, v in case.items() if k not in ("steps", "learning_rate")}
    rates = [MultifactorSchedule(**arguments)([], step)["learning_rate"] for step in case["steps"]]
    np.testing.assert_allclose(rates, case["learning_rate"], rtol=1e-5, atol=1e-8)


def test_an_unknown_factor_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean 'linear_warmup'"):
        MultifactorSchedule("constant * linear_warmpu")([], 1)


def test_a_piecewise_schedule_joins_its_points():
    schedule = PiecewiseSchedule("rate", {20: 0.0, 10: 0.5})
    assert [schedule([], step)["rate"] for step in (1, 10, 15, 99)] == [0.5, 0.5, 0.25, 0.0]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_rate_halves_at_each_stall(sign):
    constant = MultifactorSchedule("constant", 8.0)
    schedule = DecayOnStall(constant, "score", higher_is_better=sign < 0, patience=2)
    history = [{"score": sign * x} for x in [5, 4, 4, 4.5, 3, 3, 3, 3, 3]]
    rates = [schedule(history[:n], 1)["learning_rate"] for n in range(10)]
    assert rates == [8, 8, 8, 8, 4, 4, 4, 2, 2, 1]
