"""Drawing continuations of prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.decoding.decoder import Decoder
from ginrail.errors import UsageError
from ginrail.ranges import Count, Fraction, Natural, NonNegative, check_fields


@dataclass(frozen=True)
class Sampler:
    """How to pick a token. Temperature 0 takes the likeliest. Prompt i uses the seed `seed + i`."""

    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Fraction = 1.0
    seed: Natural = 0
    stop_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_fields(self)

    def pick(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        best = np.argsort(-logits, kind="stable")[: self.top_k]
        mass = np.exp((logits[best].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = mass[np.searchsorted(mass, self.top_p * mass[-1])]
        return int(best[np.searchsorted(mass, rng.random() * kept)])


def stream(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any] = (),
) -> Iterator[tuple[int, int]]:
    """Yields (the prompt's index, a new token) as they are drawn. A stop token isn't yielded.

    Past the decoder's capacity, it starts again from the latter half of what it has seen.
    """
    if not all(len(prompt) for prompt in prompts):
        raise UsageError("A prompt is empty. Give each at least one token to go on from.")
    texts = [list(prompt) for prompt in prompts]
    rngs = [np.random.default_rng(sampler.seed + row) for row in range(len(texts))]
    unfinished = set(range(len(texts)) if max_tokens > 0 else ())
    # No row is padded: each reads its prompt, then its own draws, from position 0 in step.
    cache, first, position = decoder.start(len(texts), *source), 0, 0
    while unfinished:
        if position - first == decoder.capacity:
            first = position = position - decoder.capacity // 2
            cache = decoder.start(len(texts), *source)
        tokens = np.array([text[min(position, len(text) - 1)] for text in texts], np.int32)
        logits, cache = decoder.step(cache, tokens)
        position += 1
        for row in sorted(row for row in unfinished if len(texts[row]) == position):
            token = sampler.pick(np.asarray(logits)[row], rngs[row])
            texts[row].append(token)
            if token not in sampler.stop_tokens:
                yield row, token
            if token in sampler.stop_tokens or len(texts[row]) == len(prompts[row]) + max_tokens:
                unfinished.remove(row)


def generate(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampler: Sampler,
    source: Sequence[Any] = (),
) -> list[list[int]]:
    """The continuation of each prompt."""
    continuations: list[list[int]] = [[] for _ in prompts]
    for row, token in stream(decoder, prompts, max_tokens, sampler, source):
        continuations[row].append(token)
    return continuations
