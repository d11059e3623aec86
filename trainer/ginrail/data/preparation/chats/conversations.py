"""A record in any of the usual layouts as a list of messages, with none of it left unread."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ginrail.base.errors import UsageError
from ginrail.data.formats import tfds
from ginrail.data.formats.files import File
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Columns, TextRecord, as_text, value_in
from ginrail.data.preparation import cells
from ginrail.data.preparation.chats import messages as forms
from ginrail.data.preparation.chats import other_columns
from ginrail.data.preparation.chats.parts import REASONING, Conversation, Message, unscored
from ginrail.data.preparation.record_files import RecordFiles

MESSAGES, PROMPT, COMPLETION, CONTEXT, VERDICT = (
    f"{x}_column" for x in ("messages", "prompt", "completion", "context", "verdict")
)

# What is read where no column is bound, in order of choice.
LISTS = "messages", "conversations", "conversation"
PROMPTS = "prompt", "instruction", "question", "query", "input"
_COMPLETIONS = "completion", "output", "response", "answer"
_CONTEXTS = "input", "context"
_SYSTEMS = "system", "system_prompt", "system prompt", "system_message", "system message"
_TOOLS, _HISTORY = ("tools", "functions"), "history"
_USUAL = [*LISTS, *PROMPTS, *_COMPLETIONS, *_CONTEXTS, *_SYSTEMS, *_TOOLS, _HISTORY]
PROMPT_COLUMNS = *LISTS, *PROMPTS, "text"
# The sets of columns that hold a conversation.
LAYOUTS = [*({x} for x in LISTS), *map(set, itertools.product(PROMPTS, _COMPLETIONS))]


class Record:
    """Its columns, each of which is `unread` until it is taken."""

    def __init__(
        self, where: str, columns: Mapping[str, Any], named: Columns, left_out: set[str]
    ) -> None:
        self.where, self.names = where, list(columns)
        self.bound = {
            key.partition(".")[2]: value_in(where, columns, key, name)
            for key, name in named.items()
        }
        tops = {str(name).strip().lower().partition(".")[0] for name in named.values()}
        self.taken = left_out | tops
        plain = {name.strip().lower(): x for name, x in columns.items() if x is not None}
        self.unread = {name: x for name, x in plain.items() if name not in self.taken}

    def first(self, binding: str, *usual: str) -> Any:
        """Takes the column that is bound, or else the first of the `usual` ones that it has."""
        if binding in self.bound:
            return self.bound[binding]
        return next((self.unread.pop(name) for name in usual if name in self.unread), None)

    def every(self, *names: str) -> list[Any]:
        """Takes all of these that aren't blank."""
        found = (self.first(name, name) for name in names)
        return [x for x in found if x not in (None, []) and str(x).strip()]


