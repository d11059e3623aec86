"""Population-based training: each trial is a branch of its parent, up to the next evaluation."""

import ast
import contextlib
from dataclasses import dataclass

from ginrail.base.errors import UsageError
from ginrail.base.paths import names_in
from ginrail.runs.checkpoints import listing
from ginrail.runs.folder import RunFolder
from ginrail.sweeps.population.histories import Histories
from ginrail.sweeps.results import Result, lineage
from ginrail.sweeps.runner import Runner
from ginrail.sweeps.study import Trial
from ginrail.sweeps.watching import Watch
from ginrail.sweeps.workers.messages import Request
from ginrail.training import Trainer


@dataclass
class PopulationRunner(Runner):
    histories: Histories

    def __post_init__(self) -> None:
        self._size = self.consistency.experiment.space.population
        # The trials that have no more checkpoints to lose, and those that have only their last.
        self._cleared, self._thinned = set[int](), set[int]()

    def _config_text(self, trial: Trial) -> str:
        ancestors = lineage(self.study.results(), trial.number)
        history = {x.after + 1: x.setting for x in ancestors}
        return self.histories.config_text(history, trial.seed)

    def _request_for(self, trial: Trial, trainer: Trainer) -> Request:
        request = super()._request_for(trial, trainer)
        request = request._replace(until=trial.after + trainer.eval_every)
        if trial.parent is None:
            return request
        if record := self._run_of(trial.number).latest_record():  # The sweep may have been moved.
            return request._replace(origin=ast.literal_eval(record.settings["Trainer.branch_from"]))
        checkpoints = self._run_of(trial.parent).checkpoints
        if trial.after not in listing.finished_steps(checkpoints):
            raise UsageError(
                f"Trial {trial.number} starts from {checkpoints}/{trial.after}, which is missing. "
                "Restore it. Machines that share a population must share its --output_dir."
            )
        return request._replace(origin=f"{checkpoints}/{trial.after}")

    def _outcome(self, watch: Watch) -> tuple[str, str]:
        if watch.step >= watch.last_step:
            return "complete", ""
        record = RunFolder(watch.folder).latest_record()
        return ("failed", record.finished_by) if record and record.finished_by else ("paused", "")

    def _is_over(self, results: list[Result]) -> bool:
        """Another machine may have just ended a generation."""
        is_last = all(x.state != "paused" for x in results[-self._size :])
        return is_last and super()._is_over(results)

    def _fill(self) -> bool:
        has_taken = super()._fill()
        self._free_space(self.study.results())
        return has_taken

    def _free_space(self, results: list[Result]) -> None:
        """A generation's states are needed until the next has ended, and has a survivor."""
        needed = 0
        for first in range(0, len(results) - self._size + 1, self._size):
            states = {x.state for x in results[first : first + self._size]}
            if "running" not in states and states != {"failed"}:
                needed = first
        with contextlib.suppress(FileNotFoundError):  # Another machine is at it too.
            for x in results:
                if x.trial < needed and x.trial not in self._cleared:
                    _clear(self._run_of(x.trial))
                    self._cleared.add(x.trial)
                elif x.state == "paused" and x.trial not in self._thinned:
                    listing.prune(self._run_of(x.trial).checkpoints, 1, [x.steps])
                    self._thinned.add(x.trial)

    def _run_of(self, number: int) -> RunFolder:
        return RunFolder(self.consistency.folder_of(number))


def _clear(run: RunFolder) -> None:
    """Deletes its weights, but for those that `Trainer.keep_every` keeps."""
    if not listing.prune(run.checkpoints, 0, []):
        for name in names_in(run.checkpoints):
            if name.startswith("frozen-"):
                (run.checkpoints / name).rmtree()
