"""The entry points, and how a process ends."""

import contextlib
import importlib.metadata
import os
import sys
import time
import traceback
from typing import Any, NoReturn

from ginrail.cli import arguments, compilation_cache
from ginrail.errors import Diverged, Interrupted, Stop, UsageError, did_you_mean, first_line

COMMANDS = {
    "train": "Train the model that a config describes, or resume its run.",
    "check": "Find the mistakes in a config, its data and its model, without training.",
    "plan": "Compile a training step for some devices, and say whether it fits.",
    "sweep": "Train a config with many settings, or resume that, and rank them.",
    "eval": "Score a run's checkpoint on held-out data.",
    "sample": "Continue, translate or classify text, classify pictures, or draw images.",
    "report": "Compare runs and sweeps on one page.",
    "export": "Write a run's weights and forward pass, for use without ginrail.",
}


def train() -> NoReturn:
    main("train")


def main(*command: str) -> NoReturn:
    _restart_with_huge_pages()
    execute([*command, *sys.argv[1:]])


def _restart_with_huge_pages() -> None:
    """On a CPU, XLA maps a step's scratch memory anew each time, and faulting it in by small pages
    takes a tenth of the step or more. glibc reads this setting only when a process starts."""
    is_debugged = sys.gettrace() is not None or "debugpy" in sys.modules
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ and not is_debugged:
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def execute(argv: list[str]) -> NoReturn:
    try:
        _dispatch(argv)
        sys.stdout.flush()
    except Stop as stop:
        label = "" if isinstance(stop, Interrupted) else "Error: "
        _leave(stop.exit_status, "\n".join([f"{label}{stop}", *getattr(stop, "__notes__", [])]))
    except KeyboardInterrupt:
        _leave(130, "Aborted. The last complete checkpoint stands.")
    except BrokenPipeError:
        os._exit(141)  # As in `ginrail sample RUN | head`.
    except Exception as error:
        _leave(1, _lost_host(error) or traceback.format_exc().rstrip())
    sys.exit(0)


def _dispatch(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if "--version" in argv:
        print("ginrail", importlib.metadata.version("ginrail"))
        return
    if name in ("--help", "-h", "help"):
        rows = [f"  {command:<8}{purpose}" for command, purpose in COMMANDS.items()]
        print("usage: ginrail COMMAND [--help], or ginrail --version\n", *rows, sep="\n")
        return
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command '{name}'.{hint}")
    command = importlib.import_module(f"ginrail.cli.{name}")
    if {"--help", "-h"} & set(argv):
        print(f"usage: {command.USAGE}\n\n{COMMANDS[name]}\n\n{arguments.help_text(command.FLAGS)}")
        return
    parsed = arguments.parse(command.FLAGS, argv[1:], command.USAGE)
    _quiet_libraries()
    compilation_cache.turn_on()
    command.run(parsed)


def _quiet_libraries() -> None:
    """Orbax alone logs 38 lines for each save. What goes wrong reaches us as an exception."""
    if not os.environ.get("GINRAIL_VERBOSE"):
        from absl import logging

        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        logging.set_verbosity(logging.FATAL)
        sys.unraisablehook = _report_unless_abandoned


def _report_unless_abandoned(report: Any) -> None:
    # After one write has failed, TensorStore reports this for each of the others.
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def _is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _lost_host(error: Exception) -> str | None:
    if _is_joined() and any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE")):
        return (
            f"Error: Lost contact with another host ({first_line(error)}).\n"
            "Its output may say why. To resume, run the same command on all hosts."
        )
    return None


def _leave(status: int, message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    if status in (Interrupted.exit_status, Diverged.exit_status):
        sys.exit(status)  # All hosts get here at the same step.
    if _is_joined():
        time.sleep(2)  # Others with the same error can still tell it, before they lose this host.
    # An orderly exit would wait for hosts, or for a hung save, that may never come.
    os._exit(status)


if __name__ == "__main__":
    main()
