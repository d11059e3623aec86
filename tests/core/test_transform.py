import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import (
    child,
    constant,
    example_keys,
    next_key,
    param,
    random_bits,
    set_state,
    state,
    transform,
)
from ginrail.layers import Dense, Normal, Serial
from support.checks import KEY, assert_close, normal, run

X = normal(2, 3)


def counter(x):
    count = state("count", lambda: 0)
    set_state("count", count + 1)
    return x + count


def test_apply_is_pure_and_returns_the_new_state():
    model = transform(counter)
    start = model.init(KEY, X)
    first, once = model.apply(start, None, X)
    second, twice = model.apply(once, None, X)
    assert [v.state["count"] for v in (start, once, twice)] == [0, 1, 2]
    assert_close((first, second), (X, X + 1))


def test_a_parameter_depends_on_its_path_and_not_on_its_neighbours():
    alone = transform(Serial({"b": Dense(3)})).init(KEY, X).params
    among = transform(Serial({"a": Dense(3), "b": Dense(3)})).init(KEY, X).params
    assert np.array_equal(alone["b/kernel"], among["b/kernel"])
    assert not np.array_equal(among["a/kernel"], among["b/kernel"])


def test_sharing_is_explicit():
    def shared(x):
        dense = child("dense", Dense(3, bias=False))
        return dense(dense(x))

    y, variables = run(shared, X)
    (kernel,) = variables.params.values()
    assert_close(y, X @ kernel @ kernel)
    with pytest.raises(UsageError, match="'dense' is used twice"):
        run(lambda x: child("dense", Dense(3))(child("dense", Dense(3))(x)), X)


def test_a_constant_keeps_its_first_value_and_is_static_under_jit():
    model = transform(lambda x: jnp.zeros(constant("shape", x.shape[1:])))
    variables = model.init(KEY, X)
    assert variables.constants == {"shape": (3,)}
    assert jax.jit(model.apply)(variables, None, normal(2, 7))[0].shape == (3,)


def test_an_error_names_the_layer_and_its_inputs():
    model = transform(Serial({"outer": Serial({"inner": Dense(4)})}))
    with pytest.raises(UsageError, match=r"'outer/inner/kernel' has shape \[3, 4\]") as error:
        model.apply(model.init(KEY, X), None, normal(2, 5))
    assert error.value.__notes__ == ["In layer 'outer/inner', called with float32[2, 5]."]


def test_the_context_is_private_to_a_thread_and_gone_after_an_error():
    seen = []

    def ask():
        try:
            param("w", (), Normal())
        except UsageError as error:
            seen.append(str(error))

    def layer():
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        transform(layer).init(KEY)
    ask()
    assert len(seen) == 2 and all("outside a transform" in message for message in seen)


@pytest.mark.parametrize("effect", [lambda: set_state("s", 1), next_key])
def test_an_effect_under_raw_scan_names_our_scan(effect):
    def layer():
        state("s", lambda: 0)
        jax.lax.scan(lambda carry, _: (carry, effect()), 0, length=2)

    with pytest.raises(UsageError, match=r"ginrail\.core\.scan"):
        transform(layer).init(KEY)


def test_keys_differ_by_call_and_by_path():
    def draw():
        return [jax.random.key_data(next_key()) for _ in range(2)]

    keys, _ = run(lambda: child("a", draw)() + child("b", draw)())
    assert len({tuple(key.tolist()) for key in keys}) == 4


def test_noise_follows_the_example_and_not_the_split_of_the_batch():
    model = transform(lambda n: (random_bits((n, 5)), jax.random.key_data(example_keys(n))))
    variables = model.init(KEY, 4)
    whole, _ = model.apply(variables, KEY, 4)
    rear, _ = model.apply(variables, KEY, 2, first_example=2)
    assert all(np.array_equal(a[2:], b) for a, b in zip(whole, rear, strict=True))


def test_random_bits_are_uniform_and_uncorrelated():
    bits, _ = run(lambda: (random_bits((300, 300)), random_bits((300, 300))))
    a, b = (np.asarray(x) / 2**32 for x in bits)
    assert np.ptp(np.histogram(a, 10)[0]) < 500  # of 9,000, with a deviation of 90
    for one, other in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (a, a.T)]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.02
