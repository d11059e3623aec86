"""What a sweep began with, and how a later command differs from that."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ginrail.base.errors import UsageError
from ginrail.runs.migrations import defaults_reached
from ginrail.runs.record import changes_between, differ
from ginrail.training.defaults import library_defaults

FINGERPRINT, EVAL_SET = "the data's fingerprint", "the evaluation set's fingerprint"


@dataclass(frozen=True)
class Definition:
    # Those that all trials share.
    bindings: dict[str, str]
    space: dict[str, str]
    fingerprints: dict[str, str]

    @property
    def texts(self) -> dict[str, str]:
        return self.bindings | self.space | self.fingerprints

    @property
    def defaults(self) -> dict[str, str]:
        return defaults_reached(self.bindings.values(), library_defaults)

    def changes_since(self, old: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
        """`old` and `defaults` are the texts and the defaults of the day that it began."""
        changes = changed_bindings(old, defaults, self.texts, self.defaults)
        return {
            key: line
            for key, line in changes.items()
            if key not in self.fingerprints or differ(old.get(key, ""), self.fingerprints[key])
        }

    def may_accept(self, changes: Mapping[str, str]) -> bool:
        """No one config could repeat a member whose ancestors had another."""
        fixed = {"metric", "direction", "population"}
        return "population" not in self.space and not changes.keys() & fixed

    def refusal(
        self, old: Mapping[str, str], defaults: Mapping[str, str], command: Sequence[str]
    ) -> UsageError:
        """It has the command that goes on with the sweep, if flags can undo the changes."""
        changes, before = self.changes_since(old, defaults), {**defaults, **old}
        lines = ["This sweep began with another search space, config or data:"]
        lines += [f"  {line}" for line in changes.values()]
        if not self.may_accept(changes):
            lines.append("Use another --output_dir and --study.")
        else:
            lines.append(
                "Pass --accept_changes to add to its trials anyway, or use another --output_dir "
                "and --study."
            )
        if "direction" in changes and "metric" not in changes:
            lines.append(f"To continue, add `direction: {old['direction']}` to the sweep file.")
        is_same_space = all(old.get(k) == x for k, x in self.space.items() if k != "direction")
        undone = [key for key in changes if key in before and key not in self.fingerprints]
        flags = [f"--gin.{key}={before[key]}" for key in undone if key != "direction"]
        flags = [re.sub(r"='([a-z]+)'$", r"=\1", flag) for flag in flags]  # A word needs no quotes.
        if flags and is_same_space:
            lines.append(f"To go on as it began: {shlex.join([*command, *flags])}")
        return UsageError("\n".join(lines))


def changed_bindings(
    old: Mapping[str, str],
    old_defaults: Mapping[str, str],
    new: Mapping[str, str],
    new_defaults: Mapping[str, str],
) -> dict[str, str]:
    """Where only one side has a default, as for a new option, only a binding is a change."""
    shared = old_defaults.keys() & new_defaults.keys()
    before, now = (
        {key: x for key, x in defaults.items() if key in shared or key in old or key in new}
        | {**own}
        for defaults, own in [(old_defaults, old), (new_defaults, new)]
    )
    added = {key: new_defaults[key] for key in now.keys() - before.keys() if key in new_defaults}
    return changes_between(_plain(added | before), _plain(now))


def _plain(bindings: Mapping[str, str]) -> dict[str, str]:
    """A default of 1 is 1.0 once it is bound to an option for floats."""
    return {key: re.sub(r"^(-?\d+)\.0$", r"\1", x) for key, x in bindings.items()}
