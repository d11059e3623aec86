"""Which parts of a conversation a template writes, and how to spell them so that it writes all.

A template drops in silence whatever it doesn't know. So each part gets a mark, and the marks are
looked for in the text.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ginrail.base.errors import UsageError

Message = dict[str, Any]
# A template's variables: `messages`, and perhaps `tools`.
Conversation = dict[str, Any]

REASONING, END_OF_REASONING = "reasoning_content", "</think>"

# What Chat.leave_out calls the turns of these roles.
KINDS = {"system": "system", "developer": "system", "tool": "tool_calls", "ipython": "tool_calls"}

# Digits pass unchanged through any escaping or change of case.
_MARK = "9731{:07}1379"
# Not one in Python's spelling of a dict, which is no JSON for a model to learn.
_MARKS = re.compile(r"9731(\d{7})1379(?!':)")


class Part(NamedTuple):
    # As in Chat.leave_out, but for 'text'.
    kind: str
    # The index of its message. Tools are offered before the first.
    turn: int
    description: str


def without_loss(
    conversation: Conversation, render: Callable[..., str], owner: str = "Chat"
) -> list[Conversation]:
    """What to train on, so that the model gets every part: the conversation, or where the template
    keeps only the latest reasoning, each of its turns."""
    losses, failures = [], []
    for spelt in _spellings(conversation):
        try:
            lost, examples = _lost_parts(spelt, render), [spelt]
            if any(part.kind == "reasoning" for part in lost):
                examples = list(_each_turn(spelt)) or examples
                lost = [
                    part
                    for example in examples
                    for part in _lost_parts(example, render)
                    if part.kind != "reasoning" or not _is_earlier_reply(part.turn, example)
                ]
        except UsageError as error:
            failures.append(error)
            continue
        if not lost:
            return examples
        losses.append(lost)
    if losses:
        raise _refusal(min(losses, key=len)[0], owner)
    kinds = sorted({KINDS[x["role"]] for x in conversation["messages"] if x["role"] in KINDS})
    hints = [f" If it knows no such turns, add '{x}' to {owner}.leave_out." for x in kinds[-1:]]
    raise UsageError("".join([str(failures[0]), *hints]))


def as_prompt(conversation: Conversation, render: Callable[..., str]) -> Conversation:
    """Spelt so that the template writes every part. It may forget earlier turns' reasoning."""
    tried, failures = [], []
    for spelt in _spellings(conversation):
        try:
            if not (lost := _lost_parts(spelt, render)):
                return spelt
            tried.append(([x for x in lost if x.kind != "reasoning"], len(lost), spelt))
        except UsageError as error:
            failures.append(error)
    if not tried:
        raise failures[0]
    lost, _, spelt = min(tried, key=lambda x: (len(x[0]), x[1]))
    if lost:
        raise UsageError(
            f"The chat template drops {lost[0].description}. Leave that out, or use a model whose "
            "template writes it."
        )
    return spelt


def unscored(messages: list[Message]) -> list[Message]:
    return [x | {"weight": 0} if x["role"] == "assistant" else x for x in messages]


def _lost_parts(conversation: Conversation, render: Callable[..., str]) -> list[Part]:
    parts: list[Part] = []

    def mark(part: Part) -> str:
        parts.append(part)
        return _MARK.format(len(parts) - 1)

    messages = [_marked(x, turn, mark) for turn, x in enumerate(conversation["messages"])]
    marked = conversation | {"messages": messages}
    if tools := conversation.get("tools"):
        offered = Part("tools", -1, "the tools that are offered")
        calls = (x for message in conversation["messages"] for x in message.get("tool_calls", ()))
        # Of such a tool there is nothing that its call doesn't say.
        bare = [{"name": call["function"]["name"]} for call in calls]
        marked["tools"] = [
            x
            if x.get("function", x) in bare
            else _with_function(x, _marked_tool, lambda: mark(offered))
            for x in tools
        ]
    found = set(map(int, _MARKS.findall(render(**marked))))
    return [part for number, part in enumerate(parts) if number not in found]


