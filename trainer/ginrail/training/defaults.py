"""Options' values and defaults as text, which is how a run stores them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import numpy as np


def reference_to(value: Any) -> str:
    return f"@{value.__name__}" if hasattr(value, "__name__") else f"@{type(value).__name__}()"


def text_of(value: Any, of_object: Callable[[Any], str] = reference_to) -> str:
    """In gin's syntax, with one spelling for equal values, such as 1 and 1.0."""
    text = functools.partial(text_of, of_object=of_object)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{text(k)}: {text(v)}" for k, v in value.items())) + "}"
    if isinstance(value, Sequence):
        return "[" + ", ".join(map(text, value)) + "]"
    if isinstance(value, functools.partial):
        return text([value.func, *value.args, value.keywords])
    return of_object(value)


@functools.lru_cache(1024)  # Loading a config asks a hundred times.
def parameters_of(configurable: Any) -> Mapping[str, inspect.Parameter]:
    is_class = inspect.isclass(configurable)
    function = configurable.__init__ if is_class else configurable
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # An annotation that only a type checker can resolve.
        signature = inspect.signature(function)
    return dict(list(signature.parameters.items())[is_class:])


def defaults_of(configurable: Any) -> dict[str, Any]:
    """By parameter. A field that a dataclass doesn't show holds data or observers, and has none."""
    if dataclasses.is_dataclass(configurable):
        return {
            x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
            for x in dataclasses.fields(configurable)
            if x.repr and not x.default is x.default_factory is dataclasses.MISSING
        }
    parameters = parameters_of(configurable)
    return {name: x.default for name, x in parameters.items() if x.default is not x.empty}


def library_defaults(name: str) -> dict[str, str]:
    """Today's, for one of our configurables. Any other name has none."""
    try:
        configurable = gin.get_configurable(f"ginrail.{name}")
    except (KeyError, ValueError):
        return {}
    return {option: text_of(value) for option, value in defaults_of(configurable).items()}
