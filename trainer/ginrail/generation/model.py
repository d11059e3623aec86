"""A model with its weights: what a trained one and a run's current one both can do."""

import abc
import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ginrail.base.errors import UsageError, first_line
from ginrail.base.ranges import Count, checked
from ginrail.core import Transformed, Variables, transform
from ginrail.core.log_probs import chunked_log_probs
from ginrail.data.interface import DataSpec
from ginrail.data.preparation.chats.prompts import Prompt, Prompts, Request, is_one
from ginrail.data.tokenizers import Vocabulary, prompt_tokens, special_tokens_of
from ginrail.data.tokenizers.interface import around_documents
from ginrail.decoding import Completion, Decoder, Sampler
from ginrail.decoding.cached import capacity_for, padded_length
from ginrail.decoding.probing import Probe, is_shipped
from ginrail.decoding.sampling import complete

SCORED_AT_ONCE = 1024
# So many batches of prompts are sorted by their length together.
_SORTED_BATCHES = 16

Tools = Sequence[Mapping[str, Any]]


class BoundModel(abc.ABC):
    """Its copies share what it compiles, so new weights need no new trace."""

    variables: Variables
    sampler = Sampler()
    _spec = DataSpec()

    def __init__(self, model: Transformed) -> None:
        self.transformed, self._apply, self._probe = model, jax.jit(model.apply), Probe(model)
        score = functools.partial(chunked_log_probs, model.layer, chunk_size=SCORED_AT_ONCE)
        self._score = jax.jit(transform(score, model.dtype).apply)
        self._weightless = functools.cache(functools.partial(Decoder, model, Variables({})))
        self._decoders: dict[int, Decoder] = {}

    @property
    @abc.abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @property
    @abc.abstractmethod
    def context(self) -> int: ...

    def predict(self, *inputs: Any) -> Any:
        """The model's output for a batch, in evaluation mode."""
        with self._active():
            output, _ = self._apply(self._local, jax.random.key(0), *map(np.asarray, inputs))
        return jax.device_get(output)

    def log_probs(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For each text, the natural log of the probability of each of its tokens but the first."""
        if isinstance(texts, str):
            raise UsageError("Give a list of texts, even for one.")
        context = self.context
        with self._active():
            encoded = (np.array(prompt_tokens(self.vocabulary, x), np.int32) for x in texts)
            return [self._in_windows(tokens, context) for tokens in encoded]

    def generate(
        self,
        prompt: Prompt | Prompts = "",
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        tools: Tools = (),
        batch_size: int = 32,
        output: str | os.PathLike[str] | None = None,
    ) -> Any:
        """The continuation of a text or the reply to a chat. For a list of those, a list.

        Args:
            prompt: a text; a list of messages, each with a `role` and a `content`; a record, as in
                a file for `ginrail sample --input`; or a list of any of these.
            max_tokens: the most to add to each.
            sampler: how to pick them. By default, the attribute `sampler`.
            tools: the JSON schemas of those that a chat is offered, unless its record has its own.
            batch_size: how many prompts are decoded at once.
            output: a new file, which gets JSON Lines as from `ginrail sample --output`.
        """
        prompts: Any = [prompt] if is_one(prompt) else prompt
        rows = self.replies(prompts, max_tokens, sampler, tools, batch_size)
        texts = [row["continuation"] for row in (written(rows, output) if output else rows)]
        return texts[0] if is_one(prompt) else texts

    def replies(
        self,
        prompts: Prompts,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        tools: Tools = (),
        batch_size: int = 32,
    ) -> Iterator[dict[str, Any]]:
        # Each prompt's record, in order, with its continuation, new_tokens and finish_reason.
        size = checked("batch_size", batch_size, Count)
        if isinstance(prompts, str | Mapping):
            raise UsageError("Give a list of prompts, even for one.")
        requests = [Request.of(x, f"Prompt {n + 1}", tools) for n, x in enumerate(prompts)]
        # All are read first, so that a mistake in the last wastes no work.
        tokens, numbers = list(map(self._tokens_of, requests)), self._numbers(len(requests))

        def answered(members: Sequence[int]) -> Iterator[tuple[int, Completion]]:
            for is_chat in (False, True):
                alike = [n for n in members if requests[n].is_chat == is_chat]
                alike.sort(key=lambda n: len(tokens[n]))
                for start in range(0, len(alike), size):
                    rows = alike[start : start + size]
                    # The last batch is filled up, so that it needn't be compiled.
                    filled = rows + rows[-1:] * (min(size, len(tokens)) - len(rows))
                    arguments = max_tokens, self._stopping(sampler, is_chat)
                    found = self._completions([(numbers[n], tokens[n]) for n in filled], *arguments)
                    yield from zip(rows, found, strict=False)

        def row_of(index: int, found: Completion) -> dict[str, Any]:
            return {
                **requests[index].record,
                "continuation": "".join(self.vocabulary.decode(found.tokens)),
                "new_tokens": len(found.tokens),
                "finish_reason": "length" if found.stop_token is None else "stop",
            }

        every, step = range(len(tokens)), size * _SORTED_BATCHES
        windows = (dict(answered(every[start : start + step])) for start in every[::step])
        return (row_of(index, window[index]) for window in windows for index in sorted(window))

    def sample(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, sampler: Sampler | None = None
    ) -> list[Completion]:
        """What follows each list of tokens, all in one batch. It stops only at the sampler's own
        `stop_tokens`, and by default draws from the model's very distribution. If each prompt
        stands several times in a row, it is read once."""
        tokens = [_fitting("A prompt", self.context, list(map(int, x))) for x in prompts]
        numbered = list(zip(self._numbers(len(tokens)), tokens, strict=True))
        return self._completions(numbered, max_tokens, sampler or Sampler()) if tokens else []

    def decoder(self, capacity: int) -> Decoder:
        known = self._decoders.get(capacity) or self._weightless(capacity)
        self._decoders[capacity] = known.with_variables(self.variables)
        return self._decoders[capacity]

    @property
    def _local(self) -> Variables:
        """The weights for a call that no other host joins."""
        return self.variables

    def _active(self) -> contextlib.AbstractContextManager[Any]:
        """The model's code is traced within it."""
        return contextlib.nullcontext()

    def _numbers(self, count: int) -> Sequence[int]:
        """What each of so many prompts adds to the seed."""
        return range(count)

    def _completions(
        self, numbered: Sequence[tuple[int, list[int]]], max_tokens: int, sampler: Sampler
    ) -> list[Completion]:
        numbers, prompts = zip(*numbered, strict=True)
        with self._active():
            decoder = self._decoder_for(max(map(len, prompts)) + max_tokens)
            return complete(decoder, prompts, max_tokens, sampler, numbers=numbers)

    def _decoder_for(self, length: int) -> Decoder:
        size = min(capacity_for(length), self.context)
        # A user's model may take only the length that it was trained at.
        fits = is_shipped(self.transformed.layer) or self._probe.takes(self.variables, size)
        return self.decoder(size if fits else self.context)

    def _tokens_of(self, request: Request) -> list[int]:
        return _fitting(request.where, self.context, request.tokens(self.vocabulary))

    def _stopping(self, sampler: Sampler | None, is_chat: bool) -> Sampler:
        sampler, vocabulary = sampler or self.sampler, self.vocabulary
        # Running text has no end tokens, unless its vocabulary puts them after documents.
        if not (is_chat or self._spec.is_plain or around_documents(vocabulary)[1]):
            return sampler
        ends = special_tokens_of(vocabulary).ends
        return replace(sampler, stop_tokens=(*sampler.stop_tokens, *ends))

    def _in_windows(self, tokens: np.ndarray, context: int) -> np.ndarray:
        """Past the context, windows overlap by half, so each token has at least half of it."""
        parts, done, key = [np.zeros(0, np.float32)], 0, jax.random.key(0)
        while done < len(tokens) - 1:
            first = max(0, done - context // 2)
            window = tokens[first : first + context + 1]
            count = len(window) - 1
            padded = np.pad(window, (0, min(padded_length(count), context) - count))[None]
            scores, _ = self._score(self._local, key, (padded[:, :-1],), padded[:, 1:])
            parts.append(np.asarray(scores)[0, done - first : count])
            done = first + count
        return np.concatenate(parts)


def _fitting(where: str, context: int, tokens: list[int]) -> list[int]:
    if len(tokens) > context:
        raise UsageError(
            f"{where} has {len(tokens):,} tokens, and the model reads at most {context:,}. "
            "Shorten it."
        )
    return tokens


def json_line(row: Mapping[str, Any]) -> str:
    """A table may have columns that JSON has no type for, such as dates."""
    return json.dumps(row, default=str)


def written(rows: Iterable[dict[str, Any]], path: Any) -> Iterator[dict[str, Any]]:
    """Each once it is in a new file of JSON Lines."""
    try:
        with Path(path).open("x", buffering=1) as file:
            for row in rows:
                print(json_line(row), file=file)
                yield row
    except OSError as error:
        raise UsageError(f"Can't write {path}: {first_line(error)}. Name a new file.") from None
