"""Continuing and scoring text with a language model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ginrail.base.errors import UsageError
from ginrail.core import Transformed, Variables, transform
from ginrail.core.log_probs import chunked_log_probs
from ginrail.data.datasets.questions import Answer
from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers import Vocabulary, chat_tokens, prompt_tokens, special_tokens_of
from ginrail.data.tokenizers.interface import around_documents
from ginrail.decoding import Decoder, Sampler, generate, stream
from ginrail.decoding.cached import padded_length
from ginrail.decoding.probing import Probe, is_shipped
from ginrail.generation.likelihood import Likelihoods, group_totals

# A text, or a conversation as [{'role': 'user', 'content': ...}, ...].
Prompt = str | Sequence[Mapping[str, Any]]

_LEAST_CAPACITY, _SCORED_AT_ONCE = 512, 1024


class LanguageModel:
    """It sees at most `context` tokens. New weights need no new compilation."""

    def __init__(
        self, model: Transformed, context: int, vocabulary: Callable[[], Vocabulary]
    ) -> None:
        self._model, self._context, self._vocabulary = model, context, vocabulary
        self._decoders: dict[int, Decoder] = {}
        score = functools.partial(chunked_log_probs, model.layer, chunk_size=_SCORED_AT_ONCE)
        self._score = jax.jit(transform(score, model.dtype).apply)

        def totals(batch: Batch) -> jax.Array:
            return group_totals(model.layer, batch, _SCORED_AT_ONCE, batch.target.size)

        self._totals = jax.jit(transform(totals, model.dtype).apply)

    def stream(
        self, variables: Variables, prompt: Prompt, max_tokens: int, sampler: Sampler
    ) -> Iterator[str]:
        vocabulary = self._vocabulary()
        if isinstance(prompt, str):
            tokens = prompt_tokens(vocabulary, prompt or "\n")
            return self.continued(variables, tokens, max_tokens, sampler)
        return self.continued(variables, chat_tokens(vocabulary, prompt), max_tokens, sampler, True)

    def continued(
        self,
        variables: Variables,
        tokens: list[int],
        max_tokens: int,
        sampler: Sampler,
        is_chat: bool = False,
    ) -> Iterator[str]:
        vocabulary = self._vocabulary()
        # Running text has no end tokens, unless its vocabulary puts them after documents.
        if is_chat or around_documents(vocabulary)[1]:
            ends = special_tokens_of(vocabulary).ends
            sampler = replace(sampler, stop_tokens=(*sampler.stop_tokens, *ends))
        drawn = stream(
            self._decoder(variables, [tokens], max_tokens), [tokens], max_tokens, sampler
        )
        return vocabulary.decode(token for _, token in drawn)

    def sample(
        self, variables: Variables, prompts: list[list[int]], max_tokens: int, sampler: Sampler
    ) -> list[list[int]]:
        return generate(self._decoder(variables, prompts, max_tokens), prompts, max_tokens, sampler)

    def log_probs(self, variables: Variables | None, texts: Sequence[str]) -> list[np.ndarray]:
        """With no variables, zeros."""
        if isinstance(texts, str):
            raise UsageError("Give a list of texts, even for one.")
        encoded = [np.array(prompt_tokens(self._vocabulary(), text), np.int32) for text in texts]
        if variables is None:
            return [np.zeros(len(tokens[1:]), np.float32) for tokens in encoded]
        return [self._in_windows(variables, tokens) for tokens in encoded]

    def likelihoods(
        self, variables: Variables, answers: Sequence[Answer], pack: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        def totals(batches: Iterator[Batch]) -> Iterator[np.ndarray]:
            return (np.asarray(self._totals(variables, jax.random.key(0), x)[0]) for x in batches)

        return Likelihoods(self._model, variables, self._context, pack, totals).of(answers)

    def _decoder(self, variables: Variables, prompts: list[list[int]], max_tokens: int) -> Decoder:
        if (longest := max(map(len, prompts))) > self._context:
            raise UsageError(
                f"The prompt has {longest:,} tokens, and the model reads at most "
                f"{self._context:,}. Shorten it."
            )
        # A token's cost grows with the size of the cache, and not with how much of it is filled.
        size = min(
            max(_LEAST_CAPACITY, 2 ** (longest + max_tokens - 1).bit_length()), self._context
        )
        if size not in self._decoders:
            # A user's model may take only the length that it was trained at.
            fits = is_shipped(self._model.layer) or Probe(self._model).takes(variables, size)
            self._decoders[size] = Decoder(self._model, variables, size if fits else self._context)
        self._decoders[size] = self._decoders[size].with_variables(variables)
        return self._decoders[size]

    def _in_windows(self, variables: Variables, tokens: np.ndarray) -> np.ndarray:
        """Past the context, windows overlap by half, so each token has at least half of it."""
        parts, done = [np.zeros(0, np.float32)], 0
        while done < len(tokens) - 1:
            first = max(0, done - self._context // 2)
            window = tokens[first : first + self._context + 1]
            count = len(window) - 1
            padded = np.pad(window, (0, min(padded_length(count), self._context) - count))[None]
            scores, _ = self._score(variables, jax.random.key(0), (padded[:, :-1],), padded[:, 1:])
            parts.append(np.asarray(scores)[0, done - first : count])
            done = first + count
        return np.concatenate(parts)
