import haiku as hk
import jax
import numpy as np
import pytest

from ginrail.core import Variables, transform
from ginrail.layers import GRU, LSTM, NTM
from ginrail.layers.memory import address, write
from ginrail_models import RecurrentClassifier
from support.checks import KEY, TRAX, assert_close, normal, random_variables, run

X = normal(3, 6, 4)


def test_the_gru_matches_trax():
    case = {name: np.float32(x) for name, x in TRAX["GRUCell"].items() if name != "layout"}
    params = {
        "kernel": np.hstack([case["w_gates"][:3], case["w_candidate"][:3]]),
        "bias": np.hstack([case["b_gates"], case["b_candidate"]]),
        "gates": case["w_gates"][3:],
        "candidate": case["w_candidate"][3:],
    }
    (_, h), _ = transform(GRU(3).unroll).apply(
        Variables(params), None, case["x"][:, None], None, case["h"]
    )
    assert_close(h, case["new_h"])


def test_the_lstm_matches_haiku():
    y, variables = run(LSTM(5), X)
    ours = variables.params
    params = {
        "lstm/linear": {"w": np.vstack([ours["kernel"], ours["recurrent"]]), "b": ours["bias"]}
    }

    def unroll():
        cell = hk.LSTM(5)
        return hk.static_unroll(cell, X, cell.initial_state(3), time_major=False)[0]

    assert_close(y, jax.jit(hk.transform(unroll).apply)(params, None))


@pytest.mark.parametrize("layer", [GRU(5), LSTM(5), LSTM(5, reverse=True), NTM(5, 6, 3)], ids=repr)
def test_state_stops_at_the_length_and_outputs_after_it_are_zero(layer):
    lengths = np.array([6, 2, 0])
    apply, variables = jax.jit(transform(layer.unroll).apply), random_variables(layer, X)
    y, carry = jax.device_get(apply(variables, None, X, lengths)[0])
    for row, length in enumerate(lengths):
        alone, _ = apply(variables, None, X[row : row + 1, :length])
        assert_close(jax.tree.map(lambda x: x[row : row + 1], (y[:, :length], carry)), alone)  # noqa: B023
        assert not y[row, length:].any()


def test_a_classifier_reads_up_to_the_last_token_that_is_not_padding():
    model, tokens = RecurrentClassifier(GRU(3), 5, 2, 4), np.int32([[1, 0, 0, 2, 0, 0]])
    variables = random_variables(model, tokens)
    params = variables.params

    def read(way, x):
        own = {k.removeprefix(way): x for k, x in params.items() if k.startswith(way)}
        return np.asarray(jax.jit(transform(GRU(3)).apply)(Variables(own), None, x[None])[0][0])

    x = params["embedding/table"][[1, 0, 0, 2]]
    features = np.hstack([read("forward/", x), read("backward/", x[::-1])[::-1]])[[0, 3]].max(0)
    logits, _ = jax.jit(transform(model).apply)(variables, None, tokens)
    assert_close(logits[0], features @ params["head/kernel"] + params["head/bias"])


def test_ntm_addressing_and_writing_follow_the_paper_s_equations():
    memory, aims, commands = normal(5, 3), normal(9, seed=1), normal(6, seed=2)
    previous = np.float32([0.1, 0.2, 0.3, 0.4, 0])
    softplus, sigmoid = (lambda x: np.log1p(np.exp(x))), (lambda x: 1 / (1 + np.exp(-x)))
    key, shifts = np.tanh(aims[:3]), np.exp(aims[5:8]) / np.exp(aims[5:8]).sum()
    content = np.exp(
        softplus(aims[3]) * memory @ key / np.linalg.norm(memory, axis=1) / np.linalg.norm(key)
    )
    gated = sigmoid(aims[4]) * content / content.sum() + (1 - sigmoid(aims[4])) * previous
    shifted = np.array(
        [sum(gated[(i - s) % 5] * shifts[s + 1] for s in (-1, 0, 1)) for i in range(5)]
    )
    focus = shifted ** (1 + softplus(aims[8]))
    focus /= focus.sum()
    assert_close(
        jax.jit(address)(memory[None], previous[None, None], aims[None, None]), focus[None, None]
    )
    written = memory * (1 - np.outer(focus, sigmoid(commands[:3]))) + np.outer(
        focus, np.tanh(commands[3:])
    )
    assert_close(
        jax.jit(write)(memory[None], focus[None, None], commands[None, None]), written[None]
    )


@pytest.mark.slow
def test_gradients_reach_the_ntm_s_recurrent_weights_and_all_others():
    model = transform(NTM(5, 6, 3))
    variables = jax.jit(model.init)(KEY, X)
    gradients = jax.jit(jax.grad(lambda v: model.apply(v, None, X)[0][:, -1].sum()))(
        variables
    ).params
    assert {"controller/recurrent", "feedback"} < set(gradients)
    assert all(np.abs(gradient).max() > 1e-4 for gradient in gradients.values())
