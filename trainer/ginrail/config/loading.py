"""Loading a config into gin, once nothing is wrong with it."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gin

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Trait
from ginrail.base.user_code import explained
from ginrail.config import defaults, registry
from ginrail.config.budgets import without_outranked_budgets
from ginrail.config.importing import NOTES, import_all
from ginrail.config.reading import bindings_in, read_files, read_flag
from ginrail.config.statements import Binding, Reference, located
from ginrail.config.teachers import teacher_bindings
from ginrail.config.usage import bindings_in_use
from ginrail.config.values import expanded, with_checked_values, with_known_names
from ginrail.runs.folder import RunFolder
from ginrail.training import Trainer
from ginrail.training.bindings import selectors_in
from ginrail.training.defaults import parameters_of
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.options import Options
from ginrail.training.settings import traits_of_option

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Flags = Sequence[str | Binding]


def load_config(files: Files, bindings: Sequence[str] = (), data: str | None = None) -> None:
    """Replaces gin's config, so that `Trainer()` is the trainer that it describes.

    Args:
        files: a path or the name of a shipped config, or a list of them. Later files win.
        bindings: such as `'Trainer.steps=10'`. They win over the files.
        data: replaces the `path` of `Trainer.data`.
    """
    load(files, bindings, data)


@dataclass(frozen=True)
class Config:
    """What was loaded into gin, and where each binding was written."""

    bindings: dict[str, Binding]
    modules: list[str]
    # The keys that nothing refers to, but that the user's code may call for.
    unproven: set[str]

    def trainer(self, **arguments: Any) -> Trainer:
        with self.locating(), explained("The config can't be built"):
            return Trainer(**arguments).resolved()

    def options(self, **arguments: Any) -> Options:
        """The Trainer's arguments, for using a run without training it."""
        with self.locating(), explained("The config can't be built"):
            options = Options(**gin.get_bindings(Trainer) | arguments)
            options.passed = set(arguments)  # The others are the config's.
            return options.resolved()

    def traits(self, binding: Binding) -> set[Trait]:
        if not binding.parameter:
            return traits_of_option(None, binding.key, None)
        found = registry.find(binding.selector)
        parameter = parameters_of(found).get(binding.parameter)
        return traits_of_option(found, binding.parameter, parameter and parameter.annotation)

    def require_effect(self, trainer: Trainer) -> None:
        """Runs the user's code without compiling it, to see which of its bindings it takes."""
        theirs = [
            binding
            for binding in self.bindings.values()
            if binding.parameter and not registry.is_ours(registry.find(binding.selector))
        ]
        if theirs:  # The step passes the optimizer what is bound to it.
            is_input = Nontrainable(trainer).is_input
            theirs = [x for x in theirs if not is_input(x.target, x.parameter)]
        if not theirs:
            return
        with self.locating():
            trainer.preflight()
        operative = gin.operative_config_str()
        taken = bindings_in(operative, "The operative config")
        for binding in theirs:
            if any(_is_of(binding, x.target) for x in taken if x.parameter == binding.parameter):
                continue
            if any(_is_of(binding, target) for target in selectors_in(operative)):
                why = f"its caller passes {binding.parameter}. Drop that argument, or the binding"
            elif binding.key in self.unproven:
                why = f"the run never calls {binding.target}. Use it, or remove the binding"
            else:
                continue
            raise UsageError(f"{binding.where}: {binding.key} has no effect, since {why}.")

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the file and line to a mistake that begins with a binding's key."""
        try:
            yield
        except UsageError as error:
            message = error.message
            if binding := self.bindings.get(message.partition(" ")[0]):
                message = f"{binding.where}: {message}"
            short = UsageError(message)
            short.__notes__ = getattr(error, "__notes__", [])
            raise short from None


def load(
    files: Files,
    flags: Flags = (),
    data: str | None = None,
    untrusted: RunFolder | None = None,
    dropped: Collection[str] = (),
) -> Config:
    """The config of an `untrusted` folder imports only what its user's own run did. Bindings
    of the `dropped` keys are left out."""
    names = [os.fspath(x) for x in ([files] if isinstance(files, str | os.PathLike) else files)]
    try:
        return _load(names, flags, data, untrusted, dropped)
    except RecursionError:
        raise UsageError(
            f"{names[-1]}: Its macros or references nest too deeply. Flatten them."
        ) from None


def _load(
    names: list[str],
    flags: Flags,
    data: str | None,
    untrusted: RunFolder | None,
    dropped: Collection[str],
) -> Config:
    statements = read_files(names)
    written = defaults.bindings_with_old_defaults(statements)
    written += (read_flag(flag) if isinstance(flag, str) else flag for flag in flags)

    modules, folders = import_all(statements, untrusted)
    written = [with_known_names(b, modules) for b in written if b.key not in NOTES]
    written = [b for b in written if b.key not in dropped]
    if data is not None:
        written.append(_data_binding(data, {b.key: b for b in written}))
    used, unproven = bindings_in_use(written, names[-1])
    used = without_outranked_budgets(with_checked_values(used, written))
    used |= {binding.key: binding for binding in teacher_bindings(used)}

    gin.clear_config()
    lines = [f"import {module}" for module in modules] + ["ginrail.Trainer.seed = 0"]
    lines += [f"ginrail.imports.folders = {folders!r}"] if folders else []
    gin.parse_config(lines)
    for binding in used.values():
        with located(binding.where), explained("Gin rejects this"):
            gin.parse_config(str(binding))
    return Config(used, modules, unproven)


def _is_of(binding: Binding, called: str) -> bool:
    """Whether it applies to a configurable that was called, which gin names with its scope."""
    scope, _, selector = called.rpartition("/")
    is_named = selector.rpartition(".")[2] == binding.selector.rpartition(".")[2]
    return is_named and binding.applies_in(scope)


def _data_binding(path: str, bindings: dict[str, Binding]) -> Binding:
    data = bindings.get("Trainer.data") and expanded(bindings["Trainer.data"].value, bindings)
    if isinstance(data, Reference) and "path" in parameters_of(registry.find(data.selector)):
        return Binding(data.scope, data.selector, "path", path, "--data")
    raise UsageError(
        f"--data sets the `path` of Trainer.data, but that is {data}, which has none. "
        "Bind Trainer.data to @Text() or @Images(), or bind the path that you mean."
    )
