"""Choosing variables by their paths."""

import fnmatch
from collections.abc import Collection, Sequence

from ginrail.errors import UsageError, did_you_mean


def matching(binding: str, patterns: str | Sequence[str], paths: Collection[str]) -> set[str]:
    """A pattern, such as 'head' or 'blocks/*/attention', covers all that lies under it."""
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        own = {path for path in paths if fnmatch.fnmatchcase(f"{path}/", f"{pattern.strip('/')}/*")}
        if not own:
            parts = [path.split("/") for path in paths]
            known = {"/".join(part[:end]) for part in parts for end in range(1, len(part) + 1)}
            hint = did_you_mean(pattern, known) or " `ginrail check` lists the paths."
            raise UsageError(f"{binding} has '{pattern}', which matches no variable.{hint}")
        found |= own
    return found