def _spellings(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation as it is, and then in the other ways that templates expect."""
    yield conversation
    useful = [respell for respell in _RESPELLINGS if respell(conversation) != conversation]
    for count in range(1, len(useful) + 1):
        for chosen in itertools.combinations(useful, count):
            other = conversation
            for respell in chosen:
                other = respell(other)
            yield other


def _each_turn(conversation: Conversation) -> Iterator[Conversation]:
    """Up to each reply, which alone is scored: what the model is given when it writes that one."""
    messages = conversation["messages"]
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            yield conversation | {"messages": [*unscored(messages[:turn]), message]}


def _is_earlier_reply(turn: int, conversation: Conversation) -> bool:
    *earlier, last = (x["role"] == "assistant" for x in conversation["messages"])
    return last and turn < len(earlier) and earlier[turn]


def _refusal(part: Part, owner: str) -> UsageError:
    leave_out = "" if part.kind == "text" else f", or add '{part.kind}' to {owner}.leave_out"
    return UsageError(
        f"The chat template drops {part.description}. Set PretrainedTokenizer.chat_template to "
        f"'chatml', 'default' or a Jinja file that writes it{leave_out}."
    )


def _marked(message: Message, turn: int, mark: Callable[[Part], str]) -> Message:
    def around(text: str, kind: str, what: str) -> str:
        """At both ends, since a template may cut a text."""
        part = Part(kind, turn, f"{what} (message {turn + 1})")
        return mark(part) + text + mark(part) if text.strip() else text

    role, marked = message["role"], dict(message)
    if text := message["content"]:
        thought, end, rest = text.rpartition(END_OF_REASONING)
        if role == "assistant" and end:
            before, start, thought = thought.rpartition("<think>")
            thought = before + start + around(thought, "reasoning", "the reasoning") + end
        else:
            thought, rest = "", text
        marked["content"] = thought + around(rest, KINDS.get(role, "text"), f"the {role}'s turn")
    for key in message.keys() & {REASONING, "thinking", "reasoning"}:
        marked[key] = around(message[key], "reasoning", "the reasoning")
    # A tool's name only says which call it answers.
    if KINDS.get(role) != "tool_calls" and "name" in message:
        marked["name"] = around(message["name"], "name", "the speaker's name")
    if calls := message.get("tool_calls"):
        called = Part("tool_calls", turn, f"the call of a tool (message {turn + 1})")
        marked["tool_calls"] = [
            _with_function(x, _marked_call, lambda: mark(called)) for x in calls
        ]
    return marked


def _with_function(item: Message, change: Callable[..., Message], *arguments: Any) -> Message:
    """A tool or a call may be its function, or hold it."""
    if "function" in item:
        return item | {"function": change(item["function"], *arguments)}
    return change(item, *arguments)


def _marked_tool(function: Message, mark: Callable[[], str]) -> Message:
    marked: Message = {
        key: f"{function[key]}{mark()}" for key in ("name", "description") if key in function
    }
    schema = function.get("parameters")
    if isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict) and known:
        more = {f"{mark()}_": {"type": "string", "description": ""}}
        marked["parameters"] = schema | {"properties": known | more}
    return function | marked


def _marked_call(function: Message, mark: Callable[[], str]) -> Message:
    arguments = function["arguments"]
    if arguments and arguments != "{}":
        arguments = arguments | {mark(): ""} if isinstance(arguments, dict) else arguments + mark()
    return {"name": function["name"] + mark(), "arguments": arguments}


def _in_messages(respell: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda chat: chat | {"messages": list(map(respell, chat["messages"]))}


def _role_as(old: str, new: str) -> Callable[[Message], Message]:
    return lambda message: message | {"role": new} if message["role"] == old else message


def _reasoning_as(name: str) -> Callable[[Message], Message]:
    return lambda message: {name if key == REASONING else key: x for key, x in message.items()}


def _arguments_as_json(message: Message) -> Message:
    def as_json(function: Message) -> Message:
        if isinstance(arguments := function["arguments"], str):
            return function
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}

    calls = [_with_function(call, as_json) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _call_without_text(message: Message) -> Message:
    is_bare = message.get("tool_calls") and not message["content"]
    return message | {"content": None} if is_bare else message


def _tools_in_full(conversation: Conversation) -> Conversation:
    """Even an empty list of tools selects a tokenizer's template for them."""
    tools = conversation.get("tools", [])
    if not tools and not any("tool_calls" in x for x in conversation["messages"]):
        return conversation
    full = [x if "function" in x else {"type": "function", "function": x} for x in tools]
    return conversation | {"tools": full}


_RESPELLINGS = [
    _in_messages(_role_as("developer", "system")),
    _in_messages(_role_as("ipython", "tool")),
    _in_messages(_reasoning_as("thinking")),
    _in_messages(_reasoning_as("reasoning")),
    _in_messages(_arguments_as_json),
    _in_messages(_call_without_text),
    _tools_in_full,
]
