"""A Trainer as a flat table, so that a resumed run can be compared with the stored one.

Only values that differ from their default are listed. So a later release can add arguments.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from ginrail.ranges import Trait, traits_of
from ginrail.training.bindings import Bindings, selectors_in
from ginrail.training.options import Options
from ginrail.user_code import is_our_module


@dataclasses.dataclass(frozen=True)
class Settings:
    # Such as {'Trainer.steps': '100', 'Trainer.model': '@MLP()', 'MLP.widths': '[64]'}.
    values: dict[str, str]
    # Of every option, also of those that have their default.
    traits: dict[str, set[Trait]]
    defaults: dict[str, str]
    # The names of those that describe the model.
    of_model: set[str]
    # Where the functions and classes among the values are defined.
    modules: set[str]

    def has(self, name: str, trait: Trait) -> bool:
        if name not in self.traits:  # A function's, of which nothing is bound any more.
            return bool(traits_of_option(None, name.rpartition(".")[2], None))
        return trait in self.traits[name]


def settings_of(options: Options) -> Settings:
    table, observers = _Table(), _Table()
    table.add_fields("Trainer", options)
    model = _Table()
    model.add("Trainer.model", options.model, _NO_DEFAULT)
    trackers, callbacks = (
        {type(x).__name__ for x in xs} for xs in (options.trackers, options.callbacks)
    )
    # Bindings of functions and plain classes show only in gin.
    for selector in selectors_in(gin.config_str()):
        configurable = gin.get_configurable(selector)
        name = configurable.__name__
        if not dataclasses.is_dataclass(configurable) and name not in trackers:
            (observers if name in callbacks else table).add_bindings(selector, configurable)
            if re.search(rf"@{name}\b", str(model.rows)):
                model.add_bindings(selector, configurable)
    # These only look at the run, so each is one setting that may change as a whole.
    for name, own in [("callbacks", observers), ("eval_sets", _Table())]:
        table.traits[f"Trainer.{name}"] = {Trait.MAY_CHANGE, Trait.LOCATION}
        if value := getattr(options, name):
            text, rows = own.in_full(value)
            table.rows[f"Trainer.{name}"] = ", ".join(
                [text, *(f"{k}={v}" for k, v in rows.items())]
            )
    of_model = {"Trainer.model", "Trainer.precision", *model.traits}
    return Settings(table.rows, table.traits, table.defaults, of_model, table.modules)


def traits_of_option(owner: Any, name: str, annotation: Any) -> set[Trait]:
    """Release 0.1 went by an option's name, which users' classes may still rely on."""
    traits = traits_of(annotation)
    if not is_our_module(getattr(owner, "__module__", "")):
        traits |= {Trait.MAY_CHANGE} if re.fullmatch(r"\w*chunk_size|recompute", name) else set()
        traits |= {Trait.LOCATION} if name.endswith(("path", "_dir", "folders")) else set()
    return traits


_NO_DEFAULT = inspect.Parameter.empty


class _Table:
    def __init__(self) -> None:
        self.rows: dict[str, str] = {}
        self.traits: dict[str, set[Trait]] = {}
        self.defaults: dict[str, str] = {}
        self.modules: set[str] = set()
        self._variants: dict[str, list[dict[str, str]]] = {}

    def add(self, name: str, value: Any, default: Any) -> None:
        if isinstance(default, int):
            self.defaults[name] = repr(default)
        if default is _NO_DEFAULT or _Table().in_full(value) != _Table().in_full(default):
            self.rows[name] = self._describe(value)

    def add_fields(self, name: str, instance: Any) -> None:
        for field in dataclasses.fields(instance):
            default = _NO_DEFAULT if field.default is dataclasses.MISSING else field.default
            # The others are data, which has its fingerprint, and trackers.
            if field.repr:
                self.add(f"{name}.{field.name}", getattr(instance, field.name), default)
                self._note(name, type(instance), field.name, field.type)

    def add_bindings(self, selector: str, configurable: Any) -> None:
        parameters = inspect.signature(configurable).parameters
        bound = gin.get_bindings(selector)
        self.modules.add(configurable.__module__)
        for name, value in bound.items():
            default = parameters[name].default if name in parameters else _NO_DEFAULT
            self.add(f"{selector}.{name}", value, default)
        for name in {*parameters, *bound}:
            self._note(
                selector, configurable, name, getattr(parameters.get(name), "annotation", None)
            )

    def _note(self, selector: str, owner: Any, name: str, annotation: Any) -> None:
        self.traits[f"{selector}.{name}"] = traits_of_option(owner, name, annotation)

    def in_full(self, value: Any) -> tuple[str, dict[str, str]]:
        return self._describe(value), self.rows

    def _describe(self, value: Any) -> str:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, Mapping):
            items = [f"{self._describe(k)}: {self._describe(v)}" for k, v in value.items()]
            return "{" + ", ".join(sorted(items)) + "}"
        if isinstance(value, Sequence):
            return "[" + ", ".join(map(self._describe, value)) + "]"
        if isinstance(value, functools.partial):
            return self._describe([value.func, *value.args, value.keywords])
        self.modules.add(getattr(value, "__module__", None) or "")
        if dataclasses.is_dataclass(value) and not inspect.isclass(value):
            name = self._name_of(value)
            self.add_fields(name, value)
            return f"@{name}()"
        return f"@{value.__name__}" if hasattr(value, "__name__") else f"@{type(value).__name__}()"

    def _name_of(self, instance: Any) -> str:
        """Its class, with a number if an instance with other values has come before."""
        name, alone = type(instance).__name__, _Table()
        alone.add_fields(name, instance)
        variants = self._variants.setdefault(name, [])
        if alone.rows not in variants:
            variants.append(alone.rows)
        index = variants.index(alone.rows)
        return f"{name}#{index + 1}" if index else name


def config_text() -> str:
    return Bindings.current().config_file({})
