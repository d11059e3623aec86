"""What a checkpoint depends on besides its arrays, and whether that is still as it was."""

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path

from ginrail.data.interface import spec_of
from ginrail.parallel.messages import warn
from ginrail.ranges import Trait
from ginrail.runs.folder import vocabulary_of
from ginrail.runs.record import Record, changes_between, digests
from ginrail.runs.stored import StoredRun
from ginrail.training.options import Options
from ginrail.training.settings import settings_of
from ginrail.user_code import is_users


def code_digests(modules: Iterable[str]) -> dict[str, str]:
    """Of those modules that are the user's own, and of the user's others that they import from."""
    sources, waiting = {}, list(modules)
    while waiting:
        if (name := waiting.pop()) not in sources and (file := _users_file(name)):
            sources[name] = file.read_bytes().replace(b"\r\n", b"\n")
            for item in list(vars(sys.modules[name]).values()):
                if inspect.ismodule(item):
                    waiting.append(item.__name__)
                elif inspect.isclass(item) or inspect.isfunction(item):
                    waiting.append(item.__module__)
    return digests(sources)


def warn_of_changed_code(record: Record) -> None:
    now = code_digests(record.code)
    if changed := [name for name, digest in record.code.items() if now.get(name, digest) != digest]:
        files = ", ".join(str(_users_file(name)) for name in changed)
        warn(f"Your code has changed since step {record.step} was saved: {files}.")


def check_dependencies(options: Options, run: StoredRun) -> None:
    """For a checkpoint that is about to be used. Opening it has checked the tokenizer's files."""
    record, tokenizer = run.record, spec_of(options.data).tokenizer
    if record.artifacts is None and tokenizer is not None:
        vocabulary_of(tokenizer, run.artifacts, options.output_dir)  # It must at least be there.
    warn_of_changed_code(record)
    if not record.settings:  # A pretrained model has none.
        return
    settings = settings_of(options)
    changes = [
        line
        for name, line in changes_between(record.settings, settings.values, "default").items()
        if name in settings.of_model and not settings.has(name, Trait.MAY_CHANGE)
    ]
    if changes:
        warn(
            f"The model differs from the one that step {record.step} trained: {'; '.join(changes)}."
        )


def _users_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return Path(file) if is_users(module, file) and Path(file).is_file() else None