@dataclass
class ChatFiles(RecordFiles):
    """Gives each conversation as one text, in JSON. Its `columns` are those that were bound."""

    FEATURES: ClassVar[tuple[str, ...]] = "prompt", "completion"

    leave_out: tuple[str, ...] = ()
    is_lenient: bool = False

    def in_file(self, file: File) -> Iterator[TextRecord]:
        usual = [*_USUAL, *self.FEATURES]
        found = tables.records(
            file, self.columns, self.reader, usual, every_column=True, keeps_nulls=self.is_lenient
        )
        return itertools.starmap(self._as_text, found)

    def in_tfds(self, dataset: tfds.Dataset, split: Any) -> Iterator[TextRecord]:
        # TFDS gives a record's features only by name.
        columns = {f"{self.reader.owner}.{x}_column": x for x in self.FEATURES} | dict(self.columns)
        for where, values in dataset.rows(split, columns):
            yield self._as_text(where, dict(zip(map(str, columns.values()), values, strict=True)))

    def _as_text(self, where: str, columns: Mapping[str, Any]) -> TextRecord:
        conversation = self._conversation(where, columns)
        for message in [*conversation["messages"], *conversation.get("rejected", ())]:
            message["content"] = self.reader.tidied(message["content"])
        text = json.dumps(conversation, ensure_ascii=False, default=str)
        return TextRecord(where, (text.encode(errors="replace").decode(),))

    def _conversation(self, where: str, columns: Mapping[str, Any]) -> Conversation:
        """Its `messages`, and the `tools` that it offers."""
        record = Record(where, columns, self.columns, self._left_out)
        if "chosen" in record.taken:
            record.unread.pop("rejected", None)
        if self.is_lenient:
            return self._leniently(record)
        other_columns.require_no_preference(where, record.unread)
        conversation = self._around(record, self._turns(record))
        self._require_read(record, conversation["messages"])
        return conversation

    @property
    def _left_out(self) -> set[str]:
        return {name.strip().lower() for name in self.leave_out}

    def _around(self, record: Record, messages: list[Message]) -> Conversation:
        """The turns with what the other columns add to them."""
        where, left_out = record.where, self._left_out
        _add_setting(record, messages)
        for key in forms.REASONING_KEYS:
            for text in record.every(key) if messages and key not in messages[-1] else ():
                messages[-1][key] = "" if str(text) in messages[-1]["content"] else text
        messages = [forms.standard(where, x) for x in messages]
        messages = forms.without(messages, left_out) if left_out else messages
        if VERDICT in record.bound and other_columns.is_bad(record.first(VERDICT)):
            messages = unscored(messages)
        tools = _tools_of(record)
        offered = {"tools": tools} if tools and "tools" not in left_out else {}
        return {"messages": messages} | offered

    def _turns(self, record: Record) -> list[Message]:
        if not record.bound.keys() & {PROMPT, COMPLETION} and (
            (listed := record.first(MESSAGES, *LISTS)) is not None
        ):
            return forms.messages_in(record.where, listed)
        prompt = record.first(PROMPT, *PROMPTS)
        completion = record.first(COMPLETION, *_COMPLETIONS)
        if prompt is None or completion is None:
            raise UsageError(
                f"{record.where}: There is no conversation among: {', '.join(record.names[:12])}. "
                "Give 'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and "
                f"'output'; or set Chat.{MESSAGES}, or Chat.{PROMPT} and Chat.{COMPLETION}."
            )
        if not self.is_lenient:
            prompt = forms.text_or_messages(record.where, prompt)
            if isinstance(prompt, list):  # Otherwise a reply in JSON is what was asked for.
                completion = forms.text_or_messages(record.where, completion)
        # A prompt that is a conversation has replies of its own, which aren't to be learnt.
        asked = unscored(forms.turns_in(record.where, "user", prompt))
        return asked + forms.turns_in(record.where, "assistant", completion)

    def _leniently(self, record: Record) -> Conversation:
        """As stored runs of older formats read it."""
        has_prompt = PROMPT in record.bound or "prompt" in record.unread
        has_list = not self.columns and record.unread.keys() & LISTS[:2]
        record.unread.pop(LISTS[2], None)
        messages = self._turns(record)
        is_plain = not (has_prompt or has_list or MESSAGES in record.bound)
        if is_plain and (more := record.first("", *_CONTEXTS)):
            messages[0]["content"] += f"\n\n{as_text(record.where, 'input', more)}"
        if record.unread.get("system") and not any(x["role"] == "system" for x in messages):
            messages = forms.turns_in(record.where, "system", record.unread["system"]) + messages
        tools = cells.from_json(record.unread.get("tools"))
        return {"messages": messages} | ({"tools": tools} if tools and type(tools) is list else {})

    def _require_read(self, record: Record, messages: list[Message]) -> None:
        owner = self.reader.owner
        read = [x[key] for x in messages for key in ("content", REASONING) if key in x]
        if name := other_columns.first_with_content(record.unread, read):
            raise UsageError(
                f"{record.where}: The column '{name}' would never reach the model. To add it to "
                f"the prompt, set {owner}.{CONTEXT} = '{name}'. Otherwise add '{name}' to "
                f"{owner}.leave_out."
            )
        for message in messages:
            others = {key: message.pop(key) for key in list(message) if key not in forms.KEYS}
            other_columns.require_no_preference(record.where, others)
            if message.get("weight", 1) not in (0, 1):
                raise UsageError(
                    f"{record.where}: A message's 'weight' is {message['weight']!r}. Make it 0 or "
                    f"1, or add 'weight' to {owner}.leave_out."
                )
            if name := other_columns.first_with_content(others, read):
                raise UsageError(
                    f"{record.where}: A message's '{name}' would never reach the model. Move it "
                    f"into the message's 'content', or add '{name}' to {owner}.leave_out."
                )


def prompt_in(where: str, columns: Mapping[str, Any], named: Columns) -> tuple[Conversation, bool]:
    """What there is to reply to, and whether it is more than one bare text."""
    record = Record(where, columns, named, set())
    listed = None if PROMPT in record.bound else record.first(MESSAGES, *LISTS)
    given = record.first(PROMPT, *PROMPT_COLUMNS) if listed is None else listed
    given = forms.text_or_messages(where, given)
    if given is None:
        raise UsageError(
            f"{where}: There is no prompt among: {', '.join(record.names[:12])}. Give a text in "
            "'prompt', or a chat in 'messages'."
        )
    is_text = listed is None and not isinstance(given, list)
    messages = forms.turns_in(where, "user", given) if is_text else forms.messages_in(where, given)
    _add_setting(record, messages)
    messages, tools = [forms.standard(where, x) for x in messages], _tools_of(record)
    # A chat that was written for training ends in the reply that is now the model's to give.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError(f"{where}: The chat has nothing to reply to. Add a user's turn.")
    is_chat = not is_text or len(messages) > 1 or bool(tools)
    return {"messages": messages} | ({"tools": tools} if tools else {}), is_chat


def _add_setting(record: Record, messages: list[Message]) -> None:
    """The context, the earlier turns and the system's, from columns of their own."""
    for text in record.every(*_CONTEXTS, CONTEXT):
        _add(record, "user", messages, text)
    earlier = [x for value in record.every(_HISTORY) for x in forms.history_in(record.where, value)]
    start = sum(x["role"] == "system" for x in messages[:1])
    if earlier != messages[start : start + len(earlier)]:
        messages[start:start] = earlier
    for text in record.every(*_SYSTEMS):
        _add(record, "system", messages, text)


def _tools_of(record: Record) -> list[Message]:
    return [x for value in record.every(*_TOOLS) for x in forms.tools_in(record.where, value)]


def _add(record: Record, role: str, messages: list[Message], value: Any) -> None:
    """To the first turn of that role, after a blank line, unless it is there already."""
    texts = value if isinstance(value, list) else [value]
    for text in (x.get("content", x) if isinstance(x, dict) else x for x in texts):
        text = as_text(record.where, "context" if role == "user" else role, text)
        turn = next((x for x in messages if x["role"] == role), None)
        if turn is None:
            messages.insert(0, {"role": role, "content": text})
        elif text.strip() != turn["content"].strip() and not (
            other_columns.is_prose(text) and text.strip() in turn["content"]
        ):
            turn["content"] += f"\n\n{text}"
