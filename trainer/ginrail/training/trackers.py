"""Where rows of metrics go: metrics.jsonl, TensorBoard and the user's own trackers."""

import contextlib
import json
import math
import queue
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ginrail.background import started
from ginrail.errors import first_line
from ginrail.paths import as_path, write_whole
from ginrail.training.console import warn
from ginrail.training.recipe import Tracker
from ginrail.training.record import Record
from ginrail.training.run_folder import RunFolder

# How long the end of a run waits for a user's tracker.
CLOSE_SECONDS = 60


class Guarded:
    """A user's tracker, on a thread of its own: it can fail or hang, and the run goes on."""

    def __init__(self, tracker: Tracker, folder: RunFolder, start: Record) -> None:
        self._tracker, self._has_failed = tracker, False
        self._rows: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._serving = started(lambda: self._serve(str(folder.path), start.step))

    def write(self, row: Mapping[str, Any]) -> None:
        self._rows.put(dict(row))

    def close(self) -> None:
        self._rows.put(None)
        try:
            self._serving.result(CLOSE_SECONDS)
        except TimeoutError:
            warn(f"Left {type(self._tracker).__name__} unfinished after {CLOSE_SECONDS} s.")

    def _serve(self, folder: str, step: int) -> None:
        self._call("start", folder, step)
        for row in iter(self._rows.get, None):
            self._call("write", row)
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        try:
            if hasattr(self._tracker, method):
                getattr(self._tracker, method)(*arguments)
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                name = f"{type(self._tracker).__name__}.{method}"
                warn(f"{name} failed: {first_line(error)}. The run goes on, and keeps calling it.")
            self._has_failed = True


class JsonLines:
    """It drops the rows that came after the checkpoint, which the resumed run logs again."""

    def __init__(self, folder: RunFolder, start: Record) -> None:
        stored = folder.path / "metrics.jsonl"
        rows = rows_in(stored.read_bytes()) if stored.exists() else []
        kept = "".join(f"{as_json(row)}\n" for row in rows if _is_before(row, start))
        if rows and start.step == 0:
            copy = folder.keep_earlier(stored.name)
            warn(f"This folder has no checkpoint, so its run starts again. Its log is now {copy}.")
        write_whole(as_path(folder.logs / stored.name), kept.encode())
        self._file = (folder.logs / stored.name).open("ab", buffering=0)

    def write(self, row: Mapping[str, Any]) -> None:
        self._file.write(as_json(row).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    """Scalars named split/metric. It writes at once: SummaryWriter's queue loses events to a
    kill, and hangs on a full disk."""

    def __init__(self, folder: RunFolder, start: Record) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        directory = Path(folder.logs, "tensorboard")
        directory.mkdir(exist_ok=True)
        self._event = Event
        self._writer = EventsWriter(str(directory / "events"), f".{uuid.uuid4().hex[:8]}")
        self._add(0, file_version="brain.Event:2")
        # This tells TensorBoard to forget what earlier files have from this step on.
        self._add(start.step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Mapping[str, Any]) -> None:
        values = [
            {"tag": f"{row['split']}/{name}", "simple_value": value}
            for name, value in row.items()
            if name not in ("step", "split")
        ]
        self._add(row["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **contents: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **contents))
        self._writer.flush()


def as_json(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    )


def rows_in(log: bytes) -> list[dict[str, Any]]:
    """Of a metrics.jsonl, whose last line a kill may have cut short."""
    rows = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            if {"step", "split"} <= set(row := json.loads(line)):
                rows.append(row)
    return rows


def _is_before(row: Mapping[str, Any], start: Record) -> bool:
    is_pending = row["split"] == "eval" and not start.is_evaluated
    return row["step"] < start.step or (row["step"] == start.step and not is_pending)
