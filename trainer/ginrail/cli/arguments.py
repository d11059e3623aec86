"""Flags: those that commands share, and parsing with short errors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from absl import flags

from ginrail.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Arguments:
    flags: Any
    # What stands for RUN or RUN... in the command's usage.
    runs: list[str]


def new_flags(
    config: bool = False,
    data: bool = False,
    hosts: bool = False,
    checkpoint: bool = False,
    bindings: bool = True,
) -> Any:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    define = {"flag_values": values}
    if config:
        flags.DEFINE_multi_string(
            "config",
            [],
            "A gin file, or a shipped one such as reformer.gin. Later ones win.",
            **define,
        )
    if bindings:
        flags.DEFINE_multi_string(
            "gin_param",
            [],
            "A binding, 'A.b=1', that wins over files. In short: --gin.A.b=1.",
            **define,
        )
    if checkpoint:
        flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", **define)
    if data:
        flags.DEFINE_string(
            "data", None, "A file, a folder or tfds:NAME, in place of the config's data.", **define
        )
    if hosts:
        flags.DEFINE_string(
            "coordinator", None, "HOST:PORT of process 0, to join by hand.", **define
        )
        flags.DEFINE_integer("num_processes", None, "How many processes join.", **define)
        flags.DEFINE_integer("process_id", None, "This process's number, from 0.", **define)
    flags.DEFINE_bool("json", False, "Print the result as one JSON object.", **define)
    return values


def parse(values: Any, argv: Sequence[str], usage: str) -> Arguments:
    try:
        rest = values(["ginrail", *map(_spelt_out, argv)])[1:]
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        hint = did_you_mean(f"--{name}", [f"--{known}" for known in values])
        hint = (
            hint
            or f" To set a binding, write --gin.{name if '.' in name else 'Trainer.' + name}=..."
        )
        raise UsageError(f"There is no flag --{name}.{hint}") from None
    except flags.Error as error:
        raise UsageError(f"{error}\nusage: {usage}") from None
    wanted = max(1, len(rest)) if "RUN..." in usage.split() else usage.split().count("RUN")
    if len(rest) != wanted:
        problem = f"Didn't expect '{rest[wanted]}'" if len(rest) > wanted else "Name a run folder"
        raise UsageError(f"{problem}.\nusage: {usage}")
    if "config" in values and not values.config and not getattr(values, "list", False):
        raise UsageError(f"Name a config, as in --config=reformer.gin.\nusage: {usage}")
    for name in re.findall(r"(?<= --)\w+(?==)", usage.partition("[")[0]):
        if values[name].value is None:
            raise UsageError(f"Give --{name}.\nusage: {usage}")
    return Arguments(values, rest)


def help_text(values: Any) -> str:
    def row(flag: Any) -> str:
        default = f" Default: {flag.default!r}." if flag.default not in (None, False, []) else ""
        return f"  --{flag.name:<16}{flag.help.partition(';')[0]}{default}"

    return "\n".join(row(values[name]) for name in values)


def _spelt_out(argument: str) -> str:
    if argument.startswith("--gin."):
        return f"--gin_param={argument.removeprefix('--gin.')}"
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument
