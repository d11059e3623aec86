"""Writes docs/reference from the docstrings of the public names.

usage: scripts/run python scripts/reference.py
"""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from ginrail.config.registry import LIBRARY

FOLDER = Path(__file__).parents[1] / "docs/reference"
PACKAGES = {
    "training": "ginrail.training",
    "models": "ginrail_models",
    "layers": "ginrail.layers",
    "core": "ginrail.core",
    "data": "ginrail.data",
    "optim": "ginrail.optim",
    "decoding": "ginrail.decoding",
    "inference": "ginrail.inference",
    "adapters": "ginrail.adapters",
    "config": "ginrail.config",
    "errors": "ginrail",
}
# A type alias can't carry a docstring.
ALIASES = {
    "Layer": "The type of a layer: any function or object that can be called inside a `transform`.",
    "MayChange": "Marks an option that doesn't change what is learnt, so that a run resumes with "
    "another value: `chunk_size: MayChange[int]`.",
}
# Every loss and metric takes these, and the manual explains them once.
_LOSS_ARGUMENTS = ["target", "mask"]
_MEMBERS = FunctionType, property, functools.cached_property


def pages() -> dict[str, str]:
    return {page: "\n\n".join(_page(package)) + "\n" for page, package in PACKAGES.items()}


def _page(package: str) -> Iterator[str]:
    module = importlib.import_module(package)
    yield f"<!-- Written by scripts/reference.py. Edit the docstrings. -->\n# {package}"
    yield _prose(module)
    for name in sorted(module.__all__, key=str.lower):
        item = getattr(module, name)
        yield f"## {name}"
        if name in ALIASES:
            yield ALIASES[name]
        elif inspect.isclass(item) and issubclass(item, Exception):
            yield f"{_prose(item)} The command line exits with status {item.exit_status}."
        else:
            yield from _entry(name, item)


def _entry(name: str, item: Any) -> Iterator[str]:
    parameters = _parameters(item)
    if not inspect.isclass(item):
        yield f"`{name}({', '.join(map(_written, parameters))})`"
    yield _prose(item)
    if inspect.isfunction(item) and [p.name for p in parameters[1:3]] == _LOSS_ARGUMENTS:
        yield "A [loss or metric](../models.md#losses-and-metrics)."
        parameters = parameters[3:]
    yield from _table(name, item, parameters, "binding" if name in LIBRARY else "argument")
    for member, found in _documented_members(item):
        parameters = _parameters(found) if inspect.isfunction(found) else []
        call = f"({', '.join(map(_written, parameters))})" if inspect.isfunction(found) else ""
        yield f"**`{name}.{member}{call}`**"
        yield _prose(found)
        if meanings(found):
            yield from _table(f"{name}.{member}", found, parameters, "argument")


def _table(name: str, item: Any, parameters: list[inspect.Parameter], kind: str) -> Iterator[str]:
    described, names = meanings(item), [parameter.name for parameter in parameters]
    if odd := {x for group in described for x in group} ^ set(names):
        raise ValueError(
            f"The Args of {name} and its signature differ in {', '.join(sorted(odd))}."
        )
    defaults = {p.name: _default(item, p) for p in parameters}
    rows = [
        f"| {', '.join(f'`{x}`' for x in group)} | {', '.join(defaults[x] for x in group)} "
        f"| {_escaped(text)} |"
        for group, text in described.items()
    ]
    if rows:
        yield "\n".join([f"| {kind} | default | meaning |", "| --- | --- | --- |", *rows])


def meanings(item: Any) -> dict[tuple[str, ...], str]:
    """From the Args sections, a class's bases' included. One entry may cover several arguments."""
    found = {}
    fixed = {name for name, x in getattr(item, "__dataclass_fields__", {}).items() if not x.init}
    for owner in reversed(inspect.getmro(item)) if inspect.isclass(item) else [item]:
        section = inspect.cleandoc(owner.__doc__ or "").partition("\nArgs:\n")[2]
        for names, text in re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.M):
            if group := tuple(x for x in names.split(", ") if x not in fixed):
                found[group] = " ".join(text.split())
    return found


def _documented_members(item: Any) -> Iterator[tuple[str, Any]]:
    """A class's own, and those of its bases that have no entry themselves."""
    fields = getattr(item, "__dataclass_fields__", {})
    for owner in inspect.getmro(item) if inspect.isclass(item) else ():
        has_own_entry = owner.__name__ in _public_names() - {item.__name__}
        if has_own_entry or not owner.__module__.startswith("ginrail"):
            continue
        for name, member in vars(owner).items():
            is_public = name not in fields and (name == "__call__" or not name.startswith("_"))
            if is_public and isinstance(member, _MEMBERS) and member.__doc__:
                yield name, member


@functools.cache
def _public_names() -> set[str]:
    return {name for x in PACKAGES.values() for name in importlib.import_module(x).__all__}


def _parameters(item: Any) -> list[inspect.Parameter]:
    if inspect.isclass(item) and not issubclass(item, tuple):
        item = item.__init__
    parameters = inspect.signature(item).parameters.values()
    # The latter two are those of a class with no __init__ of its own.
    return [p for p in parameters if p.name not in ("self", "args", "kwargs")]


def _default(item: Any, parameter: inspect.Parameter) -> str:
    field = getattr(item, "__dataclass_fields__", {}).get(parameter.name)
    if field and field.default_factory is not dataclasses.MISSING:
        return f"`{_value(field.default_factory())}`"
    return "required" if parameter.default is parameter.empty else f"`{_value(parameter.default)}`"


def _written(parameter: inspect.Parameter) -> str:
    bare = str(parameter.replace(default=parameter.empty, annotation=parameter.empty))
    return bare if parameter.default is parameter.empty else f"{bare}={_value(parameter.default)}"


def _value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    if dataclasses.is_dataclass(value):
        own = [x.name for x in dataclasses.fields(value) if getattr(value, x.name) != x.default]
        return f"{type(value).__name__}({', '.join(f'{x}={getattr(value, x)!r}' for x in own)})"
    return getattr(value, "__name__", repr(value))


def _prose(item: Any) -> str:
    text = inspect.cleandoc(item.__doc__ or "").partition("\nArgs:\n")[0].strip()
    if not text or text.startswith(f"{getattr(item, '__name__', '')}("):
        raise ValueError(f"{item} has no docstring.")
    return _escaped(text)


def _escaped(text: str) -> str:
    """Outside code spans, a star is a star."""
    return re.sub(r"(`[^`]*`)|\*", lambda match: match[1] or r"\*", text)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page, text in pages().items():
        (FOLDER / f"{page}.md").write_text(text)
