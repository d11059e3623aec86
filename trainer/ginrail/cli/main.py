"""The entry points, and how a process ends."""

import contextlib
import importlib.metadata
import os
import sys
import time
import traceback
from collections.abc import Callable
from logging import CRITICAL, getLogger
from typing import Any, NoReturn

from ginrail.base.errors import (
    Diverged,
    Interrupted,
    Stop,
    UsageError,
    did_you_mean,
    first_line,
    is_lost_connection,
    is_out_of_memory,
    is_outage,
)
from ginrail.base.signals import has_abandoned_work
from ginrail.base.user_code import notes_of
from ginrail.cli import arguments, streams
from ginrail.parallel.cloud import keep_tpu_to_this_host

COMMANDS = {
    "train": "Train the model that a config describes, or resume its run.",
    "configs": "List the shipped configs, or print one to copy and edit.",
    "check": "Find the mistakes in a config, its data and its model, without training.",
    "prepare": "Tokenise a config's data once, into a folder or a bucket that hosts share.",
    "plan": "Compile a training step for some devices, and say whether it fits.",
    "sweep": "Train a config with many settings, or resume that, and rank them.",
    "status": "List the runs and sweeps under a folder, and how far each has got.",
    "batch": "Show the examples of one step of a run, with their sources and losses.",
    "eval": "Score a run's checkpoint on held-out data.",
    "sample": "Continue, translate or classify text, classify pictures, or draw images.",
    "report": "Compare runs and sweeps on one page.",
    "export": "Write a run's weights and forward pass, for use without ginrail.",
}
EXAMPLES = {
    "train": "train --config=reformer.gin --data=my.txt --gin.Trainer.steps=500",
    "configs": "ginrail configs reformer.gin > mine.gin",
    "check": "ginrail check --config=reformer.gin --data=my.txt",
    "prepare": "ginrail prepare --config=reformer.gin --data=my.txt --output=prepared",
    "plan": "ginrail plan --config=decoder_1b.gin --topology=v5e:4x4",
    "sweep": "ginrail sweep --config=reformer_tiny.gin --sweep=grid.yaml --workers=2",
    "status": "ginrail status runs",
    "batch": "ginrail batch runs/reformer --step=120",
    "eval": "ginrail eval runs/reformer --checkpoint=best",
    "sample": "ginrail sample runs/reformer --prompt='The ' --max_tokens=200",
    "report": "ginrail report runs/reformer runs/reformer_tiny --output=report.html",
    "export": "ginrail export runs/reformer --output=exported",
}


def train() -> NoReturn:
    launch("train")


def launch(*command: str) -> NoReturn:
    """The installed commands. Unlike a script that calls `main`, they can safely start again.

    On a CPU, XLA maps a step's scratch memory anew each time, and faulting it in by small pages
    takes a tenth of the step. glibc reads its setting for huge ones only when a process starts.
    """
    is_direct = sys.orig_argv[1:] == sys.argv  # And so under no debugger.
    if is_direct and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        os.execv(sys.executable, [sys.executable, *sys.argv])
    main(*command)


def main(*command: str) -> NoReturn:
    execute([*command, *sys.argv[1:]])


def execute(argv: list[str]) -> NoReturn:
    streams.protect(results_too=argv[:1] == ["train"])
    exit_with(run(argv))


def exit_with(status: int) -> NoReturn:
    if status in (0, Interrupted.exit_status, Diverged.exit_status) and not has_abandoned_work():
        sys.exit(status)  # All hosts get here at the same step.
    if _is_joined():
        time.sleep(2)  # Others with the same error can still tell it, before they lose this host.
    # An orderly exit would wait for hosts, or for a hung save, that may never come.
    os._exit(status)


def run(argv: list[str]) -> int:
    """Runs a command, and returns its exit status."""
    return status_of(lambda: _dispatch(argv))


def status_of(
    action: Callable[[], None], on_error: Callable[[Exception], None] = lambda _: None
) -> int:
    """Tells the user of any error."""
    try:
        action()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _told(130, "Aborted. The last complete checkpoint is intact.")
    except BrokenPipeError:
        return 141  # As in `ginrail sample RUN | head`.
    except Exception as error:
        status = _told(error.exit_status if isinstance(error, Stop) else 1, _message_for(error))
        on_error(error)
        return status
    return 0


def _dispatch(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if "--version" in argv:
        print("ginrail", importlib.metadata.version("ginrail"))
        return
    if name in ("--help", "-h", "help"):
        rows = [f"  {command:<9}{purpose}" for command, purpose in COMMANDS.items()]
        print("usage: ginrail COMMAND [--help], or ginrail --version\n", *rows, sep="\n")
        return
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command '{name}'.{hint}")
    command = importlib.import_module(f"ginrail.cli.{name}")
    if {"--help", "-h"} & set(argv):
        parts = COMMANDS[name], arguments.help_text(command.FLAGS), f"example: {EXAMPLES[name]}"
        print(f"usage: {command.USAGE}", *parts, sep="\n\n")
        return
    flags, names = arguments.parse(command.FLAGS, argv[1:], command.USAGE)
    quiet_libraries()
    if "coordinator" not in flags and not getattr(flags, "topology", None):
        keep_tpu_to_this_host()
    command.run(flags, *names)


def quiet_libraries() -> None:
    """Orbax alone logs 38 lines for each save. What goes wrong reaches us as an exception."""
    if not os.environ.get("GINRAIL_VERBOSE"):
        from absl import logging

        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        logging.set_verbosity(logging.FATAL)
        getLogger("gcsfs").setLevel(CRITICAL)
        sys.unraisablehook = _report_unless_abandoned
        # For loky's process that frees the tokenising workers' locks after a signal, and says so.
        sys.warnoptions.append("ignore:resource_tracker")


def _report_unless_abandoned(report: Any) -> None:
    # After one write has failed, TensorStore reports this for each of the others.
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def _is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _message_for(error: Exception) -> str:
    """A traceback wouldn't explain a failure of the machine or of a server."""
    if isinstance(error, Stop):
        label = "" if isinstance(error, Interrupted) else "Error: "
        return "\n".join([f"{label}{error}", *notes_of(error)])
    reason, is_verbose = first_line(error), os.environ.get("GINRAIL_VERBOSE")
    if _is_joined() and is_lost_connection(error):
        return (
            f"Error: Lost contact with another host ({reason}).\n"
            "Its output may say why. To resume, run the same command on all hosts."
        )
    if is_out_of_memory(error) and not is_verbose:
        return f"Error: Out of memory: {reason}. Use a smaller batch or length."
    if is_outage(error) and not is_verbose:
        return f"Error: A disk or a server failed: {reason}. Run the same command again."
    return "".join(traceback.format_exception(error)).rstrip()


def _told(status: int, message: str) -> int:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    return status


if __name__ == "__main__":
    main()
