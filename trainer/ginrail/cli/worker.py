"""A sweep's worker, which trains trial after trial. On a pod each host has one, and all do alike.

Its first imports are few, so that it is soon listening to its sweep.
"""

import contextlib
import gc
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from ginrail.base.errors import UsageError
from ginrail.base.paths import as_path
from ginrail.base.signals import abandonable, has_abandoned_work, stop_requests, was_ever_signalled
from ginrail.cli import main, streams
from ginrail.sweeps.workers.messages import AGAIN, STOP, TRIAL_CONFIG, End, Ready, Request

if TYPE_CHECKING:
    from ginrail.sweeps.workers.leftovers import Baseline

Inbox = queue.SimpleQueue[Any]
# For threads that a trial has left, and that would hold up the exit for ever.
EXIT_SECONDS = 10


def _listen(sweep: Connection, inbox: Inbox, stop: threading.Event) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            if (message := sweep.recv()) == STOP:
                stop.set()
                continue
            stop.clear()  # That was for an earlier trial, unless it came from a signal.
            if was_ever_signalled():
                stop.set()
            inbox.put(message)
    os._exit(AGAIN.status)  # At once, so that the folder is free for the next sweep.


def _serve(sweep: Connection, inbox: Inbox) -> End:
    gc.disable()
    # It sets a variable as it is imported, which mustn't count as a trial's doing.
    import tensorboardX  # noqa: F401

    from ginrail.cli.runs import join_hosts
    from ginrail.config.importing import import_all
    from ginrail.config.reading import read_files
    from ginrail.parallel import compilation_cache, hosts
    from ginrail.sweeps.workers.leftovers import Baseline

    gc.freeze()
    gc.enable()

    setup = inbox.get()
    _write_to(setup.log)
    modules, _ = import_all(read_files(setup.configs))
    join_hosts(setup)
    compilation_cache.turn_on()
    hosts.require_alike("command", setup.command)
    sweep.send(Ready(hosts.is_primary(), [x and End(*x) for x in hosts.exchange(setup.last)]))

    baseline = Baseline(modules)
    while not (end := _next(inbox, baseline)).is_last:
        sweep.send(end)
    if not has_abandoned_work() and (end.ends_pod or not end.is_crash):
        hosts.leave()
    return end


def _next(inbox: Inbox, baseline: "Baseline") -> End:
    """Does what host 0's sweep asks for next, on all hosts."""
    from ginrail.parallel import hosts

    asked = None
    while asked is None:
        with contextlib.suppress(queue.Empty):  # No host waits for long in a collective.
            asked = inbox.get(timeout=1) if hosts.is_primary() else None
        asked = hosts.exchange(asked)[0]
        if hosts.anyone(was_ever_signalled()):
            asked = AGAIN.status
    if isinstance(asked, int):
        return End(asked, is_last=True, ends_pod=True)
    request = Request(*asked)
    if hosts.is_primary():
        _write_to(request.log)
    if not hosts.is_alone() and (problem := _unseen(request)):
        return End(UsageError.exit_status, problem, is_last=True, ends_pod=True)
    if hosts.anyone(baseline.is_edited):
        return AGAIN._replace(is_last=True)
    return _trial(request, baseline)


def _trial(request: Request, baseline: "Baseline") -> End:
    import gin

    from ginrail.cli.runs import print_metrics
    from ginrail.config.loading import load
    from ginrail.parallel import hosts
    from ginrail.training.sharing import users_steps

    loaded = ""

    def train() -> End:
        nonlocal loaded
        with abandonable():
            config = load(as_path(request.folder) / TRIAL_CONFIG)
            loaded = gin.config_str()
            branch = {"branch_from": request.origin} if request.origin else {}
            trainer = config.trainer(output_dir=request.folder, **branch)
            config.require_effect(trainer)
        with config.locating():
            row = trainer.train(request.accept_changes, request.profile, request.until)
            print_metrics(row, json=True)
        return End(0)

    with users_steps() as keep:
        end = _end_of(train)
    if end.is_last:
        return end
    leftover = "changed gin's bindings" if gin.config_str() != loaded else baseline.leftover()
    if leftover:
        print(f"A new worker takes over, since this trial {leftover}.", file=sys.stderr)
    if not baseline.restore() and not baseline.code_reads_gin:
        keep()
    return end._replace(is_last=hosts.anyone(bool(leftover)))


def _end_of(action: Callable[[], End]) -> End:
    """An error is told as `train` tells it. After a crash, the process can't be trusted."""
    ends: list[End] = []
    errors: list[Exception] = []
    status = main.status_of(lambda: ends.append(action()), errors.append)
    if ends:
        return ends[0]
    end = End.of_error(status, errors[0]) if errors else End(status, f"exit status {status}")
    if has_abandoned_work():
        return end._replace(is_last=True, ends_pod=was_ever_signalled())
    return end._replace(is_last=end.is_crash)


def _unseen(request: Request) -> str:
    from ginrail.parallel import hosts
    from ginrail.runs.claim import VISIBLE_SECONDS

    for _ in range(VISIBLE_SECONDS):
        if not hosts.anyone(not (as_path(request.folder) / TRIAL_CONFIG).exists()):
            return ""
        time.sleep(1)
    return f"Not all hosts see {request.folder}. Give --output_dir a bucket or a shared disk."


def _write_to(log: str | None) -> None:
    if log:
        sys.stdout.flush()
        with open(log, "ab") as file:  # noqa: PTH123
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)


def run(pipe: int, cores: list[int]) -> None:
    if cores:  # Before any thread starts, so that all inherit it.
        os.sched_setaffinity(0, cores)
    os.set_inheritable(pipe, False)
    streams.protect(results_too=True)
    main.quiet_libraries()
    sweep, inbox = Connection(pipe), Inbox()
    with stop_requests() as stop:
        threading.Thread(target=_listen, args=[sweep, inbox, stop], daemon=True).start()
        end = _end_of(lambda: _serve(sweep, inbox))
        sweep.send(end._replace(is_last=True))
        signal.alarm(EXIT_SECONDS)
        main.exit_with(int(end.is_crash and not end.ends_pod))


if __name__ == "__main__":
    run(*map(json.loads, sys.argv[1:]))
