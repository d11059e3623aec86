"""Drawing continuations of prompts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Fraction, Natural, NonNegative, Positive, check_fields
from ginrail.decoding.decoder import Decoder
from ginrail.decoding.drawing import MOST_AT_ONCE, Rows, Rule, draw
from ginrail.decoding.placement import on_host


@dataclass(frozen=True)
class Sampler:
    """How to pick each token.

    Args:
        temperature: divides the logits. 0 takes the likeliest token.
        top_k: keeps only so many of the likeliest tokens.
        top_p: keeps, of those, the fewest that have this share of the probability.
        seed: prompt i uses the seed `seed + i`.
        stop_tokens: tokens that end a continuation.
        repetition_penalty: before all else, divides the positive logits of the tokens that the
            prompt or its continuation has, and multiplies their negative ones, as in transformers.
    """

    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Fraction = 1.0
    seed: Natural = 0
    stop_tokens: Sequence[int] = ()
    repetition_penalty: Positive = 1.0

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Completion:
    """What was drawn after a prompt.

    Args:
        tokens: without the stop token.
        stop_token: the one that ended it, or None if it was cut short at `max_tokens`.
    """

    tokens: list[int]
    stop_token: int | None = None


def stream(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any] = (),
) -> Iterator[tuple[int, int]]:
    """Yields (the prompt's index, a new token) as they are drawn. A stop token isn't yielded.

    Of a prompt it reads the end that fits. Past the decoder's capacity, it starts again from
    the latter half of what it has seen.

    Args:
        decoder, prompts, max_tokens, sampler, source: as in `generate`.
    """
    drawn = _drawn(decoder, prompts, max_tokens, sampler, source, None, at_once=1)
    return ((row, token) for row, token in drawn if token not in sampler.stop_tokens)


def generate(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any] = (),
) -> list[list[int]]:
    """The sampled continuation of each prompt, without its stop token.

    Args:
        decoder: a `Decoder` of the model.
        prompts: lists of tokens, of any lengths from 1.
        max_tokens: the most to add to each.
        sampler: how to pick them.
        source: for a model that reads one, its arrays, with a row for each prompt.
    """
    return [x.tokens for x in complete(decoder, prompts, max_tokens, sampler, source)]


def complete(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any] = (),
    numbers: Sequence[int] | None = None,
) -> list[Completion]:
    """As `generate`, with how each continuation ended.

    Args:
        decoder, prompts, max_tokens, sampler, source: as in `generate`.
        numbers: what each prompt adds to the seed. By default its index.
    """
    texts: list[list[int]] = [[] for _ in prompts]
    for row, token in _drawn(decoder, prompts, max_tokens, sampler, source, numbers, MOST_AT_ONCE):
        texts[row].append(token)
    return [
        Completion(x[:-1], x[-1]) if x and x[-1] in sampler.stop_tokens else Completion(x)
        for x in texts
    ]


def _drawn(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any],
    numbers: Sequence[int] | None,
    at_once: int,
) -> Iterator[tuple[int, int]]:
    """With the stop tokens. The devices draw up to `at_once` for each row in a call."""
    if not all(len(prompt) for prompt in prompts):
        raise UsageError("A prompt is empty. Give each at least one token.")
    texts, rule = [list(prompt) for prompt in prompts], _rule_of(sampler)
    seeds = [sampler.seed + int(n) for n in (range(len(texts)) if numbers is None else numbers)]
    firsts = [max(0, len(text) - decoder.capacity) for text in texts]
    has_ended, count, cache = np.zeros(len(texts), bool), 0, None
    while count < max_tokens and not has_ended.all():
        # A row that has ended is fed too, and may be the one that has no more room.
        if cache is None or cache.length == decoder.room:
            for row, text in enumerate(texts):
                if has_ended[row]:
                    firsts[row] = len(text) - 1
                elif len(text) - firsts[row] > decoder.capacity:
                    firsts[row] = len(text) - 1 - decoder.capacity // 2
            seen = [text[first:] for text, first in zip(texts, firsts, strict=True)]
            logits, cache = decoder.prefill(seen, *source)
            rows = draw(rule, _rows(rule, texts, seeds, count, has_ended, logits.shape[1]), logits)
            tokens = on_host(rows.token)[:, None]
        else:
            tokens, rows, cache = decoder.draw(cache, rule, rows, min(at_once, max_tokens - count))
        count += tokens.shape[1]
        for column, row in itertools.product(tokens.T.tolist(), range(len(texts))):
            if not has_ended[row]:
                texts[row].append(column[row])
                has_ended[row] = column[row] in sampler.stop_tokens
                yield row, column[row]


def _rule_of(sampler: Sampler) -> Rule:
    def unless(value: float, idle: float) -> np.float32 | None:
        return None if value == idle else np.float32(max(value, 1e-30))

    return Rule(
        unless(sampler.temperature, 0),
        unless(sampler.top_p, 1),
        unless(sampler.repetition_penalty, 1),
        np.array(sampler.stop_tokens, np.int32),
        sampler.top_k,
    )


def _rows(
    rule: Rule,
    texts: list[list[int]],
    seeds: list[int],
    count: int,
    has_ended: np.ndarray,
    vocabulary: int,
) -> Rows:
    words = np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32)
    counts = np.full(len(texts), count, np.int32)
    seen = None
    if rule.penalty is not None:
        seen = np.stack([np.isin(np.arange(vocabulary), text) for text in texts])
    return Rows(words, counts, np.zeros_like(counts), has_ended.copy(), seen)
