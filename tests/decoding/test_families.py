"""Decoding of the Transformers and recurrent models, and beam search."""

import itertools

import jax
import numpy as np
import pytest

from ginrail.core import transform
from ginrail.decoding import Beams, Decoder, Sampler, beam_search, generate
from ginrail.layers import GRU, LSTM, NTM
from ginrail_models import RecurrentLM, TransformerLM, Translator
from support.checks import assert_close, picked, random_variables, slow

SIZES = {"vocab_size": 4, "d_model": 8, "d_ff": 8, "n_layers": 2, "n_heads": 2}
TOKENS = np.random.default_rng(0).integers(4, size=(2, 11), dtype=np.int32)
SOURCE = np.int32([[2, 3, 3, 1], [3, 1, 0, 0]])


def built(layer, *source):
    model = transform(layer)
    variables = random_variables(layer, *source, TOKENS)
    return Decoder(model, variables, 12), jax.jit(lambda *x: model.apply(variables, None, *x)[0])


@pytest.fixture(scope="module")
def translator():
    return built(Translator(**SIZES, rotary=True), SOURCE)


def assert_decodes_as_the_full_pass(decoder, logits, *source):
    cache, steps = decoder.start(2, *source), []
    for column in TOKENS.T:
        step, cache = decoder.step(cache, column)
        steps.append(step)
    assert_close(np.stack(steps, 1), logits(*source, TOKENS), 1e-4)


def drawn_by_full_passes(logits, prompt, count, seed):
    text = np.zeros_like(TOKENS)
    text[0, : len(prompt)] = prompt
    for at in range(len(prompt), len(prompt) + count):
        text[0, at] = picked(np.asarray(logits(text))[0, at - 1], seed, at - len(prompt))
    return text[0, len(prompt) : at + 1].tolist()


@pytest.mark.parametrize(
    "layer",
    [
        TransformerLM(**SIZES),
        RecurrentLM(GRU(6), 4, 4, 2),
        RecurrentLM(LSTM(6), 4, 4, 1),
        slow(RecurrentLM(NTM(6, 4, 2), 4, 4, 1)),
    ],
    ids=["transformer", "gru", "lstm", "ntm"],
)
def test_decoding_equals_the_full_pass_also_after_prompts_of_unequal_length(layer):
    decoder, logits = built(layer)
    assert_decodes_as_the_full_pass(decoder, logits)
    prompts = [[1], [2, 3, 0, 1, 2]]
    expected = [
        drawn_by_full_passes(logits, prompt, 6, seed) for seed, prompt in enumerate(prompts)
    ]
    assert generate(decoder, prompts, 6, Sampler()) == expected


@pytest.mark.slow
def test_a_translator_decodes_as_the_full_pass_and_ignores_padding(translator):
    decoder, logits = translator
    assert_decodes_as_the_full_pass(decoder, logits, SOURCE)
    assert_close(logits(SOURCE[1:, :2], TOKENS[1:]), np.asarray(logits(SOURCE, TOKENS))[1:], 1e-4)
    assert not np.allclose(logits(SOURCE[::-1], TOKENS), logits(SOURCE, TOKENS), atol=1e-2)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
@pytest.mark.slow
def test_a_wide_enough_beam_finds_the_best_of_all_sequences(translator, penalty):
    (decoder, logits), prompts, best = translator, [[1], [1, 3, 2]], []
    for source, prompt in zip(SOURCE, prompts, strict=True):
        texts = np.int32([prompt + list(rest) for rest in itertools.product(range(4), repeat=3)])
        padded = np.pad(texts, [(0, 0), (0, 6 - texts.shape[1])])  # So one program scores both.
        log_probs = np.asarray(jax.nn.log_softmax(logits(np.tile(source, (64, 1)), padded)))
        picked = np.take_along_axis(log_probs[:, : len(prompt) + 2], texts[:, 1:, None], 2)[
            :, -3:, 0
        ]
        scored = []
        for text, row in zip(texts[:, -3:].tolist(), picked, strict=True):
            end = [*text, 1].index(1)
            scored.append((row[: end + 1].sum() / min(3, end + 1) ** penalty, text[:end]))
        best.append(max(scored)[1])
    assert beam_search(decoder, prompts, 3, Beams(64, penalty, [1]), [SOURCE]) == best


def test_a_beam_of_one_is_greedy(translator):
    greedy = generate(translator[0], [[1], [2, 2]], 8, Sampler(temperature=0), [SOURCE])
    assert beam_search(translator[0], [[1], [2, 2]], 8, Beams(1), [SOURCE]) == greedy
