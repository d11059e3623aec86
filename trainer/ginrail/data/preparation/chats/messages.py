"""Messages in any of the published forms, as transformers' templates expect them."""

import json
import re
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.formats.records.tables import as_text
from ginrail.data.preparation import cells
from ginrail.data.preparation.chats.parts import END_OF_REASONING, KINDS, REASONING, Message

# All that a template is asked to write, or that only ties a result to its call.
KEYS = {"role", "content", "weight", "name", "tool_calls", "tool_call_id", REASONING}
REASONING_KEYS = REASONING, "reasoning", "thinking"

_ROLES = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant")
_ROLES |= dict.fromkeys(["observation", "function", "function_response"], "tool")
_CALLING_ROLES = "function_call", "tool_call"
_KNOWN_ROLES = "system", "developer", "user", "assistant", "tool", "ipython", *_CALLING_ROLES
# How a list of messages begins, even if it is cut short, or has no commas as NumPy prints it.
_START_OF_LIST = re.compile(
    r"""\s*\[\s*\{\s*(["'](content|value)["']:.*?)?"""
    r"""["'](role|from)["']:\s*["'](system|user|assistant|human|gpt)["']""",
    re.DOTALL,
)
_TEXT_AFTER_LIST = re.compile(r"\}\s*\]\s*\S")


def text_or_messages(where: str, value: Any) -> Any:
    """The messages that a table's cell spells out, as a list. Other texts stay, even in JSON."""
    found = cells.parsed(value)
    listed = [found] if isinstance(found, dict) else found
    if isinstance(listed, list) and listed and all(map(_is_message, listed)):
        return listed
    if (
        isinstance(found, str)
        and _START_OF_LIST.match(found)
        and not _TEXT_AFTER_LIST.search(found)
    ):
        raise UsageError(
            f"{where}: The messages {found[:40]!r} aren't valid JSON. They may be cut short, or "
            "lack the commas between them. Save the data as JSON Lines or Parquet."
        )
    return value


def turns_in(where: str, role: str, value: Any) -> list[Message]:
    """A list of messages, or one text of that role."""
    if isinstance(value, list):
        return messages_in(where, value)
    return [{"role": role, "content": as_text(where, role, value)}]


def messages_in(where: str, value: Any) -> list[Message]:
    listed = cells.parsed(value)
    if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
        raise UsageError(
            f"{where}: The conversation is {str(value)[:40]!r}. Give a list, in JSON, of messages "
            "with a 'role' and a 'content'."
        )
    return [_message(where, {k: x for k, x in item.items() if x is not None}) for item in listed]


def history_in(where: str, value: Any) -> list[Message]:
    """Earlier turns, as pairs of a prompt and its reply, or as messages."""
    listed = cells.parsed(value)
    if isinstance(listed, list) and all(isinstance(x, list) and len(x) == 2 for x in listed):
        listed = [
            {"role": role, "content": text}
            for pair in listed
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return messages_in(where, listed)


def standard(where: str, message: Message) -> Message:
    """With its calls in `tool_calls`, their arguments as objects, and one name for reasoning."""
    message = dict(message)
    calls = [x for key in ("tool_calls", "function_call") for x in _listed(message.pop(key, []))]
    if message["role"] in _CALLING_ROLES:
        thought, end, rest = message["content"].rpartition(END_OF_REASONING)
        calls += _listed(rest)
        message |= {"role": "assistant", "content": thought + end}
    if calls:
        message["tool_calls"] = [_call(where, call) for call in calls]
    thoughts = [as_text(where, key, message.pop(key)) for key in REASONING_KEYS if key in message]
    if thought := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message[REASONING] = thought
    if any(message.pop(key, True) is False for key in ("train", "training", "loss")):
        message["weight"] = 0
    if "name" in message:
        message["name"] = as_text(where, "name", message["name"])
    return message


def without(messages: list[Message], names: set[str]) -> list[Message]:
    """`names` are keys of messages, 'reasoning', or the kinds of turns."""
    keys = (names | {REASONING} if "reasoning" in names else names) - {"role", "content"}
    remaining = []
    for given in messages:
        message = {key: x for key, x in given.items() if key.lower() not in keys}
        if "reasoning" in names and message["role"] == "assistant":
            _, end, rest = message["content"].rpartition(END_OF_REASONING)
            message["content"] = rest.lstrip() if end else rest
        # What remains of a call mustn't be taught as an empty reply.
        if KINDS.get(message["role"]) not in names and (message == given or not is_empty(message)):
            remaining.append(message)
    return remaining


def tools_in(where: str, value: Any) -> list[Message]:
    tools = _listed(cells.parsed(value))
    if not all(isinstance(x, dict) and isinstance(x.get("function", x), dict) for x in tools):
        raise UsageError(
            f"{where}: The tools are {str(value)[:40]!r}. Give a list, in JSON, of their schemas."
        )
    return tools


def is_empty(message: Message) -> bool:
    """A call to a tool needs no text, and neither does a system turn or a tool's result."""
    needs_text = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return needs_text and not message["content"].strip()


def _is_message(item: Any) -> bool:
    keys = item.keys() if isinstance(item, dict) else set()
    return bool(
        keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"}
    )


def _message(where: str, item: Message) -> Message:
    written = str(item.pop("role", None) or item.pop("from", ""))
    role = _ROLES.get(written.strip().lower(), written.strip().lower())
    if role not in _KNOWN_ROLES:
        raise UsageError(
            f"{where}: The role is '{written[:40]}'. Use system, user, assistant or tool."
        )
    has_more = item.keys() & {"tool_calls", "function_call", *REASONING_KEYS}
    content = item.pop("content", item.pop("value", "" if has_more else None))
    if isinstance(content, list) and all(map(_is_text, content)):
        if thoughts := [str(x["thinking"]) for x in content if x.get("thinking")]:
            item["thinking"] = "".join([*thoughts, item.get("thinking", "")])
        content = "".join(str(part.get("text") or "") for part in content)
    elif isinstance(content, list | dict) and role in ("tool", *_CALLING_ROLES):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        part = next(x for x in content if not _is_text(x))
        raise UsageError(
            f"{where}: A message has the part {str(part)[:60]}. Only text is read, with calls of "
            "tools in 'tool_calls'. Convert it, or remove it."
        )
    return {**item, "role": role, "content": as_text(where, "content", content)}


def _is_text(part: Any) -> bool:
    texts = {"text", "thinking"}
    kinds = (*texts, "input_text", "output_text", None)
    return isinstance(part, dict) and bool(part.keys() & texts) and part.get("type") in kinds


def _call(where: str, value: Any) -> Message:
    call = cells.from_json(value)
    function = cells.from_json(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UsageError(
            f"{where}: The call of a tool is {str(value)[:40]!r}. Give it, in JSON, a 'name' and "
            "'arguments'."
        )
    rest = {key: x for key, x in function.items() if key not in ("name", "id", "type")}
    given = next((rest[x] for x in ("arguments", "parameters", "args") if x in rest), rest) or {}
    arguments = cells.from_json(given)
    if not isinstance(arguments, dict):  # Such as code for an interpreter.
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    number = {"id": call["id"]} if call.get("id") else {}
    function = {"name": str(function["name"]), "arguments": arguments}
    return number | {"type": "function", "function": function}


def _listed(value: Any) -> list[Any]:
    found = cells.from_json(value)
    return (
        list(map(cells.from_json, found)) if isinstance(found, list) else [found] if found else []
    )
