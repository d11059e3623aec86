"""Flags: those that commands share, their help, and parsing with short errors."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from absl import flags

from ginrail.base.errors import UsageError
from ginrail.base.other_names import option_for

# The flags of other trainers that are flags here too.
_OTHER_FLAGS = {"config_file": "config", "gin_file": "config", "gin_bindings": "gin_param"}
_OTHER_FLAGS |= {"dataset": "data", "data_dir": "data", "model_dir": "output_dir"}


class Flag(NamedTuple):
    # As the help shows it, such as 'output=DIR'. Without a value it is a switch.
    form: str
    help: str
    default: Any = None
    parser: Any = flags.ArgumentParser()
    repeats: bool = False

    @property
    def name(self) -> str:
        return self.form.partition("=")[0]

    def in_absl(self) -> Any:
        if self.form == self.name:
            return flags.BooleanFlag(self.name, False, self.help)
        kind = flags.MultiFlag if self.repeats else flags.Flag
        return kind(self.parser, flags.ArgumentSerializer(), self.name, self.default, self.help)


JSON = Flag("json", "Print the result as one JSON object.")
DATA = Flag("data=PATH", "A file, a folder or tfds:NAME, in place of the config's data.")
_BINDING = Flag(
    "gin_param=A.b=1", "A binding that wins over files. In short: --gin.A.b=1.", [], repeats=True
)
_FILES = "A gin file, or a shipped one such as reformer.gin. Later ones win."
CONFIG = [Flag("config=FILE", _FILES, [], repeats=True), _BINDING, DATA]
CHECKPOINT = [
    Flag(
        "checkpoint=WHICH", "latest, best, a step, or steps to average, as in 16,18,20.", "latest"
    ),
    Flag("trust_code", "Let a folder that you didn't make import its code."),
    Flag("accept_changes", "Go on even if an edit has changed your model."),
    _BINDING,
]
HOSTS = [
    Flag("coordinator=HOST:PORT", "The address of process 0, to join several hosts by hand."),
    Flag("num_processes=N", "How many processes join.", parser=flags.IntegerParser()),
    Flag("process_id=N", "This process's number, from 0.", parser=flags.IntegerParser()),
]


def parse(known: Sequence[Flag], argv: Sequence[str], usage: str) -> tuple[Any, list[str]]:
    """The flags' values, and what stands for RUN, RUN..., [NAME] or [FOLDER] in the `usage`."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for flag in known:
        values[flag.name] = flag.in_absl()
    try:
        names = values(["ginrail", *map(_spelt_out, argv)])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = _hint_for(error.flagname, error.flagvalue.partition("=")[2] or "...", list(values))
        raise UsageError(f"There is no flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise UsageError(f"{error}\nusage: {usage}") from None
    if problem := _departure_from(usage, values, names):
        raise UsageError(f"{problem}.\nusage: {usage}")
    return values, names


def help_text(known: Sequence[Flag]) -> str:
    width = min(100, max(60, shutil.get_terminal_size().columns))
    return "\n".join(
        textwrap.fill(
            flag.help + (f" Default: {flag.default}." if flag.default or flag.default == 0 else ""),
            width,
            initial_indent=f"  --{flag.form:<23}",
            subsequent_indent=" " * 27,
            break_on_hyphens=False,
        )
        for flag in known
    )


def _departure_from(usage: str, values: Any, names: list[str]) -> str:
    words = usage.split()
    most = len(names) if "RUN..." in words else len({"RUN", "[NAME]", "[FOLDER]"} & set(words))
    if len(names) > most:
        return f"Didn't expect '{names[most]}'"
    if not names and {"RUN", "RUN..."} & set(words):
        return "Name a run folder"
    if "config" in values and not values.config and not getattr(values, "list", False):
        return "Name a config, as in --config=reformer.gin"
    required = re.findall(r"(?<= --)\w+(?==)", usage.partition("[")[0])
    return next((f"Give --{name}" for name in required if values[name].value is None), "")


def _hint_for(name: str, value: str, known: list[str]) -> str:
    # Without their dashes, which would make any two names look alike.
    alike = get_close_matches(name, known, 1, 0.8) + [x for x in known if x.startswith(f"{name}_")]
    if (close := _OTHER_FLAGS.get(name) or next(iter(alike), "")) in known:
        return f" Did you mean '--{close}'?"
    if "gin_param" not in known:
        return f" It takes --{', --'.join(known)}."
    if option := option_for(name):
        return f" Use {option}. To set a binding, write --gin.{option.key}=..."
    key = name if "." in name or name.isupper() else f"Trainer.{name}"
    return f" To set a binding, write --gin.{key}={value}"


def _spelt_out(argument: str) -> str:
    if argument.startswith("--gin."):
        return f"--gin_param={argument.removeprefix('--gin.')}"
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument
