"""Models whose caches, if they have any, don't give the logits of a full pass."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import child, mode, param, transform
from ginrail.decoding import Beams, Decoder, Sampler, beam_search, generate
from ginrail.decoding.full_passes import FullPasses
from ginrail.layers import GRU, Dense, Embedding, LearntPositions, Normal
from ginrail_models import TransformerLM
from support.checks import KEY, picked

LENGTH = 8


@dataclass(frozen=True)
class Model:
    middle: object

    def __call__(self, *inputs):
        x = child("embedding", Embedding(5, 6))(inputs[-1])
        x += sum(jnp.sin(source.sum(1))[:, None, None] for source in inputs[:-1])
        return child("head", Dense(5, init=Normal(2.0)))(jnp.sin(child("middle", self.middle)(x)))


def shifted(x):
    return x + 2 * jnp.pad(x, [(0, 0), (2, 0), (0, 0)])[:, :-2]


def refusing(x):
    if mode() == "decode":
        raise UsageError("It has no cache.")
    return x.cumsum(1)


def of_one_length(x):
    return jnp.tril(param("mixing", (x.shape[1],) * 2, Normal(1.0))) @ x


MIDDLES = {
    "a cache and a shift": lambda x: shifted(child("gru", GRU(6))(x)),
    "a sum": lambda x: x.cumsum(1),
    "its own positions": lambda x: x + jnp.arange(x.shape[1])[:, None],
    "a refusal": refusing,
    "one length": of_one_length,
    "a mean over the length": lambda x: x + 3 * x.mean(1, keepdims=True),
}
QUICK = ["a cache and a shift"]


def built(layer, *source, capacity=LENGTH, length=LENGTH):
    model = transform(layer)
    variables = jax.jit(model.init)(KEY, *source, np.zeros((1, length), np.int32))
    return Decoder(model, variables, capacity), functools.partial(
        jax.jit(model.apply), variables, None
    )


def drawn_by_full_passes(apply, prompt, count, seed, pads=True):
    text = list(prompt)
    for position in range(count):
        logits, _ = apply(np.int32([text + [0] * (LENGTH - len(text)) * pads]))
        text.append(picked(np.asarray(logits)[0, len(text) - 1], seed, position))
    return text[len(prompt) :]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in MIDDLES]
)
def test_sampling_gives_the_text_of_full_passes(name):
    (decoder, apply), prompts = built(Model(MIDDLES[name])), [[1], [2, 3, 4]]
    pads = name != "a mean over the length"
    expected = [drawn_by_full_passes(apply, x, 5, n, pads) for n, x in enumerate(prompts)]
    assert generate(decoder, prompts, 5, Sampler()) == expected


def test_beams_find_the_best_text_of_a_model_that_takes_its_source_whole():
    sources = np.int32([[1, 2], [4, 0]])
    decoder, apply = built(Model(MIDDLES["a sum"]), sources[:1])
    texts, best = np.int32([[1, *rest] for rest in np.ndindex(5, 5, 5)]), []
    for source in sources:
        logits = np.asarray(apply(np.tile(source, (len(texts), 1)), texts[:, :-1])[0])
        log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        scores = np.take_along_axis(log_probs, texts[:, 1:, None], 2).sum((1, 2))
        best.append(texts[scores.argmax(), 1:].tolist())
    assert beam_search(decoder, [[1], [1]], 3, Beams(25), [sources]) == best


@pytest.mark.slow
def test_a_layer_with_no_cache_is_found_however_late_it_acts():
    model = Model(lambda x: GRU(6)(x) + (jnp.arange(x.shape[1]) >= 290)[:, None])
    (decoder, apply), prompt = built(model, capacity=300), [1, 2] * 147
    logits, _ = decoder.step(decoder.prefill([prompt])[1], np.int32([3]))
    np.testing.assert_allclose(logits, apply(np.int32([[*prompt, 3]]))[0][:, -1], atol=1e-4)


def test_a_user_s_model_with_an_exact_cache_uses_it(monkeypatch):
    monkeypatch.setattr(FullPasses, "__init__", lambda *_: pytest.fail("It took full passes."))
    decoder, apply = built(Model(GRU(6)))
    assert generate(decoder, [[1]], 5, Sampler()) == [drawn_by_full_passes(apply, [1], 5, 0)]


@pytest.mark.slow
def test_a_user_s_cache_is_judged_again_for_new_weights_with_no_new_trace():
    traces = []

    def middle(x):
        traces.append(x.shape)
        return child("gru", GRU(6))(x) + param("gate", (), Normal(1.0)) * x.cumsum(1)

    model = transform(Model(middle))
    variables = jax.jit(model.init)(KEY, np.zeros((1, LENGTH), np.int32))
    decoder, counts = Decoder(model, variables, LENGTH), []
    apply = jax.jit(model.apply)
    for gate in (0, 2, 0, 3):
        own = replace(variables, params=variables.params | {"middle/gate": jnp.float32(gate)})
        expected = drawn_by_full_passes(functools.partial(apply, own, None), [1], 5, 0)
        assert generate(decoder.with_variables(own), [[1]], 5, Sampler()) == [expected]
        counts.append(len(traces))
    assert counts[0] < counts[1] == counts[3]


@pytest.mark.parametrize(
    "layer",
    [
        Model(LearntPositions(4)),
        pytest.param(TransformerLM(5, 4, 4, 1, 1, max_len=4), marks=pytest.mark.slow),
        pytest.param(Model(lambda x: LearntPositions(4)(x).cumsum(1)), marks=pytest.mark.slow),
    ],
    ids=["own", "shipped", "no cache"],
)
def test_decoding_past_the_learnt_positions_is_an_error(layer):
    decoder, _ = built(layer, length=4)
    assert len(generate(decoder, [[1]], 4, Sampler())[0]) == 4
    assert len(beam_search(decoder, [[1]], 4, Beams(1))[0]) == 4
    cache = decoder.start(1)
    for _ in range(4):
        _, cache = decoder.step(cache, np.int32([1]))
    for too_far in (
        lambda: decoder.step(cache, np.int32([1])),
        lambda: decoder.prefill([[1] * 5]),
        lambda: generate(decoder, [[1]], 5, Sampler()),
        lambda: beam_search(decoder, [[1]], 5, Beams(1)),
    ):
        with pytest.raises(UsageError, match=r"needs 5 positions.* max_len = 4"):
            too_far()


@pytest.mark.slow
def test_a_row_that_has_ended_does_not_run_past_the_positions():
    decoder, _ = built(Model(LearntPositions(4)), length=4, capacity=4)
    prompts = [[1, 2, 3, 4], [2]]
    for seed in range(20):
        sampler = functools.partial(Sampler, temperature=9, stop_tokens=[0, 1])
        alone = [
            generate(decoder, [x], 4, sampler(seed=seed + n))[0] for n, x in enumerate(prompts)
        ]
        assert generate(decoder, prompts, 4, sampler(seed=seed)) == alone
