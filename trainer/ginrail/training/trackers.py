"""Where rows of metrics go: metrics.jsonl and TensorBoard."""

import json
import math
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from ginrail.paths import as_path, write_whole
from ginrail.training.console import warn
from ginrail.training.record import Record
from ginrail.training.run_folder import RunFolder


class Tracker(Protocol):
    def write(self, row: Mapping[str, Any]) -> None:
        """Takes a flat row with 'step' and 'split'."""

    def close(self) -> None: ...


class JsonLines:
    """It drops the rows that came after the checkpoint, which the resumed run logs again."""

    def __init__(self, folder: RunFolder, start: Record) -> None:
        stored = folder.path / "metrics.jsonl"
        lines = stored.read_bytes().splitlines() if stored.exists() else []
        kept = list(_until(lines, start))
        if lines and start.step == 0:
            copy = folder.keep_earlier(stored.name)
            warn(f"This folder has no checkpoint, so its run starts again. Its log is now {copy}.")
        write_whole(as_path(folder.logs / stored.name), b"".join(line + b"\n" for line in kept))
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


def _until(lines: list[bytes], start: Record) -> Iterator[bytes]:
    for line in lines:
        try:
            row = json.loads(line)
            is_pending = row["split"] == "eval" and not start.is_evaluated
            if row["step"] < start.step or (row["step"] == start.step and not is_pending):
                yield line
        except (ValueError, KeyError, TypeError):
            continue  # A kill can cut the last line short.
