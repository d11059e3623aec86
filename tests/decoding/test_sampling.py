import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import Variables, transform
from ginrail.decoding import Completion, Decoder, Sampler, generate, stream
from ginrail.decoding.cached import Cached
from ginrail.decoding.drawing import Rows, Rule, draw_many
from ginrail.decoding.sampling import complete
from ginrail.layers import AxialPositions
from ginrail_models import DecoderLM
from support.checks import normal, random_variables, slow


@pytest.fixture(scope="module")
def model():
    layer = DecoderLM(9, 8, 8, 1, 2, positions=AxialPositions(12), rotary=False)
    model, variables = transform(layer), random_variables(layer, np.zeros((1, 12), np.int32))
    return Decoder(model, variables, 12), jax.jit(lambda x: model.apply(variables, None, x)[0])


def test_greedy_decoding_follows_the_full_pass(model):
    decoder, logits = model
    (drawn,) = generate(decoder, [[3, 1]], 10, Sampler(temperature=0))
    assert np.asarray(logits(np.array([[3, 1, *drawn]])))[0, 1:-1].argmax(-1).tolist() == drawn


def test_a_batch_decodes_as_its_prompts_do_alone_even_past_the_capacity(model):
    prompts = [[1], [2, 3, 4, 5, 6], list(range(9)) * 2]
    alone = [generate(model[0], [p], 20, Sampler(seed=5 + i))[0] for i, p in enumerate(prompts)]
    assert generate(model[0], prompts, 20, Sampler(seed=5)) == alone
    assert [len(tokens) for tokens in alone] == [20] * 3


def test_a_stop_token_ends_the_text_and_is_named(model):
    (free,) = generate(model[0], [[1]], 10, Sampler())
    sampler, before = Sampler(stop_tokens=[99, free[4]]), free[: free.index(free[4])]
    assert complete(model[0], [[1]], 10, sampler) == [Completion(before, free[4])]
    assert complete(model[0], [[1]], len(before), sampler) == [Completion(before, None)]
    assert [token for _, token in stream(model[0], [[1]], 10, sampler)] == before


def test_the_loop_ends_when_all_rows_have():
    def counting(steps, tokens):
        return jax.nn.one_hot(tokens + 1, 9), steps + 1

    rows = Rows(
        np.zeros((2, 2), np.uint32), np.int32([0, 0]), np.int32([5, 2]), np.zeros(2, bool), None
    )
    tokens, _, steps = draw_many(counting, 0, Rule(None, None, None, np.int32([7]), None), rows, 60)
    assert steps == 5 and np.asarray(tokens)[1, :5].tolist() == [3, 4, 5, 6, 7]


def penalised(logits, text, penalty):
    logits = np.array(logits, np.float64)
    for token in set(text):
        logits[token] *= penalty if logits[token] < 0 else 1 / penalty
    return logits


@pytest.mark.slow
def test_a_penalty_counts_the_prompt_and_what_follows(model):
    (decoder, logits), text = model, [3, 1]
    for _ in range(10):
        padded = np.array([text + [0] * (12 - len(text))])
        text.append(int(penalised(logits(padded)[0, len(text) - 1], text, 5.0).argmax()))
    assert generate(decoder, [[3, 1]], 10, Sampler(0, repetition_penalty=5)) == [text[2:]]
    assert generate(decoder, [[3, 1]], 10, Sampler(0)) != [text[2:]]


@pytest.mark.slow
def test_a_repeated_prompt_is_read_once_and_new_weights_or_settings_trace_nothing(monkeypatch):
    layer, traced, apply = DecoderLM(9, 8, 8, 1, 2), [], Cached._apply
    monkeypatch.setattr(Cached, "_apply", lambda *x, **y: traced.append(x) or apply(*x, **y))
    variables = random_variables(layer, np.zeros((1, 4), np.int32))
    decoder, prompts = Decoder(transform(layer), variables, 90), [[1, 2]] * 3 + [[3, 4]] * 3
    drawn = generate(decoder, prompts, 70, Sampler(2, top_p=0.9))
    assert [len(cache.state["blocks/0/attention/keys"]) for *_, cache in traced[:1]] == [2]
    numbers = [0, 3, 1, 4, 2, 5]
    apart = complete(decoder, prompts[2:4] * 3, 70, Sampler(2, top_p=0.9), numbers=numbers)
    assert [x.tokens for x in apart] == [drawn[n] for n in numbers] and drawn[0] != drawn[1]
    traced.clear()
    other = decoder.with_variables(jax.tree.map(np.negative, variables))
    longer = [prompt * 5 for prompt in prompts]
    assert len(generate(other, longer, 9, Sampler(0.5, top_p=0.3, seed=2**70))[0]) == 9
    assert not traced


# More tokens than one block of the draw has, some of them tied and some ruled out.
LOGITS = np.round(2 * normal(600), 1) + np.where(np.arange(600) % 7, 0, -np.inf)


def shares_of(sampler, prompt):
    scores = penalised(LOGITS, prompt, sampler.repetition_penalty) / sampler.temperature
    best = np.argsort(-scores, kind="stable")[: sampler.top_k]
    weights = np.exp(scores[best])
    best = best[: 1 + np.searchsorted(weights.cumsum(), sampler.top_p * weights.sum())]
    return np.bincount(best, weights[: len(best)], 600) / weights[: len(best)].sum()


@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(0.8, top_p=0.6),
        slow(Sampler(1.5)),
        slow(Sampler(top_p=0.001)),
        slow(Sampler(2, top_k=300, top_p=0.5)),
        slow(Sampler(top_k=12, repetition_penalty=1.3)),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(sampler):
    model = transform(lambda x: jnp.broadcast_to(jnp.float32(LOGITS), (*x.shape, 600)))
    decoder, prompt, count = Decoder(model, Variables({}), 1), [int(LOGITS.argmax())], 4000
    drawn = np.ravel(generate(decoder, [prompt] * count, 1, sampler))
    counts, expected = np.bincount(drawn, minlength=600), count * shares_of(sampler, prompt)
    assert not counts[expected == 0].any() and counts[expected > 10].all()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


def test_a_negative_temperature_is_refused():
    with pytest.raises(UsageError, match="temperature is -1"):
        Sampler(temperature=-1)
