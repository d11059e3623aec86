"""Chat templates, rendered in Jinja's sandbox with the settings that transformers gives them."""

import datetime
import functools
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ginrail.base.errors import UsageError, first_line

Messages = Sequence[Mapping[str, Any]]

DEFAULT = (
    "{% for tool in tools or [] %}"
    "{{ ('Tools:\\n' if loop.first else '') + (tool | tojson) + '\\n' }}"
    "{% endfor %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ' (' ~ message.name ~ ')' if 'name' in message }}:\n"
    "{% if 'reasoning_content' in message %}<think>{{ message.reasoning_content }}</think>\n"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in (message.tool_calls if 'tool_calls' in message) or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# With tools, calls and reasoning spelt as Hermes and Qwen spell them.
CHATML_TOKENS = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ (tool | tojson) + '\\n' }}{% endfor %}"
    "{{ '</tools><|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if 'reasoning_content' in message %}"
    "{{ '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in (message.tool_calls if 'tool_calls' in message) or [] %}"
    "{{ '<tool_call>\\n' + (call.function | tojson) + '\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
NAMED = {"default": DEFAULT, "chatml": CHATML}

# Stands in for a reply, to show where a template puts it. Its characters are for private use.
MARKER = "\U000f0000\U000f0001"

# What training tells a template that asks, so that a run's data is the same on any day.
_FIXED_DATE = datetime.datetime(2025, 1, 1)

# Of CPU time, for one conversation. A template usually takes under a millisecond.
MOST_SECONDS = 3


def render(template: str, messages: Messages, **variables: Any) -> str:
    usual = {"add_generation_prompt": False, "tools": None, "documents": None}
    try:
        compiled, deadline = _compiled(template), time.thread_time() + MOST_SECONDS
        return compiled.render(usual | variables, messages=messages, _deadline=deadline)
    except Exception as error:  # A template can raise anything that an expression can.
        raise UsageError(
            f"The chat template fails on this conversation: {first_line(error)}. "
            "Correct the conversation, or set PretrainedTokenizer.chat_template."
        ) from None


def after_reply(template: str, **variables: Any) -> str:
    """What it writes after the text of the last reply."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARKER}]
    return render(template, turns, **variables).partition(MARKER)[2]


def named(name: str, has_start: bool) -> str:
    return ("{{ bos_token }}" if has_start else "") + NAMED[name]


def with_tools(usual: str, for_tools: str) -> str:
    """Two templates as one, which chooses between them as transformers does."""
    # Jinja drops a template's last line break, and the plus signs keep all other white space.
    usual, for_tools = usual.removesuffix("\n"), for_tools.removesuffix("\n")
    return "{% if tools is not none +%}" + for_tools + "{%+ else +%}" + usual + "{%+ endif %}"


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """Accepts {% generation %}. Few templates have it, so no mask relies on it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def require_time(context: Any) -> None:
        if time.thread_time() > context.parent["_deadline"]:
            raise_exception(f"it takes over {MOST_SECONDS} s, which is the limit")

    @jinja2.pass_context
    def in_time(context: Any, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            require_time(context)
            yield item

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        """Only loops and calls can go on for ever, so those look at the clock."""

        def call(self, context: Any, /, *arguments: Any, **named: Any) -> Any:
            require_time(context)
            return super().call(context, *arguments, **named)

    sandbox = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": _FIXED_DATE.strftime}
    sandbox.filters["in_time"] = in_time
    tree = sandbox.parse(template)
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = jinja2.nodes.Filter(loop.iter, "in_time", [], [], None, None)
    tree.set_environment(sandbox)
    compiled = sandbox.from_string(tree)
    # Each rendering copies these, which is slow for the ChainMap that they come in.
    compiled.globals = dict(compiled.globals)
    return compiled
