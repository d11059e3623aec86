"""Everything that a run writes while it trains."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ginrail.training import hosts
from ginrail.training.checkpoints import Saver
from ginrail.training.console import Progress
from ginrail.training.profiler import Profiler
from ginrail.training.recipe import Recipe
from ginrail.training.record import Record
from ginrail.training.run_folder import RunFolder
from ginrail.training.state import TrainState
from ginrail.training.trackers import Guarded, JsonLines, TensorBoard

SYNC_SECONDS = 30


class Journal:
    """Logs come from one host, and checkpoints from all."""

    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        record: Record,
        unit: str,
        profile: tuple[int, int] | None,
    ) -> None:
        self._recipe, self._folder, self._record = recipe, folder, record
        self._saver = Saver(folder.checkpoints, recipe.keep_checkpoints, recipe.checkpoint_timeout)
        self.profiler = Profiler(folder, profile)
        self._trackers: list[JsonLines | TensorBoard | Guarded] = []
        if hosts.is_primary():
            with folder.writing():
                self._trackers = [JsonLines(folder, record), TensorBoard(folder, record)]
            self._trackers += [Guarded(own, folder, record) for own in recipe.trackers]
        self._progress = Progress(record.step, recipe.steps, unit)
        self._saved_step = record.step
        self._saved_at = self._synced_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self) -> Iterator["Journal"]:
        """Leaving it waits for the last checkpoint, which an exit would otherwise lose."""
        try:
            yield self
        except Exception:
            self._progress.close()
            with contextlib.suppress(Exception):  # The first error is the one to tell.
                self._close(wait=hosts.is_alone())
            raise
        self._progress.close()
        self._close(wait=True)

    def advance(self) -> None:
        """Notes that a step has started."""
        self._progress.advance()
        self._saver.check()

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        row = {"step": self._record.step, "split": split, **values}
        with self._folder.writing():
            for tracker in (*self._trackers, self._progress):
                tracker.write(row)
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            self._sync()

    def is_overdue(self) -> bool:
        limit = self._recipe.checkpoint_seconds
        return limit is not None and time.monotonic() - self._saved_at >= limit

    def save(self, state: TrainState) -> None:
        if self._record.step > self._saved_step:
            self._sync()
            self._saver.save(state, self._record)
            self._saved_step, self._saved_at = self._record.step, time.monotonic()

    def _sync(self) -> None:
        if hosts.is_primary():
            self._folder.sync()
        self._synced_at = time.monotonic()

    def _close(self, wait: bool) -> None:
        with contextlib.ExitStack() as stack:
            if wait:
                stack.callback(self._saver.wait)
            with self._folder.writing():
                self.profiler.close()
                for tracker in self._trackers:
                    tracker.close()
            self._sync()
