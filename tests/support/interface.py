"""All that ginrail offers, a line for each item. To pin more: python -m support.interface"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from ginrail.cli.main import COMMANDS
from ginrail.config import listing
from ginrail.config.reading import SHIPPED

# Release 0.1's, then what each later release added or extended.
RELEASED = [Path(__file__).with_name(name) for name in ("interface.txt", "interface_0.2.txt")]
# What the next release adds or extends.
ADDED = Path(__file__).with_name("interface_added.txt")
PACKAGES = ["", ".config", ".core", ".data", ".decoding", ".inference", ".layers", ".optim"]
PACKAGES += [".training", "_models", ".adapters"]


def offered():
    lines = []
    for package in (f"ginrail{suffix}" for suffix in PACKAGES):
        module = importlib.import_module(package)
        for name in module.__all__:
            lines += _described(f"{package}.{name}", getattr(module, name))
    for name, entry in listing.listing([]).items():
        lines += [f"gin {name}: {' '.join(entry['parameters'])}".strip()]
    for command in COMMANDS:
        flags = importlib.import_module(f"ginrail.cli.{command}").FLAGS
        lines += [f"ginrail {command} --{name}={flags[name].default!r}" for name in flags]
    return [
        *lines,
        *(f"config {file.relative_to(SHIPPED)}" for file in sorted(SHIPPED.rglob("*.*"))),
    ]


def lines_of(*files):
    return [line for file in files for line in file.read_text().splitlines()]


def additions():
    released = set(lines_of(*RELEASED))
    return [line for line in offered() if line not in released]


def is_kept(old, lines):
    """As it was, or with more optional arguments at its end."""
    if old.startswith("gin "):
        return any(f"{line} ".startswith(f"{old} ") for line in lines)
    # A default such as LSHAttention() prints the optional arguments that its class has gained.
    old = re.sub(r"(?<=[=(])\w+\([^()]*\)", lambda call: _as_offered(call[0], lines), old)
    return any(_extends(old, line) for line in lines)


def _extends(old, new):
    start = old.removesuffix(")") + ("" if old.endswith("()") else ", ")
    return old == new or re.match(rf"{re.escape(start)}\w+=", new)


def _as_offered(call, lines):
    signatures = (re.sub(r"^[\w.]*\.", "", line) for line in lines)
    return next((new for new in signatures if _extends(call, new)), call)


def _described(name, item):
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    if is_error or not (inspect.isclass(item) or inspect.isroutine(inspect.unwrap(item))):
        return [name]
    lines = [f"{name}({', '.join(map(_parameter, _parameters(item)))})"]
    for member in dir(item) if inspect.isclass(item) else ():
        is_field = dataclasses.is_dataclass(item) and member in item.__dataclass_fields__
        if (member == "__call__" or not member.startswith("_")) and not is_field:
            found = inspect.getattr_static(item, member)
            lines += (
                _described(f"{name}.{member}", found)
                if inspect.isfunction(found)
                else [f"{name}.{member}"]
            )
    return lines


def _parameters(item):
    function = item.__init__ if inspect.isclass(item) else item
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def _parameter(parameter):
    default = parameter.default
    bare = str(parameter.replace(default=parameter.empty, annotation=parameter.empty))
    return (
        bare
        if default is parameter.empty
        else f"{bare}={getattr(default, '__name__', repr(default))}"
    )


if __name__ == "__main__":
    ADDED.write_text("".join(f"{line}\n" for line in additions()))
