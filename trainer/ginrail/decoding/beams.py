"""Beam search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, NonNegative, check_fields
from ginrail.decoding.cached import rows_of
from ginrail.decoding.decoder import Decoder
from ginrail.decoding.placement import on_host


@dataclass(frozen=True)
class Beams:
    """The settings of `beam_search`.

    Args:
        width: how many continuations are kept.
        length_penalty: the winner has the highest log-probability over its length to this power.
        stop_tokens: tokens that end a continuation.
    """

    width: Count = 4
    length_penalty: NonNegative = 1.0
    stop_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_fields(self)


def beam_search(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    beams: Beams,
    source: Sequence[Any] = (),
) -> list[list[int]]:
    """The best continuation found for each prompt, without its stop token.

    Args:
        decoder, prompts, max_tokens, source: as in `generate`.
        beams: the search's settings.
    """
    if not all(0 < len(prompt) <= decoder.capacity + 1 - max_tokens for prompt in prompts):
        raise UsageError(
            f"Each prompt needs a token, and with {max_tokens} more must fit in the decoder's "
            f"{decoder.capacity}. Lower max_tokens, or raise the capacity."
        )
    searches = [_Search(max_tokens, beams) for _ in prompts]
    first_rows = beams.width * np.arange(len(prompts))
    copies = np.repeat(range(len(prompts)), beams.width)
    logits, cache = rows_of(decoder.prefill(prompts, *source), copies)
    while True:
        log_probs = on_host(jax.nn.log_softmax(logits)).reshape(len(prompts), beams.width, -1)
        parents = np.stack([s.advance(x) for s, x in zip(searches, log_probs, strict=True)])
        if all(search.is_done for search in searches):
            break
        cache = cache._replace(state=rows_of(cache.state, (first_rows[:, None] + parents).ravel()))
        logits, cache = decoder.step(cache, np.concatenate([search.tokens for search in searches]))
    return [max(search.finished, default=(0, []))[1] for search in searches]


class _Search:
    """The beams of one prompt."""

    def __init__(self, max_tokens: int, beams: Beams) -> None:
        self._max_tokens, self._beams = max_tokens, beams
        self.tokens = np.zeros(beams.width, np.int32)
        self._texts = np.zeros((beams.width, 0), np.int32)
        self._scores = np.where(np.arange(beams.width) == 0, 0.0, -np.inf)
        self.finished: list[tuple[float, list[int]]] = []
        self.is_done = max_tokens == 0

    def advance(self, log_probs: np.ndarray) -> np.ndarray:
        """Takes [beams, vocabulary], and returns the beam that each new one goes on from."""
        width, vocabulary = log_probs.shape
        if self.is_done:
            return np.arange(width)
        scores, length = self._scores[:, None] + log_probs, self._texts.shape[1] + 1
        divisor = length**self._beams.length_penalty
        threshold = np.partition(scores, -width, None)[-width]
        for stop in self._beams.stop_tokens:
            ended = np.flatnonzero(scores[:, stop] >= threshold)
            self.finished += [(scores[i, stop] / divisor, self._texts[i].tolist()) for i in ended]
            scores[:, stop] = -np.inf
        parents, tokens = np.divmod(np.argpartition(scores, -width, None)[-width:], vocabulary)
        self._scores, self.tokens = scores[parents, tokens], tokens.astype(np.int32)
        self._texts = np.column_stack([self._texts[parents], tokens])
        if length == self._max_tokens:
            self.finished += zip(self._scores / divisor, self._texts.tolist(), strict=True)
        # Scores only fall, so this is the most that an unfinished beam can still reach.
        hope = self._scores.max() / self._max_tokens**self._beams.length_penalty
        best = max((score for score, _ in self.finished), default=-np.inf)
        self.is_done = length == self._max_tokens or best >= hope
        return parents
