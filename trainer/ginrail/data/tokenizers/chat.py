"""Conversations as tokens, and which of those are the assistant's."""

import datetime
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ginrail.data.tokenizers import templates
from ginrail.data.tokenizers.bundle import BundledVocabulary
from ginrail.data.tokenizers.interface import END, END_TEXT, Vocabulary
from ginrail.data.tokenizers.templates import MARKER, Messages


def chat_tokens(
    vocabulary: Vocabulary, messages: Messages, template: str | None = None
) -> list[int]:
    """The conversation, and then what prompts the assistant's reply."""
    chat, today = ChatFormat(vocabulary, template), datetime.datetime.now().strftime
    return chat.encode(chat.render(messages, add_generation_prompt=True, strftime_now=today))


class ChatFormat:
    """A vocabulary with a template: the one given, or else its own, or else the default."""

    def __init__(self, vocabulary: Vocabulary, template: str | None = None) -> None:
        self._vocabulary = vocabulary
        self._roles, ends = {"bos_token": "", "eos_token": END_TEXT}, [END_TEXT]
        if isinstance(vocabulary, BundledVocabulary):
            ids, self._roles = vocabulary.special_token_ids, vocabulary.roles
            ends = list(map(vocabulary.backend.text_of, ids.ends))
            usual = templates.named("default", has_start=ids.start is not None)
            template = template or vocabulary.chat_template or usual
        self.template = template or templates.DEFAULT
        self.is_default = self.template.endswith(templates.DEFAULT)
        self._end_of_turn = re.compile(rf"\s*?(?:{'|'.join(map(re.escape, ends))})")

    def render(self, messages: Messages, **variables: Any) -> str:
        return templates.render(self.template, messages, **self._roles, **variables)

    def encode(self, text: str) -> list[int]:
        """The template writes the start token itself, so none is added."""
        encode = self._vocabulary.encode
        if isinstance(self._vocabulary, BundledVocabulary):
            return encode(text)
        parts = (encode(part) if part else [] for part in text.split(END_TEXT))
        return [token for part in parts for token in (END, *part)][1:]

    def decode(self, tokens: Sequence[int]) -> str:
        """With its special tokens."""
        decode = self._vocabulary.decode
        if isinstance(self._vocabulary, BundledVocabulary):
            return "".join(decode(tokens))
        runs = itertools.groupby(tokens, lambda token: token == END)
        return "".join(END_TEXT if is_end else "".join(decode(run)) for is_end, run in runs)

    def scored(self, messages: Messages, limit: int, **variables: Any) -> tuple[Any, Any]:
        """All tokens, and which are the assistant's. Replies past the first that ends beyond
        `limit` tokens aren't looked for."""
        text = self.render(messages, **variables)
        tokens = self.encode(text)
        mask = np.zeros(len(tokens), bool)
        for span in self._replies(messages, text, variables):
            # A token that straddles the reply's start belongs to the reply.
            start, stop = (
                len(tokens) if edge == len(text) else _shared(self.encode(text[:edge]), tokens)
                for edge in span
            )
            mask[start:stop] = True
            if stop > limit:
                break
        return tokens, mask

    @functools.cached_property
    def ends_turns(self) -> bool:
        """Whether a reply is followed by a token that decoding stops at."""
        return bool(self._end_of_turn.match(templates.after_reply(self.template, **self._roles)))

    @functools.cached_property
    def _has_generation_prompt(self) -> bool:
        turns = [{"role": "user", "content": "Hello"}]
        return self.render(turns) != self.render(turns, add_generation_prompt=True)

    def _replies(self, messages: Messages, text: str, variables: Any) -> Iterator[tuple[int, int]]:
        """A reply lies where the text changes when it does. Comparing the texts of growing
        conversations wouldn't do, since some templates rewrite earlier turns."""
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            before, after = messages[:index], messages[index + 1 :]
            if message.get("tool_calls") and after:
                # Some templates write a result as part of its call.
                alone = self.render([*before, message], **variables)
                span = self._reply(before, [], alone, variables)
                if span and text.startswith(alone[: span[1]]):
                    yield span
                    continue
            if span := self._reply(before, after, text, variables):
                yield span

    def _reply(
        self, before: Messages, after: Messages, text: str, variables: Any
    ) -> tuple[int, int] | None:
        stand_in = {"role": "assistant", "content": MARKER}
        other = self.render([*before, stand_in, *after], **variables)
        if MARKER not in other:
            return None
        start = _shared(text, other)
        stop = len(text) - _shared(text[start:][::-1], other[start:][::-1])
        if before and self._has_generation_prompt:
            # What follows the prompt is the model's to write, such as an empty <think>.
            prompt = self.render(before, add_generation_prompt=True, **variables)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        end = self._end_of_turn.match(text, stop)
        return start, end.end() if end else stop


def _shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of their common start."""
    if b[: len(a)] == a:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
