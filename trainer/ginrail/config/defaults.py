"""Defaults that must be written out as bindings.

Gin binds only what a config refers to, which leaves out a default that is a configurable itself,
such as ReformerLM's LSHAttention. And a stored config keeps a default that has changed since.
"""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, get_args

from ginrail.config import registry
from ginrail.config.statements import (
    Binding,
    Default,
    Reference,
    Statement,
    leaves,
    map_leaves,
    scoped,
)
from ginrail.training.defaults import library_defaults, parameters_of


def bindings_with_old_defaults(statements: Sequence[Statement]) -> list[Binding]:
    """The bindings, after one for each stored default that isn't today's."""
    today = functools.cache(library_defaults)
    outdated = [
        dataclasses.replace(x, selector=f"ginrail.{x.selector}", is_implied=True)
        for x in (default.binding for default in statements if isinstance(default, Default))
        if today(x.selector).get(x.parameter) not in (None, repr(x.value).replace("%inf", "inf"))
    ]
    return outdated + [x for x in statements if isinstance(x, Binding)]


def written_out(
    owner: Reference, bound: Mapping[str, Binding], idle: Collection[Binding]
) -> Iterator[Binding]:
    """Bindings that say what `owner`'s defaults do, for those that an `idle` binding is meant for.

    `bound` has the owner's bindings, by their parameters.
    """
    for name, parameter in parameters_of(registry.find(owner.selector)).items():
        value = _meant(bound[name].value if name in bound else parameter.default, parameter)
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) != 1 or not (selector := _selector_of(items[0])):
            continue
        fitting = [b for b in idle if b.selector == selector and b.applies_in(owner.scope)]
        if not fitting:
            continue
        own = _own_values(items[0], {b.parameter for b in fitting})
        if not all(x is None or isinstance(x, int | float | str) for x in leaves([*own.values()])):
            continue
        # Such as the width of a default GRU. In a scope, these reach no other GRU.
        scope = scoped(owner.scope, f"default_{owner.selector.rpartition('.')[2]}_{name}")
        reference = Reference(scope if own else "", selector, dataclasses.is_dataclass(items[0]))
        written = map_leaves(lambda _, reference=reference: reference, value)  # type: ignore[misc]
        yield Binding(owner.scope, owner.selector, name, written, fitting[0].where)
        yield from (Binding(scope, selector, key, x, fitting[0].where) for key, x in own.items())


def can_be_a_default(binding: Binding) -> bool:
    """Whether the parameter that it sets has a configurable as its default."""
    if not binding.parameter:
        return False
    parameter = parameters_of(registry.find(binding.selector)).get(binding.parameter)
    default = parameter and _meant(parameter.default, parameter)
    return any(_selector_of(x) for x in leaves(default))


def _meant(value: Any, parameter: inspect.Parameter) -> Any:
    """In `rotary: bool | Rotary`, True stands for a Rotary with its defaults."""
    kinds = [x for x in get_args(parameter.annotation) if dataclasses.is_dataclass(x)]
    is_switch = value is True and len(kinds) == 1 and registry.is_ours(kinds[0])
    return kinds[0]() if is_switch else value  # type: ignore[operator]


def _selector_of(value: Any) -> str | None:
    item = value if inspect.isfunction(value) else type(value)
    name = item.__name__
    if registry.LIBRARY.get(name) is not item:
        return None
    return registry.shortest(name, modules=(), prefers_ours=True)


def _own_values(item: Any, bound: Collection[str]) -> dict[str, Any]:
    """Where an instance differs from its class's defaults, and no binding says otherwise."""
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    return {
        field.name: getattr(item, field.name)
        for field in fields
        if field.name not in bound and getattr(item, field.name) != field.default
    }
