"""Runs inside a training process, and does to it what its environment says."""

import hashlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin

from ginrail.data import indexed


@gin.configurable
def fault(history: Any, step: int) -> dict[str, float]:
    """A schedule, since one is called at every step. FAULT is such as SIGTERM@7."""
    kind, _, when = os.environ.get("FAULT", "").partition("@")
    if when == str(step):
        print(f"Fault at {time.time()}", flush=True)
        if kind == "raise":
            raise RuntimeError("A planted failure")
        if kind.startswith("sleep"):
            time.sleep(float(kind.removeprefix("sleep")))
        else:
            os.kill(os.getpid(), getattr(signal, kind))
    return {}


def note_batches(log: Path) -> None:
    """Writes a line for each example that this process reads: its place, and its digest."""
    shuffled = indexed.Indexed.shuffled

    def noting(source: Any, share: Any, seed: int, epoch: int, skip: int) -> Iterator[Any]:
        for number, (features, target) in enumerate(shuffled(source, share, seed, epoch, skip)):
            places = skip + number * share.batch_size + share.rows
            with log.open("a") as file:
                for place, row in zip(places, features["input"], strict=True):
                    file.write(f"{place} {hashlib.sha256(row.tobytes()).hexdigest()}\n")
            yield features, target

    indexed.Indexed.shuffled = noting


if "NOTE_BATCHES" in os.environ:
    note_batches(Path(os.environ["NOTE_BATCHES"]))
