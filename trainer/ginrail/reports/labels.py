"""Telling settings apart by the bindings that differ."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

from ginrail.runs.basis import Texts
from ginrail.sweeps.display import brief

# For each binding, its value in each setting. It is empty where the binding doesn't apply.
Columns = dict[str, list[str]]

_DEFAULT = "default"


def differences(settings: Sequence[Texts]) -> Columns:
    """Of a macro and the bindings that use it, only the macro differs."""
    columns = {}
    for key in dict.fromkeys(key for setting in settings for key in setting):
        if len({setting.get(key) for setting in settings}) > 1:
            owner = re.compile(rf"@(\S+/)?{re.escape(key.rpartition('.')[0])}\b")
            uses = [any(map(owner.search, setting.values())) for setting in settings]
            # A setting with another optimizer, say, doesn't have this one's default.
            unset = ["" if any(uses) and not used else _DEFAULT for used in uses]
            values = [value_of(key, *each) for each in zip(settings, unset, strict=True)]
            if len(set(values)) > 1:
                columns[key] = values
    return columns


def value_of(key: str, setting: Texts, unset: str = "") -> str:
    value = setting.get(key, unset)
    return setting.get(value[1:], value) if value.startswith("%") else value


def independent(columns: Columns) -> Columns:
    """Without the bindings that follow from an earlier one."""
    leaders: Columns = {}
    for key, values in columns.items():
        if len(set(values) - {""}) > 1 and not any(_follows(values, x) for x in leaders.values()):
            leaders[key] = values
    return leaders


def readable(values: Sequence[str]) -> list[str]:
    """Without gin's punctuation, and rounded unless that makes two values alike."""
    bare = [
        re.sub(r"^'(.*)'$|@([\w./]+)(?:\(\))?", lambda m: m[1] or m[2] or "''", x) for x in values
    ]
    shorter = (list(map(brief, bare)), bare)
    return next((own for own in shorter if len(set(own)) == len(set(values))), list(values))


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """'dropout' for 'MLP.dropout', unless another key ends the same."""
    endings = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(endings.values())
    return {key: ending if counts[ending] == 1 else key for key, ending in endings.items()}


def label_of(setting: Texts) -> str:
    short = short_keys(setting)
    return ", ".join(f"{short[key]}={value}" for key, value in setting.items() if value)


def printable(text: str) -> str:
    """A line break would end a row, and XML has no control characters."""
    return "".join(c if c.isprintable() else " " for c in text)


def _follows(values: list[str], leader: list[str]) -> bool:
    """Any two bindings of two runs change together, so that alone is no evidence."""
    pairs = Counter(zip(values, leader, strict=True))
    if not len(pairs) == len(set(values)) == len(set(leader)):
        return False
    if values == leader or min(pairs.values()) > 1:
        return True
    try:
        ratios = [float(value) / float(lead) for value, lead in pairs]
    except (ValueError, ZeroDivisionError):
        return False
    return len(ratios) > 2 and all(math.isclose(ratio, ratios[0]) for ratio in ratios)
