"""Each binding's names and value, checked against the signature that it binds."""

import contextlib
import inspect
import typing
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gin

from ginrail.config import registry
from ginrail.config.statements import Binding, Macro, Reference, leaves, located, map_leaves
from ginrail.data import tfds
from ginrail.errors import UsageError, did_you_mean
from ginrail.paths import as_path
from ginrail.ranges import DataPath, checked


def with_known_names(binding: Binding, modules: Sequence[str]) -> Binding:
    """Refuses unknown names. It mends the parentheses of a reference to the library, where a
    class is always called and a function never."""

    def mended(leaf: Any) -> Any:
        if not isinstance(leaf, Reference):
            return leaf
        found = registry.find(leaf.selector, modules)
        return replace(leaf, called=inspect.isclass(found)) if registry.is_ours(found) else leaf

    with located(binding.where):
        if binding.parameter:
            _parameter(binding, modules)
        return replace(binding, value=map_leaves(mended, binding.value))


def with_checked_values(bindings: dict[str, Binding], modules: Sequence[str]) -> dict[str, Binding]:
    """Gives each value its annotation's type. If it comes from a macro, the macro gets it."""
    result = dict(bindings)
    for binding in bindings.values():
        with located(binding.where):
            value = expanded(binding.value, result, (binding.key,))
        if not binding.parameter or any(isinstance(x, Reference | Macro) for x in leaves(value)):
            continue
        source = binding
        while isinstance(source.value, Macro) and source.value.name in result:
            source = result[source.value.name]
        with located(source.where):
            typed = _typed(binding.key, value, _parameter(binding, modules).annotation)
        if repr(typed) != repr(value):
            result[source.key] = replace(source, value=typed)
    return result


def expanded(value: Any, bindings: dict[str, Binding], within: tuple[str, ...] = ()) -> Any:
    """With macros replaced by their values. Gin's constants stay."""

    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, Macro):
            return leaf
        if leaf.name in within:
            raise UsageError(f"The macros go in a circle: {' -> '.join((*within, leaf.name))}.")
        if leaf.name in bindings:
            return expanded(bindings[leaf.name].value, bindings, (*within, leaf.name))
        with contextlib.suppress(ValueError, KeyError):
            if gin.query_parameter(leaf.name) is gin.REQUIRED:
                raise LookupError
            return leaf
        macros = [key for key, binding in bindings.items() if not binding.parameter]
        hint = did_you_mean(leaf.name, macros) or f" Add a line {leaf.name} = ..."
        raise UsageError(f"The macro %{leaf.name} has no value.{hint}")

    try:
        return map_leaves(expand, value)
    except LookupError:
        raise UsageError(f"{within[-1]} is required. Set it with --gin.{within[-1]}=...") from None


def _parameter(binding: Binding, modules: Sequence[str]) -> inspect.Parameter:
    known = registry.parameters(registry.find(binding.selector, modules))
    if binding.parameter in known:
        return known[binding.parameter]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return inspect.Parameter(binding.parameter, inspect.Parameter.KEYWORD_ONLY)
    hint = did_you_mean(binding.parameter, known) or f" It has {', '.join(known) or 'none'}."
    raise UsageError(f"{binding.selector} has no parameter '{binding.parameter}'.{hint}")


def _typed(name: str, value: Any, annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    typed = checked(name, value, annotation)
    if isinstance(typed, str) and DataPath in (annotation, *typing.get_args(annotation)):
        if not typed:
            raise UsageError(f"{name} is empty. Give a file, a folder or tfds:NAME.")
        return typed if typed.startswith(tfds.PREFIX) else str(as_path(typed))
    # Gin can write back only plain values.
    is_plain = all(x is None or type(x) in (bool, int, float, str) for x in leaves(typed))
    return typed if is_plain else value
