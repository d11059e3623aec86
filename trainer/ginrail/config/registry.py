"""The names that a config can use."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin

import ginrail_models
from ginrail import data, layers, optim, training
from ginrail.errors import UsageError, did_you_mean, first_line

_NOT_FOR_CONFIGS = {"dataset_to_stream"}


def imports(folders: Sequence[str] = ()) -> None:
    """Holds, in a saved config, the folders in which its imports were found."""


LIBRARY: dict[str, Any] = {
    name: getattr(package, name)
    for package in (data, layers, optim, training, ginrail_models)
    for name in package.__all__
    if name not in _NOT_FOR_CONFIGS
} | {"imports": imports}

for _name, _item in LIBRARY.items():
    if _item is not training.Trainer:
        gin.register(_name, module="ginrail")(_item)
gin.constant("inf", math.inf)


def is_ours(configurable: Any) -> bool:
    return configurable.__module__.partition(".")[0] in ("ginrail", "ginrail_models")


def find(selector: str, modules: Sequence[str]) -> Callable[..., Any]:
    """The configurable, among ours and those of the imported `modules`."""
    try:
        return gin.get_configurable(selector)
    except KeyError as error:
        raise UsageError(f"{first_line(error)}. Write its module before it.") from None
    except ValueError:
        hint = did_you_mean(selector, [*LIBRARY, *_names_in(modules)])
        hint = hint or " If it is yours, decorate it with @gin.configurable and import its module."
        raise UsageError(f"There is no configurable '{selector}'.{hint}") from None


def parameters(configurable: Any) -> dict[str, inspect.Parameter]:
    if not inspect.isclass(configurable):
        return dict(_signature(configurable).parameters)
    return dict(list(_signature(configurable.__init__).parameters.items())[1:])


def import_module(name: str, folders: Sequence[str]) -> str | None:
    """Returns which of `folders` has the module, unless it is an installed one."""
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Can't import {name}: {error}. Install it, or put it beside the config."
        ) from None
    file, top = getattr(module, "__file__", None) or "", name.partition(".")[0]
    return next((f for f in folders if file.startswith((f"{f}/{top}.", f"{f}/{top}/"))), None)


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # An annotation that only a type checker can resolve.
        return inspect.signature(function)


def _names_in(modules: Sequence[str]) -> Iterator[str]:
    for module in modules:
        for name in dir(sys.modules.get(module)):
            try:
                gin.get_configurable(name)
            except (KeyError, ValueError):
                continue
            yield name
