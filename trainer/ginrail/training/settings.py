"""A Trainer as a flat table, so that a resumed run can be compared with the stored one."""

import dataclasses
import functools
import inspect
import re
from typing import Any

import gin

from ginrail.base.ranges import Trait, traits_of
from ginrail.base.user_code import is_our_module
from ginrail.runs.record import Record, changes_between
from ginrail.training.bindings import Bindings, selectors_in
from ginrail.training.defaults import defaults_of, parameters_of, reference_to, text_of
from ginrail.training.options import Options


@dataclasses.dataclass(frozen=True)
class Settings:
    # Bound or not, such as {'Trainer.model': '@MLP()', 'MLP.widths': '[64]', 'Adam.b1': '0.9'}.
    values: dict[str, str]
    defaults: dict[str, str]
    traits: dict[str, set[Trait]]
    # The names of those that describe the model.
    of_model: set[str]
    # Where the functions and classes among the values are defined.
    modules: set[str]

    def has(self, name: str, trait: Trait) -> bool:
        return trait in self.traits.get(name, ())

    def changes_since(self, stored: Record) -> dict[str, str]:
        """An option that only one side has, such as a new one, counts only if it is bound."""
        old, new = (
            {k: x for k, x in own.items() if k in other or x != defaults.get(k)}
            for own, defaults, other in [
                (stored.settings, stored.defaults, self.values),
                (self.values, self.defaults, stored.settings),
            ]
        )
        return changes_between(old, new)


def settings_of(options: Options) -> Settings:
    table, model, observers = _Table(), _Table(), _Table()
    table.add_fields("Trainer", options)
    model.describe(options.model)
    trackers = {type(x).__name__ for x in options.trackers}
    callbacks = {type(x).__name__ for x in options.callbacks}
    # Bindings of functions and plain classes show only in gin.
    for selector in selectors_in(gin.config_str()):
        configurable = gin.get_configurable(selector)
        name = configurable.__name__
        if not dataclasses.is_dataclass(configurable) and name not in trackers:
            (observers if name in callbacks else table).add_bindings(selector, configurable)
            if re.search(rf"@{name}\b", f"{text_of(options.model)} {model.bound}"):
                model.add_bindings(selector, configurable)
    # These only look at the run, so each is one setting that may change as a whole.
    for name, own in [("callbacks", observers), ("eval_sets", _Table())]:
        table.traits[f"Trainer.{name}"] = {Trait.MAY_CHANGE, Trait.LOCATION}
        if value := getattr(options, name):
            text, bound = own.in_full(value)
            table.bound[f"Trainer.{name}"] = ", ".join(
                [text, *(f"{k}={v}" for k, v in bound.items())]
            )
    of_model = {"Trainer.model", "Trainer.precision", *model.traits}
    values = table.defaults | table.bound
    return Settings(values, table.defaults, table.traits, of_model, table.modules)


def modules_of(value: Any) -> set[str]:
    """Where the functions and classes in it are defined."""
    table = _Table()
    table.describe(value)
    return table.modules


def written(value: Any) -> tuple[str, dict[str, str]]:
    """As a config would have it, with the options of all that is in it."""
    return _Table().in_full(value)


def model_changes(model: Any, stored: Record) -> list[str]:
    """Where this model would compute something else with a stored run's weights."""
    table = _Table()
    values = {"Trainer.model": table.describe(model)} | table.defaults | table.bound
    names = {"Trainer.model", *table.fields} & stored.settings.keys()
    # Noise and first weights make no difference to a frozen model.
    names = {x for x in names if not re.search("dropout|init", x.rpartition(".")[2])}
    names = {x for x in names if Trait.MAY_CHANGE not in table.traits.get(x, ())}
    changes = changes_between(stored.settings, values)
    return [line for name, line in changes.items() if name in names]


def is_library_code(value: Any) -> bool:
    """Whether all in it is ours, JAX's or Optax's, and so known to be pure."""
    return all(is_our_module(x) or x.startswith(("jax.", "optax.")) for x in modules_of(value))


def traits_of_option(owner: Any, name: str, annotation: Any) -> set[Trait]:
    # Anyone's data may move, since its fingerprint is compared instead.
    is_data_path = name == "path" and hasattr(owner, "load")
    return traits_of(annotation) | ({Trait.MAY_CHANGE, Trait.LOCATION} if is_data_path else set())


@functools.lru_cache(1024)
def _traits_in(owner: Any) -> dict[str, set[Trait]]:
    return {k: traits_of_option(owner, k, x.annotation) for k, x in parameters_of(owner).items()}


def config_text() -> str:
    return Bindings.current().config_file({})


class _Table:
    def __init__(self) -> None:
        # The values that differ from their defaults.
        self.bound: dict[str, str] = {}
        self.defaults: dict[str, str] = {}
        self.traits: dict[str, set[Trait]] = {}
        self.modules: set[str] = set()
        # The names of the values that dataclasses hold. The others' show only in gin.
        self.fields: set[str] = set()
        self._variants: dict[str, list[dict[str, str]]] = {}

    def add_fields(self, name: str, instance: Any) -> None:
        fields = [field.name for field in dataclasses.fields(instance) if field.repr]
        self.fields |= {f"{name}.{field}" for field in fields}
        self._add(name, type(instance), {field: getattr(instance, field) for field in fields})

    def add_bindings(self, selector: str, configurable: Any) -> None:
        self.modules.add(configurable.__module__)
        self._add(selector, configurable, gin.get_bindings(selector))

    def in_full(self, value: Any) -> tuple[str, dict[str, str]]:
        return self.describe(value), self.bound

    def describe(self, value: Any) -> str:
        return text_of(value, self._reference_to)

    def _add(self, name: str, owner: Any, values: dict[str, Any]) -> None:
        defaults = self._add_defaults(name, owner)
        for option, value in values.items():
            is_default = option in defaults and (
                value is defaults[option] or written(value) == written(defaults[option])
            )
            if not is_default:
                self.bound[f"{name}.{option}"] = self.describe(value)

    def _add_defaults(self, name: str, owner: Any) -> dict[str, Any]:
        """Also those of the defaults themselves, such as a model's default attention."""

        def with_its_defaults(default: Any) -> str:
            kind = default if hasattr(default, "__name__") else type(default)
            if kind is not owner and (dataclasses.is_dataclass(kind) or inspect.isfunction(kind)):
                self._add_defaults(kind.__name__, kind)
            return reference_to(default)

        defaults = defaults_of(owner)
        for option, default in defaults.items():
            self.defaults[f"{name}.{option}"] = text_of(default, with_its_defaults)
        self.traits |= {f"{name}.{option}": x for option, x in _traits_in(owner).items()}
        return defaults

    def _reference_to(self, value: Any) -> str:
        self.modules.add(getattr(value, "__module__", None) or "")
        if dataclasses.is_dataclass(value) and not inspect.isclass(value):
            name = self._name_of(value)
            self.add_fields(name, value)
            return f"@{name}()"
        if inspect.isfunction(value) and value.__name__.isidentifier():
            self._add_defaults(value.__name__, value)
        return reference_to(value)

    def _name_of(self, instance: Any) -> str:
        """Its class, with a number if an instance with other values has come before."""
        name, alone = type(instance).__name__, _Table()
        alone.add_fields(name, instance)
        variants = self._variants.setdefault(name, [])
        if alone.bound not in variants:
            variants.append(alone.bound)
        index = variants.index(alone.bound)
        return f"{name}#{index + 1}" if index else name
