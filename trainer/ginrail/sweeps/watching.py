"""One running trial, seen through the files that it writes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from ginrail.base.paths import as_path
from ginrail.runs.checkpoints.listing import steps_in
from ginrail.runs.folder import LOG, RunFolder
from ginrail.runs.metrics_log import row_of
from ginrail.runs.status import RunStatus
from ginrail.sweeps.search.space import Space


class Watch:
    def __init__(self, folder: Any, space: Space, last_step: int | None, after: int = 0) -> None:
        self.folder, self._space, self._last_step = as_path(folder), space, last_step
        self._metric, self._after = space.metric, after
        self._last_evaluation: dict[str, Any] = {}
        # The last line that was read, and where it ends.
        self._line, self._offset = b"", 0
        self.step = 0
        self._evaluations: dict[int, float] = {}

    @property
    def last_step(self) -> float:
        """What a budget comes to is known once the trial has begun."""
        self._last_step = self._last_step or RunStatus(RunFolder(self.folder)).planned_steps
        return self._last_step or math.inf

    @property
    def result(self) -> float:
        """Of a trial that has finished. One that was ended early had usually got worse."""
        last = self._last_evaluation[self._metric]
        if self._space.is_by_best or self._last_evaluation["step"] < self.last_step:
            return self._space.best_of([last, *self._evaluations.values()])
        return last

    @property
    def lack_of_result(self) -> str:
        """Why its last evaluation gives no value, if it doesn't. It may have finished early."""
        if self._metric not in self._last_evaluation:
            return f"its last evaluation has no metric '{self._metric}'"
        return "its metric isn't finite" if self._last_evaluation[self._metric] is None else ""

    @property
    def steps_taken(self) -> int:
        """A stopped trial saves at a step that it may not have logged."""
        return max([self.step, *steps_in(RunFolder(self.folder).checkpoints)])

    def new_evaluations(self) -> list[tuple[int, float]]:
        new = []
        for row in self._new_rows():
            # Not that of the weights it starts from, or of someone who has trained it further.
            if not self._after < row["step"] <= self.last_step:
                continue
            self.step = step = row["step"]
            if row["split"] != "eval":
                continue
            is_same = self._last_evaluation.get("step") == step
            self._last_evaluation = (self._last_evaluation if is_same else {}) | row
            if (value := row.get(self._metric)) is not None and step not in self._evaluations:
                self._evaluations[step] = value
                new.append((step, value))
        return new

    def _new_rows(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), (self.folder / LOG).open("rb") as file:
            file.seek(self._offset - len(self._line))
            if file.read(len(self._line)) != self._line:  # A resumed run has cut the log.
                self._line, self._offset = b"", file.seek(0)
            for line in file.read().split(b"\n")[:-1]:
                self._line, self._offset = line + b"\n", self._offset + len(line) + 1
                if row := row_of(line):
                    yield row
