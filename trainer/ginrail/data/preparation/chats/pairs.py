"""A preference in any of the usual layouts, as two conversations that begin alike."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.formats.records.tables import as_text
from ginrail.data.preparation.chats import messages as forms
from ginrail.data.preparation.chats.conversations import LISTS, PROMPT, PROMPTS, ChatFiles, Record
from ginrail.data.preparation.chats.parts import Conversation, Message, unscored

SIDES = "chosen", "rejected"
# How Anthropic's HH data begins each turn.
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant):[ ]?")


@dataclass
class PairFiles(ChatFiles):
    """A conversation's `messages` are the chosen ones, and it has the `rejected` beside them."""

    FEATURES = "prompt", *SIDES
    # However many pairs a prompt has, they are made of the same few replies.
    HAS_OPEN_QUESTIONS = False

    is_plain: bool = False

    def _conversation(self, where: str, columns: Mapping[str, Any]) -> Conversation:
        record = Record(where, columns, self.columns, self._left_out)
        asked, first, second = self._parts(record)
        rejected = self._side(copy.deepcopy(record), asked, second)["messages"]
        chosen = self._side(record, asked, first)
        self._require_read(record, chosen["messages"] + rejected)
        for name, messages in zip(SIDES, (chosen["messages"], rejected), strict=True):
            if not any(x["role"] == "assistant" and x["weight"] for x in messages):
                raise UsageError(f"{where}: '{name}' has no reply of the assistant. Add one.")
        return chosen | {"rejected": rejected}

    def _side(self, record: Record, asked: list[Message], reply: list[Message]) -> Conversation:
        """The prompt's own replies aren't compared, and a column may add to those."""
        marked = [x | {"weight": x.get("weight", 1)} for x in reply]
        found = self._around(record, copy.deepcopy(unscored(asked)) + marked)
        return found | {"messages": [{"weight": 0} | x for x in found["messages"]]}

    def _parts(self, record: Record) -> list[list[Message]]:
        """The prompt, which may be what both sides begin with, and the two replies."""
        given = [record.first(f"{name}_column", name) for name in SIDES]
        if None in given:
            raise UsageError(
                f"{record.where}: There is no preference among: {', '.join(record.names[:12])}. "
                "Give 'chosen' and 'rejected', or set Preferences.chosen_column and "
                "Preferences.rejected_column."
            )
        sides = [self._turns_in(record.where, "assistant", x) for x in given]
        are_whole = [bool(x) and x[0]["role"] in ("user", "system", "developer") for x in sides]
        if all(are_whole):
            if PROMPT in record.bound:  # It must then be a copy.
                record.unread["prompt"] = record.bound[PROMPT]
            starts = [list(map(repr, x[:-1])) for x in sides]
            shared = len(os.path.commonprefix(starts))  # noqa: RUF071
            return [sides[0][:shared], *(x[shared:] for x in sides)]
        if any(are_whole):
            raise UsageError(
                f"{record.where}: Only '{SIDES[are_whole.index(True)]}' begins with a prompt. Give "
                "both as replies, or both as whole conversations."
            )
        if (prompt := record.first(PROMPT, *LISTS, *PROMPTS)) is None:
            return self._continuations(record.where, given)
        asked = self._turns_in(record.where, "user", prompt)
        if asked and asked[-1]["role"] == "assistant" and forms.is_empty(asked[-1]):
            # A prompt in HH's form ends with 'Assistant:', and a reply begins with the space.
            asked.pop()
            for reply in (x[0] for x in sides if x):
                reply["content"] = reply["content"].removeprefix(" ")
        return [asked, *sides]

    def _turns_in(self, where: str, role: str, value: Any) -> list[Message]:
        value = forms.text_or_messages(where, value)
        if isinstance(value, list | dict):
            return forms.messages_in(where, value)
        before, *parts = _SPEAKER.split(text := as_text(where, role, value))
        if self.is_plain or before or parts[:1] != ["Human"]:
            return [{"role": role, "content": text}]
        turns = zip(parts[::2], parts[1::2], strict=True)
        return forms.messages_in(where, [{"role": who, "content": x} for who, x in turns])

    def _continuations(self, where: str, texts: list[Any]) -> list[list[Message]]:
        if not (self.is_plain and all(isinstance(x, str) for x in texts)):
            raise UsageError(
                f"{where}: The replies have no prompt. Set Preferences.prompt_column; or if each "
                "is a whole text that begins with it, Preferences.plain = True."
            )
        start = max(0, os.path.commonprefix(texts).rfind(" "))  # noqa: RUF071
        replies = ([{"role": "assistant", "content": x[start:]}] for x in texts)
        return [[{"role": "user", "content": texts[0][:start]}], *replies]
