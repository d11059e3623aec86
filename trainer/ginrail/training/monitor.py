"""Reading the steps' reports, a step behind so that the devices never wait."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

import jax

from ginrail.errors import Diverged
from ginrail.training.console import warn
from ginrail.training.record import Record, Row
from ginrail.training.step import Report


class Monitor:
    """Counts skipped updates, and measures the speed of training alone."""

    def __init__(self, record: Record, watched: Sequence[str], max_skipped: int, unit: str) -> None:
        self._record, self._watched = record, watched
        self._max_skipped, self._unit = max_skipped, unit
        self._unread: deque[tuple[int, Report]] = deque()
        self._first_fault = ""
        self._restart()

    def add(self, step: int, report: Report) -> None:
        self._unread.append((step, report))
        self._read(leaving=1)

    def row(self) -> Row:
        """The last step's figures, and the speed since the last row."""
        self._read(leaving=0)
        seconds = time.perf_counter() - self._since
        row = {
            "loss": float(self._last.loss),
            "gradient_norm": float(self._last.gradient_norm),
            "skipped_updates": self._record.skipped,
            "steps_per_second": self._steps / seconds,
            f"{self._unit}_per_second": self._targets / seconds,
            "input_wait": self._waited / seconds,
        }
        self._restart()
        return row

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the steps under way, then stops the clock."""
        self._read(leaving=0)
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    def _restart(self) -> None:
        self._since, self._steps, self._targets, self._waited = time.perf_counter(), 0, 0.0, 0.0

    def _read(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            step, report = self._unread.popleft()
            self._last: Report = jax.device_get(report)
            self._steps += 1
            self._targets += float(self._last.weight)
            if self._last.finite.all():
                self._record.skipped_in_a_row, self._first_fault = 0, ""
            else:
                self._skip(step, list(itertools.compress(self._watched, ~self._last.finite)))

    def _skip(self, step: int, bad: Sequence[str]) -> None:
        record = self._record
        record.skipped += 1
        record.skipped_in_a_row += 1
        fault = " and in ".join(bad[:2]) + (f", among {len(bad)} tensors" if len(bad) > 2 else "")
        if not self._first_fault:
            self._first_fault = f"step {step}, in {fault}"
            warn(f"Skipped the update of step {step}: non-finite values in {fault}.")
        if record.skipped_in_a_row >= self._max_skipped:
            raise Diverged(
                f"Training diverged: at step {step}, {record.skipped_in_a_row} updates in a row "
                f"had non-finite values. They began at {self._first_fault}.\n"
                "None reached the weights. Lower the learning rate, set Trainer.clip_norm, or "
                "check that the data is finite and its labels are within the model's range."
            )
