"""A record in any of the usual layouts as a list of messages."""

import json
from collections.abc import Mapping
from typing import Any

from ginrail.data.formats.records.tables import Columns, as_text, value_in
from ginrail.errors import UsageError

MESSAGES, PROMPT, COMPLETION = (f"Chat.{x}_column" for x in ("messages", "prompt", "completion"))

# Those that are read where none is bound.
USUAL_COLUMNS = [
    *("messages", "conversations", "prompt", "completion", "response"),
    *("instruction", "input", "context", "output", "system", "tools"),
]
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = "system", "developer", "user", "assistant", "tool", "ipython"


def conversation_in(where: str, record: Mapping[str, Any], named: Columns) -> dict[str, Any]:
    """Its `messages`, and the `tools` that it offers. `named` are the columns that were bound."""
    plain = {name.strip().lower(): x for name, x in record.items() if x is not None}

    def first(binding: str, *usual: str) -> Any:
        if binding in named:
            return value_in(where, record, binding, named[binding])
        return next((plain[name] for name in usual if name in plain), None)

    listed = (
        first(MESSAGES, "messages", "conversations") if not named or MESSAGES in named else None
    )
    if listed is not None:
        messages = _messages(where, listed)
    else:
        prompt = first(PROMPT, "prompt", "instruction")
        completion = first(COMPLETION, "completion", "output", "response")
        if prompt is None or completion is None:
            raise UsageError(
                f"{where}: There is no conversation among: {', '.join(list(plain)[:12])}. Give "
                "'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and "
                f"'output'; or set {MESSAGES}, or {PROMPT} and {COMPLETION}."
            )
        is_alpaca = PROMPT not in named and "prompt" not in plain
        if is_alpaca and (more := as_text(where, "input", first("", "input", "context") or "")):
            prompt = f"{as_text(where, 'instruction', prompt)}\n\n{more}"
        # A prompt that is a conversation has replies of its own, which aren't to be learnt.
        messages = [
            {**x, "weight": 0} if x["role"] == "assistant" else x
            for x in _turns(where, "user", prompt)
        ]
        messages += _turns(where, "assistant", completion)
    if plain.get("system") and not any(x["role"] == "system" for x in messages):
        messages = _turns(where, "system", plain["system"]) + messages
    tools = _parsed(plain.get("tools"))
    return {"messages": messages} | ({"tools": tools} if isinstance(tools, list) and tools else {})


def is_empty(message: Mapping[str, Any]) -> bool:
    """A call to a tool needs no text, and neither does a system turn or a tool's result."""
    needs_text = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return needs_text and not message["content"].strip()


def _turns(where: str, role: str, value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return _messages(where, value)
    return [{"role": role, "content": as_text(where, role, value)}]


def _messages(where: str, value: Any) -> list[dict[str, Any]]:
    listed = _parsed(value)
    if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
        raise UsageError(
            f"{where}: The conversation is {str(value)[:40]!r}. Give a list, in JSON, of messages "
            "with a 'role' and a 'content'."
        )
    return [_message(where, {k: x for k, x in item.items() if x is not None}) for item in listed]


def _message(where: str, item: dict[str, Any]) -> dict[str, Any]:
    written = str(item.pop("role", None) or item.pop("from", ""))
    role = _ROLES.get(written.strip().lower(), written.strip().lower())
    if role not in _KNOWN_ROLES:
        raise UsageError(
            f"{where}: The role is '{written[:40]}'. Use system, user, assistant or tool."
        )
    content = item.pop("content", item.pop("value", "" if "tool_calls" in item else None))
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("text") for x in content):
        content = "".join(str(part["text"]) for part in content)
    return {**item, "role": role, "content": as_text(where, "content", content)}


def _parsed(value: Any) -> Any:
    """A CSV file holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
