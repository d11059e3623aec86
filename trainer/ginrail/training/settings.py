"""A Trainer as a flat table, so that a resumed run can be compared with the stored one.

Only values that differ from their default are listed. So a later release can add arguments.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from ginrail.training.recipe import Recipe


def settings_of(recipe: Recipe) -> dict[str, str]:
    """Such as {'Trainer.steps': '100', 'Trainer.model': '@MLP()', 'MLP.widths': '[64]'}."""
    table = _Table()
    table.add_fields("Trainer", recipe)
    trackers = {type(tracker).__name__ for tracker in recipe.trackers}
    # Bindings of functions and plain classes show only in gin.
    for selector in re.findall(r"^# Parameters for (.*):$", gin.config_str(), re.MULTILINE):
        with contextlib.suppress(ValueError):
            configurable = gin.get_configurable(selector)
            if not dataclasses.is_dataclass(configurable) and configurable.__name__ not in trackers:
                defaults = _defaults(configurable)
                for name, value in gin.get_bindings(selector).items():
                    table.add(f"{selector}.{name}", value, defaults.get(name, _NO_DEFAULT))
    return table.rows


_NO_DEFAULT = object()


class _Table:
    def __init__(self) -> None:
        self.rows: dict[str, str] = {}
        self._variants: dict[str, list[dict[str, str]]] = {}

    def add(self, name: str, value: Any, default: Any) -> None:
        if default is _NO_DEFAULT or _Table()._in_full(value) != _Table()._in_full(default):
            self.rows[name] = self._describe(value)

    def add_fields(self, name: str, instance: Any) -> None:
        for field in dataclasses.fields(instance):
            default = _NO_DEFAULT if field.default is dataclasses.MISSING else field.default
            # The others are data, which has its fingerprint, and trackers.
            if field.repr:
                self.add(f"{name}.{field.name}", getattr(instance, field.name), default)

    def _in_full(self, value: Any) -> tuple[str, dict[str, str]]:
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


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}
