"""Conversations as sequences of tokens, with the assistant's marked."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.data.preparation.chats.parts import Conversation, without_loss
from ginrail.data.tokenizers import Vocabulary, special_tokens_of
from ginrail.data.tokenizers.chat import ChatFormat
from ginrail.data.tokenizers.templates import DEFAULT, render

# Texts as they are, with an end token after each reply.
_PLAIN = (
    "{% for x in messages %}{{ x.content }}{{ eos_token if x.role == 'assistant' }}{% endfor %}"
)


def texts_in(values: tuple[str, ...]) -> list[str]:
    """For a tokenizer to learn from. One that learns has the default template."""
    return [render(DEFAULT, **x, eos_token="") for x in _conversations_in(values[0])]


def format_of(vocabulary: Vocabulary, is_plain: bool) -> ChatFormat:
    start = "" if special_tokens_of(vocabulary).start is None else "{{ bos_token }}"
    return ChatFormat(vocabulary, start + _PLAIN if is_plain else None)


@dataclass(frozen=True)
class Encode:
    """Its arrays have a row for each sequence, and 'sequences' counts those of each record. A
    lenient reading has one for each, and no such array."""

    limit: int
    dtype: np.dtype
    unknown: int
    is_lenient: bool
    is_plain: bool
    owner: str

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        chat = format_of(vocabulary, self.is_plain)
        return self._arrays(chat, [self._examples(chat, json.loads(text)) for (text,) in records])

    def _arrays(self, chat: ChatFormat, examples: list[list[Conversation]]) -> dict[str, Any]:
        limit = self.limit
        scored = [self._scored(chat, x) for some in examples for x in some]
        tokens = [np.array(ids[:limit], self.dtype) for ids, _ in scored]
        counts = np.array(list(map(len, examples)), np.int32)
        return ({} if self.is_lenient else {"sequences": counts}) | {
            "tokens": np.concatenate(tokens),
            "mask": np.concatenate([mask[:limit] for _, mask in scored]),
            "lengths": np.array([[len(x)] for x in tokens], np.int32),
            "uncut": np.array([len(ids) for ids, _ in scored], np.int32),
            "is_cut": np.array([mask[limit:].any() for _, mask in scored]),
            "is_scored": np.array([mask[1:limit].any() for _, mask in scored]),
            "highest": np.array([max(ids[:limit], default=0) for ids, _ in scored], self.dtype),
            "unknown": np.array([ids[:limit].count(self.unknown) for ids, _ in scored], np.int32),
        }

    def _scored(self, chat: ChatFormat, conversation: Conversation) -> tuple[Any, Any]:
        return chat.scored(limit=self.limit, **conversation)

    def _examples(self, chat: ChatFormat, conversation: Conversation) -> list[Conversation]:
        if not chat.is_default and not self.is_lenient:
            return without_loss(conversation, chat.render, self.owner)
        if not (chat.is_default and self.is_lenient):  # The default template writes every part.
            return [conversation]
        keys = "role", "content", "weight"
        return [{"messages": [{k: x[k] for k in keys if k in x} for x in conversation["messages"]]}]


@dataclass(frozen=True)
class EncodePairs(Encode):
    """'mask' marks the tokens of the chosen replies, and 'rejected' those of the others. The limit
    is for all of a record's sequences together."""

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        chat = format_of(vocabulary, self.is_plain)
        # The chosen come last, since a row's tokens are counted up to the end of its mask.
        sides = (x for (text,) in records for x in reversed(_conversations_in(text)))
        arrays = self._arrays(chat, [self._examples(chat, side) for side in sides])
        counts, lengths = arrays["sequences"].reshape(-1, 2), arrays["lengths"][:, 0]
        owners, side = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 2)
        is_rejected = np.repeat(side == 0, lengths)
        widths = np.bincount(owners, (lengths - 1) * arrays["is_scored"])
        return arrays | {
            "sequences": counts.sum(1, np.int32),
            "mask": arrays["mask"] & ~is_rejected,
            "rejected": arrays["mask"] & is_rejected,
            "is_cut": arrays["is_cut"] | (widths >= self.limit)[owners],
        }

    def _scored(self, chat: ChatFormat, conversation: Conversation) -> tuple[Any, Any]:
        """With what the template writes after the last end token, so that losses are TRL's. A row's
        input lacks a sequence's last token, which a reward model must read, so it is doubled."""
        tokens, mask = super()._scored(chat, conversation)
        if mask.any() and conversation["messages"][-1]["role"] == "assistant":
            mask[np.flatnonzero(mask)[-1] :] = True
        return [*tokens, *tokens[-1:]], np.append(mask, False)


def _conversations_in(text: str) -> list[Conversation]:
    """One, or for a preference the chosen and the rejected."""
    conversation = json.loads(text)
    if (rejected := conversation.pop("rejected", None)) is None:
        return [conversation]
    return [conversation, conversation | {"messages": rejected}]
