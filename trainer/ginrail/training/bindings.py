"""Gin's config is global. A Trainer or a model keeps a copy, and works under that."""

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gin
from gin.config import ConfigurableReference

from ginrail.runs.folder import BY_DEFAULT, INCOMPLETE, STAMP
from ginrail.runs.migrations import defaults_reached
from ginrail.runs.record import FORMAT_VERSION
from ginrail.training.defaults import library_defaults

_PLAIN = type(None), bool, int, float, str, list, tuple, dict


@dataclass(frozen=True, eq=False)
class Bindings:
    text: str
    # The text leaves out what it can't write, such as a lambda, and its short names may come to
    # be ambiguous. So these are by full selector, in their references too.
    values: Mapping[str, Mapping[str, Any]]

    @classmethod
    def current(cls) -> "Bindings":
        text, values = gin.config_str(max_line_length=100), {}
        macros = re.findall(r"^(\S+) = ", text.partition("# Parameters for")[0], re.MULTILINE)
        for selector in [*(f"{name}/gin.macro" for name in macros), *selectors_in(text)]:
            own = gin.get_bindings(selector, False, inherit_scopes=False)
            values[_in_full(selector)] = _with_full_references(own)
        return cls(text, values)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Functions read their bindings when they are called, long after a config was loaded."""
        before = Bindings.current()
        if repr(before.values) == repr(self.values):
            yield
        else:
            with before.restored():
                self._install()
                yield

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """These are in force after the block, whatever it loads."""
        with gin.unlock_config():
            try:
                yield
            finally:
                self._install()

    def config_file(self, passed: Mapping[str, Any]) -> str:
        """With the Trainer's arguments that Python code has `passed`, where they are literals."""
        lines = [line for line in self.text.splitlines() if not line.startswith("#")]
        literals = {name: value for name, value in passed.items() if _is_literal(value)}
        lines += [f"Trainer.{name} = {value!r}" for name, value in literals.items()]
        text = "\n".join(lines).strip()
        defaults = defaults_reached([text], library_defaults)
        if others := [f"Trainer.{name}" for name in passed if name not in literals]:
            text = f"{INCOMPLETE}{', '.join(others)}.\n{text}".strip()
        lines = [text, "", "# The defaults of the day. These hold even if ginrail's change."]
        lines += [f"{BY_DEFAULT}/{name} = {value}" for name, value in defaults.items()]
        return "\n".join([*lines, f"{STAMP} = {FORMAT_VERSION}", ""])

    def _install(self) -> None:
        gin.clear_config()
        gin.parse_config(re.findall(r"^(?:import|from) .*", self.text, re.MULTILINE))
        for selector, own in self.values.items():
            for name, value in own.items():
                gin.bind_parameter(f"{selector}.{name}", value)


def built(value: Any) -> Any:
    """Lets a config say @X for @X()."""
    return configured(value)() if inspect.isclass(value) else value


def configured(function: Any) -> Any:
    """A registered function or class, with its gin bindings even if no config referred to it."""
    if hasattr(function, "__wrapped__") or type(function) not in (type, type(built)):
        return function  # It is gin's version already, perhaps with a scope.
    try:
        return gin.get_configurable(function)
    except ValueError:
        return function


def selectors_in(text: str) -> list[str]:
    """From gin's headings, since one whose values it can't write has no statement to parse."""
    return re.findall(r"^# Parameters for (.*):$", text, re.MULTILINE)


def _with_full_references(value: Any) -> Any:
    if isinstance(value, ConfigurableReference):
        return ConfigurableReference(_in_full(value.scoped_selector), value.evaluate)
    if type(value) is dict:
        return {key: _with_full_references(item) for key, item in value.items()}
    return type(value)(map(_with_full_references, value)) if type(value) in (list, tuple) else value


def _in_full(selector: str) -> str:
    scope, slash, name = selector.rpartition("/")
    found = gin.get_configurable(name)
    for module in (found.__module__, "ginrail"):
        with contextlib.suppress(ValueError, KeyError):
            if gin.get_configurable(f"{module}.{name}") is found:
                return f"{scope}{slash}{module}.{name}"
    return selector


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return type(value) in _PLAIN and ast.literal_eval(repr(value)) == value
    return False
