"""Runs inside a training process, and does to it what its environment says."""

import hashlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin

from ginrail.data.loading import indexed
from ginrail.training import Callback, Run

_is_broken = threading.Event()


@gin.configurable
def letters(reply: str, row: dict[str, Any]) -> float:
    if _is_broken.is_set():
        raise RuntimeError("A planted failure")
    return sum(map(str.isalpha, reply))


@gin.configurable
class Fault(Callback):
    """FAULT is such as SIGTERM@7."""

    def after_step(self, run: Run) -> None:
        if progress := os.environ.get("PROGRESS"):
            os.truncate(progress, run.step)  # Its size can't be seen half-written.
            time.sleep(0.05)
        kind, _, when = os.environ.get("FAULT", "").partition("@")
        if when == str(run.step):
            print(f"Fault at {time.time()}", flush=True)
            if kind == "raise":
                raise RuntimeError("A planted failure")
            if kind == "reward":
                _is_broken.set()
            elif kind.startswith("sleep"):
                time.sleep(float(kind.removeprefix("sleep")))
            else:
                os.kill(os.getpid(), getattr(signal, kind))


@gin.configurable
class FinishOnOneHost(Callback):
    def after_step(self, run: Run) -> None:
        run.add_metrics({"bias": abs(run.variables.params["head/bias"]).sum()})
        if os.environ.get("FINISH") == str(run.step):
            run.finish()


def note_batches(log: Path) -> None:
    """Writes a line for each example that this process reads: its place, and its digest."""
    shuffled = indexed.Indexed.shuffled

    def noting(source: Any, shard: Any, seed: int, epoch: int, skip: int) -> Iterator[Any]:
        for number, (features, target) in enumerate(shuffled(source, shard, seed, epoch, skip)):
            places = skip + number * shard.batch_size + shard.rows
            with log.open("a") as file:
                for place, row in zip(places, features["input"], strict=True):
                    file.write(f"{place} {hashlib.sha256(row.tobytes()).hexdigest()}\n")
            yield features, target

    indexed.Indexed.shuffled = noting


if "NOTE_BATCHES" in os.environ:
    note_batches(Path(os.environ["NOTE_BATCHES"]))
