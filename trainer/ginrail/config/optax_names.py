"""Optax's functions as configurables, such as @optax.lion and @optax.contrib.muon."""

import inspect
from typing import Any

import gin
import optax

_MODULES = {"optax": optax, "optax.contrib": optax.contrib}
_registered: set[str] = set()


def functions() -> dict[str, Any]:
    return {
        f"{prefix}.{name}": item
        for prefix, module in _MODULES.items()
        for name, item in vars(module).items()
        if not name.startswith("_") and inspect.isfunction(item)
    }


def register(selector: str) -> None:
    """Only once a config names it. Otherwise a user's own `muon` would become ambiguous."""
    module, _, name = selector.rpartition(".")
    if module not in _MODULES or selector in _registered or selector not in functions():
        return
    try:
        gin.get_configurable(selector)  # The user's code has registered it.
    except ValueError:
        # Gin saves the shortest name that is unique. With two, that is the whole of `selector`.
        for prefix in (f"ginrail.{module}", module):
            gin.external_configurable(functions()[selector], name, prefix)
        _registered.add(selector)


def is_registered(selector: str) -> bool:
    return selector in _registered
