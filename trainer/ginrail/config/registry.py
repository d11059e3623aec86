"""The names that a config can use."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin

import ginrail_models
from ginrail import data, layers, optim, training
from ginrail.errors import UsageError, did_you_mean, first_line
from ginrail.user_code import explained, is_our_module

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
    return is_our_module(getattr(configurable, "__module__", ""))


def shortest(selector: str, modules: Sequence[str], prefers_ours: bool) -> str:
    """One spelling for each configurable, so that equal keys look equal.

    Where a user's module reuses one of our names, each side's configs mean their own.
    """
    name = selector.rpartition(".")[2]
    try:
        return name if gin.get_configurable(name) is find(selector, modules) else selector
    except KeyError:
        theirs = [f"{module}.{name}" for module in modules if _is_known(f"{module}.{name}")]
        ours = [f"ginrail.{name}"] if name in LIBRARY else []
        choices = ours if prefers_ours else theirs
        return choices[0] if selector == name and len(choices) == 1 else selector
    except ValueError:
        return selector


def find(selector: str, modules: Sequence[str]) -> Callable[..., Any]:
    """The configurable, among ours and those of the imported `modules`."""
    try:
        return gin.get_configurable(selector)
    except KeyError as error:
        raise UsageError(f"{first_line(error)}. Write its module before it.") from None
    except ValueError:
        hint = did_you_mean(selector, [*LIBRARY, *names_in(modules)])
        hint = hint or " If it is yours, decorate it with @gin.configurable and import its module."
        raise UsageError(f"There is no configurable '{selector}'.{hint}") from None


def parameters(configurable: Any) -> dict[str, inspect.Parameter]:
    if not inspect.isclass(configurable):
        return dict(_signature(configurable).parameters)
    return dict(list(_signature(configurable.__init__).parameters.items())[1:])


def import_module(name: str, folders: Sequence[str]) -> str | None:
    """Returns which of `folders` has the module, unless it is an installed one."""
    sys.path[:0] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    importlib.invalidate_caches()
    top = name.partition(".")[0]
    with explained(f"Can't import {name}"):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            beside = [file.stem for folder in folders for file in Path(folder).glob("*.py")]
            hint = did_you_mean(name, beside) or " Install it, or put it beside the config."
            raise UsageError(f"Can't import {name}: {error}.{hint}") from None
    file = getattr(module, "__file__", None) or ""
    home = next((f for f in folders if file.startswith((f"{f}/{top}.", f"{f}/{top}/"))), None)
    for folder in [] if home else folders:
        if Path(folder, f"{top}.py").exists():
            raise UsageError(
                f"{folder}/{top}.py has the name of a module that is in use. Rename it."
            )
    return home


def names_in(modules: Sequence[str]) -> list[str]:
    """Of the user's own configurables."""
    found = [(m, name) for m in modules for name in dir(sys.modules.get(m)) if _is_known(name)]
    return sorted({name for m, name in found if not is_ours(getattr(sys.modules[m], name))})


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # An annotation that only a type checker can resolve.
        return inspect.signature(function)


def _is_known(selector: str) -> bool:
    try:
        gin.get_configurable(selector)
    except ValueError:
        return False
    except KeyError:  # There are several.
        pass
    return True
