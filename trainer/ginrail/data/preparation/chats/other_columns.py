"""Whether a column that no layout reads only describes its record, or is part of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.preparation import cells

# By the last word of a name.
_DESCRIBING = re.compile(
    r"(.*[_ -])?(id|idx|uuid|hash|url|source|dataset|subset|split|origin|licen[cs]e|author|model|"
    r"generator|annotator|lang|language|country|state|category|categories|type|task|topic|subject|"
    r"domain|tag|label|difficulty|quality|date|time|timestamp|at|meta|metadata|header|file)s?"
)
_CONTENT = re.compile(
    r"(.*[_ -])?(prompt|instruction|question|input|context|passage|document|background|persona|"
    r"choice|option|hint|schema|code|answer|response|output|completion|solution|rationale|"
    r"explanation|thought|reasoning|chosen|rejected|image|audio|video|kwarg)s?"
)
# Three words, or a phrase in a script that has no spaces.
_PROSE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")

_VERDICTS = "label", "kto_tag", "desirable", "preferred", "chosen", "rating", "reward", "score"
_BAD = re.compile(r"false|no|bad|rejected|undesirable|0(\.0*)?|-[\d.]+", re.I)


def is_bad(verdict: Any) -> bool:
    return bool(_BAD.fullmatch(str(verdict).strip()))


def require_no_preference(where: str, unread: Mapping[str, Any]) -> None:
    """Every reply is taught as the right one, so none may be marked as wrong."""
    if "chosen" in unread and "rejected" in unread:
        chosen = cells.parsed(unread["chosen"])
        has_turns = isinstance(chosen, list) and len(chosen) > 1
        raise UsageError(
            f"{where}: The columns 'chosen' and 'rejected' hold a preference, which Chat can't "
            "learn. Train on it with dpo.gin. To teach the chosen replies alone, set "
            f"Chat.{'messages' if has_turns else 'completion'}_column = 'chosen'."
        )
    if name := next((x for x in _VERDICTS if x in unread and is_bad(unread[x])), None):
        raise UsageError(
            f"{where}: The column '{name}' is {unread[name]!r}, which marks a reply as bad. To "
            f"teach only the others, set Chat.verdict_column = '{name}'. If it means something "
            f"else, add '{name}' to Chat.leave_out."
        )


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text))


def first_with_content(unread: Mapping[str, Any], read: Sequence[str]) -> str | None:
    """A copy of what was read has none, and neither has all of that written out as one text."""
    if not (names := [name for name in unread if not _DESCRIBING.fullmatch(name.lower())]):
        return None
    known = [" ".join(text.split()) for text in read]
    # Such a text has headings of its own between an instruction and its input.
    paragraphs = [" ".join(x.split()) for text in read for x in text.split("\n\n")]
    for name in names:
        is_named = _CONTENT.fullmatch(name.lower())
        for text in (" ".join(x.split()) for x in _texts_in(cells.parsed(unread[name]))):
            has_content = is_named or (is_prose(text) and not all(x in text for x in paragraphs))
            if has_content and not any(text in x for x in known):
                return name
    return None


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [x for key, x in value.items() if key not in ("role", "from", "type", "id")]
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str | bytes) and value:
        yield str(value)
