"""Prompts to reply to: texts, chats, and records in the layouts that `Chat` reads."""

import datetime
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.formats import files
from ginrail.data.formats.files import File
from ginrail.data.formats.records import tables
from ginrail.data.formats.text_files import TextReader
from ginrail.data.preparation.chats.conversations import PROMPT_COLUMNS, prompt_in
from ginrail.data.preparation.chats.parts import Conversation, as_prompt
from ginrail.data.tokenizers import Vocabulary, prompt_tokens
from ginrail.data.tokenizers.chat import ChatFormat

# A text, a chat as [{'role': 'user', 'content': ...}, ...], or a record with either.
Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
Prompts = Sequence["Prompt | Request"]


@dataclass(frozen=True)
class Request:
    where: str
    record: Mapping[str, Any]
    conversation: Conversation
    # If not, the conversation is one text, to be continued as it is.
    is_chat: bool

    @classmethod
    def of(cls, prompt: Any, where: str, tools: Sequence[Any] = ()) -> "Request":
        """It is offered these `tools` if it has none."""
        if isinstance(prompt, str):
            turns = [{"role": "user", "content": tables.as_text(where, "prompt", prompt)}]
            prompt = cls(where, {"prompt": prompt}, {"messages": turns}, False)
        if isinstance(prompt, list | tuple):
            prompt = record = {"messages": list(prompt)}
            # Bare turns are taken as they are, since a template may have roles of its own.
            if record["messages"] and all(map(_is_bare, record["messages"])):
                prompt = cls(where, record, record, True)
        if isinstance(prompt, Mapping):
            prompt = cls(where, prompt, *prompt_in(where, prompt, {}))
        if not isinstance(prompt, Request):
            raise UsageError(f"{where} is {str(prompt)[:40]}. Give a text, messages or a record.")
        if not tools:
            return prompt
        offered = {"tools": list(tools)} | prompt.conversation
        return replace(prompt, conversation=offered, is_chat=True)

    def tokens(self, vocabulary: Vocabulary, is_dated: bool = True) -> list[int]:
        """Unless it `is_dated`, a template isn't told the day, so that training repeats itself."""
        if not self.is_chat:
            # An empty text stands for the start of a line.
            return prompt_tokens(vocabulary, self.conversation["messages"][0]["content"] or "\n")
        chat = ChatFormat(vocabulary)
        today: dict[str, Any] = (
            {"strftime_now": datetime.datetime.now().strftime} if is_dated else {}
        )
        render = functools.partial(chat.render, add_generation_prompt=True, **today)
        try:
            spelt = self.conversation if chat.is_default else as_prompt(self.conversation, render)
            return chat.encode(render(**spelt))
        except UsageError as error:
            raise UsageError(f"{self.where}: {error}") from None


def is_one(prompt: Any) -> bool:
    """Rather than a list of prompts."""
    if isinstance(prompt, str | Mapping):
        return True
    return len(prompt) > 0 and isinstance(prompt[0], Mapping) and "role" in prompt[0]


def requests_in(file: File, reader: TextReader) -> Iterator[Request]:
    """One for each record of a table, or else for each line that isn't blank."""
    ending = files.ending(file)
    if ending in tables.ENDINGS or (ending != "txt" and tables.starts_as_json(file, reader)):
        found = tables.records(file, {}, reader, PROMPT_COLUMNS, every_column=True)
        return (Request.of(record, where) for where, record in found)
    return (Request.of(line, f"{file}:{number}") for number, line in reader.filled_lines(file))


def _is_bare(message: Any) -> bool:
    is_turn = isinstance(message, Mapping) and message.keys() == {"role", "content"}
    return is_turn and isinstance(message["content"], str)
