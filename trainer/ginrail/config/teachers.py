"""A teacher's model, from the config of its own run."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.base.user_code import is_our_module
from ginrail.config import defaults
from ginrail.config.reading import bindings_in, read_files
from ginrail.config.statements import Binding, Import, Reference, map_leaves, scoped
from ginrail.config.values import expanded, with_known_names
from ginrail.runs.stored import run_and_step
from ginrail.training.defaults import library_defaults

_SCOPE = "teacher"


def teacher_bindings(own: dict[str, Binding]) -> list[Binding]:
    """`Distill.model` and all that it refers to, in a scope. The student's run stores them."""
    ours = (x for x in own.values() if x.selector in ("Distill", "ginrail.Distill"))
    named = next((x for x in ours if x.parameter == "teacher"), None)
    if named is None or f"{named.target}.model" in own:
        return []
    if (run := str(expanded(named.value, own))).startswith(hub.PREFIX):
        return []
    if not (folder := run_and_step(run)[0]).has_weights():
        raise UsageError(
            f"{named.where}: Distill.teacher is {run}, which has no weights. Name a run, an export "
            "or hf:NAME. A student that has begun resumes without it, from its own config.gin."
        )
    statements = read_files([str(folder.config)])
    written = defaults.bindings_with_old_defaults(statements)
    has_code = any(isinstance(x, Import) and not is_our_module(x.module) for x in statements)
    theirs = {} if has_code else {x.key: x for x in (with_known_names(x, []) for x in written)}
    if "Trainer.model" not in theirs:
        raise UsageError(
            f"{named.where}: {run} was trained with code of its own. Import that, and bind its "
            f"model as in {named.target}.model = @{_SCOPE}/MODEL()."
        )
    found: dict[str, Binding] = {}

    def moved(value: Any, scope: str) -> Any:
        if not isinstance(value, Reference):
            return value
        scope = value.scope or scope
        inner = dataclasses.replace(value, scope=scoped(_SCOPE, scope).rstrip("/"))
        for parameter, x in dict(_values(value.selector, scope, theirs, own)).items():
            x = map_leaves(lambda leaf: moved(leaf, scope), expanded(x, theirs))
            binding = Binding(inner.scope, inner.selector, parameter, x, named.where)
            found[binding.key] = binding
        return inner

    model = moved(expanded(theirs["Trainer.model"].value, theirs), "")
    return [dataclasses.replace(named, parameter="model", value=model), *found.values()]


def _values(
    selector: str, scope: str, theirs: dict[str, Binding], own: dict[str, Binding]
) -> Iterator[tuple[str, Any]]:
    """The last for a parameter wins. The student's bindings would reach any that had none."""
    for parameter, text in library_defaults(selector).items():
        if f"{selector}.{parameter}" in own:
            yield parameter, bindings_in(f"x = {text}", selector)[0].value
    for x in sorted(theirs.values(), key=lambda x: len(x.scope)):
        if x.selector == selector and x.parameter and x.applies_in(scope):
            yield x.parameter, x.value
