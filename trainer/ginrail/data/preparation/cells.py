"""Lists and objects that are given as text, as a table's cells must give them."""

import ast
import json
import warnings
from typing import Any


def from_json(value: Any) -> Any:
    """What a text spells in JSON. Any other value stays as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def parsed(value: Any) -> Any:
    """The same, or a list or a dict as Python prints it, which is how pandas writes one."""
    value = from_json(value)
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # Of any backslash in a mere text.
            found = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return found if isinstance(found, list | dict) else value
