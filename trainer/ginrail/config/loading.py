"""Loading a config into gin, once nothing is wrong with it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gin

from ginrail.config import registry
from ginrail.config.reading import read_file, read_flag
from ginrail.config.statements import Binding, Import, Reference, located, map_leaves
from ginrail.config.usage import bindings_in_use
from ginrail.config.values import expanded, with_checked_values, with_known_names
from ginrail.errors import UsageError


def load_config(
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    bindings: Sequence[str] = (),
    data: str | None = None,
) -> None:
    """Replaces gin's config, so that `Trainer()` is the trainer that it describes.

    Later files win, `bindings` such as 'Trainer.steps=10' win over files, and `data` takes the
    place of the data's path.
    """
    names = [files] if isinstance(files, str | os.PathLike) else files
    statements = [statement for name in names for statement in read_file(os.fspath(name))]
    imports = [statement for statement in statements if isinstance(statement, Import)]
    written = [statement for statement in statements if isinstance(statement, Binding)]
    written += map(read_flag, bindings)

    modules = [statement.module for statement in imports]
    folders = _import(imports, [b.value for b in written if b.key == "imports.folders"])
    written = [with_known_names(b, modules) for b in written if b.key != "imports.folders"]
    written = [_with_short_names(binding) for binding in written]
    if data is not None:
        written.append(_data_binding(data, {b.key: b for b in written}, modules))
    used = with_checked_values(bindings_in_use(written, modules), modules)

    gin.clear_config()
    lines = [f"import {module}" for module in modules] + ["Trainer.seed = 0"]
    lines += [f"imports.folders = {folders!r}"] if folders else []
    gin.parse_config([*lines, *map(str, used.values())])


def _import(imports: Sequence[Import], saved_folders: Sequence[Any]) -> list[str]:
    """Returns the folders in which the user's own modules were found."""
    saved = [folder for folders in saved_folders for folder in folders]
    found = []
    for statement in imports:
        with located(statement.where):
            folders = [statement.folder, *saved, str(Path.cwd())]
            found.append(registry.import_module(statement.module, folders))
    return sorted({folder for folder in found if folder})


def _with_short_names(binding: Binding) -> Binding:
    """Spells ginrail.MLP as MLP where that is no other name, so that equal keys look equal."""

    def short(selector: str) -> str:
        name = selector.rpartition(".")[2]
        try:
            return (
                name if gin.get_configurable(name) is gin.get_configurable(selector) else selector
            )
        except (KeyError, ValueError):
            return selector

    def shortened(leaf: Any) -> Any:
        return replace(leaf, selector=short(leaf.selector)) if isinstance(leaf, Reference) else leaf

    selector = short(binding.selector) if binding.parameter else binding.selector
    return replace(binding, selector=selector, value=map_leaves(shortened, binding.value))


def _data_binding(path: str, bindings: dict[str, Binding], modules: Sequence[str]) -> Binding:
    data = (
        expanded(bindings["Trainer.data"].value, bindings) if "Trainer.data" in bindings else None
    )
    if isinstance(data, Reference) and "path" in registry.parameters(
        registry.find(data.selector, modules)
    ):
        return Binding(data.scope, data.selector, "path", path, "--data")
    raise UsageError(
        f"--data sets the `path` of Trainer.data, but that is {data}, which has none. "
        "Bind Trainer.data to @Text() or @Images()."
    )
