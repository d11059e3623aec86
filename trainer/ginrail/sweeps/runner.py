"""Keeping the workers busy until the study has nothing left."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ginrail.base.errors import Interrupted, Stop, UsageError
from ginrail.base.paths import is_remote
from ginrail.config.loading import load
from ginrail.sweeps.consistency import UNSEEDED, Consistency
from ginrail.sweeps.results import Result, scale_in
from ginrail.sweeps.study import Study, Trial
from ginrail.sweeps.watching import Watch
from ginrail.sweeps.workers.interface import Executor, Job
from ginrail.sweeps.workers.messages import AGAIN, STOPPED, TRIAL_CONFIG, End, Request
from ginrail.training import Trainer

POLL_SECONDS, ASK_SECONDS = 0.1, 2
# In a row and with no step gained, as when a time limit is too short to reach a checkpoint.
MAX_RESTARTS = 10


@dataclass
class _Running:
    trial: Trial
    request: Request
    watch: Watch
    job: Job
    # Whether it has begun again, since it had trained on other data.
    is_second_try: bool
    is_pruned: bool = False
    restarts: int = 0
    step_at_restart: int = 0


@dataclass
class Runner:
    study: Study
    consistency: Consistency
    executor: Executor
    workers: int
    # For any trial, but for its folder.
    request: Request
    stop_requested: Callable[[], bool]
    # Gets all results whenever they change, and whether a trial has started or ended.
    publish: Callable[[list[Result], bool], None]
    # By worker.
    _running: dict[int, _Running] = field(default_factory=dict, init=False)

    def run(self) -> None:
        """It also waits for the trials of other machines, and takes over those of one that dies."""
        try:
            self._run()
        except Stop as stop:
            self._stop(list(self._running.values()))
            raise Interrupted(STOPPED) if isinstance(stop, Interrupted) else stop from None

    def final_config(self, result: Result) -> str:
        """The config that repeats a trial which has ended."""
        try:
            text = self._config_text(Trial(result.trial, result.setting, result.seed))
        except UsageError:
            if own := self.consistency.other_config_of(result.trial, None):
                return own
            raise
        return self.consistency.other_config_of(result.trial, text) or text

    def _config_text(self, trial: Trial) -> str:
        return self.consistency.experiment.config_text(trial.setting, trial.seed)

    def _request_for(self, trial: Trial, trainer: Trainer) -> Request:
        return self.request._replace(folder=str(self.consistency.folder_of(trial.number)))

    def _outcome(self, watch: Watch) -> tuple[str, str]:
        """The state of a trial that has ended well, and its cause."""
        return "complete", ""

    def _is_over(self, results: list[Result]) -> bool:
        return all(result.state != "running" for result in results)

    def _run(self) -> None:
        asked, results = -float("inf"), list[Result]()
        # In a bucket, each look at a trial's log is a request.
        pause = ASK_SECONDS if is_remote(self.consistency.folder) else POLL_SECONDS
        while not self.stop_requested():
            has_ended = any([self._attend(worker) for worker in list(self._running)])  # noqa: C419
            if has_ended or time.monotonic() - asked > ASK_SECONDS:
                has_taken = self._fill()
                asked, before, results = time.monotonic(), results, self.study.results()
                self.publish(self._live(results), before != results)
                if not has_taken and self._is_over(results):
                    return
            self.executor.wait(pause)
        raise Interrupted(STOPPED)

    def _fill(self) -> bool:
        """Gives each idle worker a trial, and returns whether there was any to take."""
        has_taken = False
        for worker in set(range(self.workers)) - set(self._running):
            while trial := self.study.take([x.trial.number for x in self._running.values()]):
                has_taken = True
                if self._start(trial, worker):
                    break
        return has_taken

    def _start(self, trial: Trial, worker: int, is_second_try: bool = False) -> bool:
        """Returns False if the trial has failed at once, since its config is wrong."""
        folder = self.consistency.folder_of(trial.number)
        is_new = not (folder / TRIAL_CONFIG).exists()
        self.consistency.require_same_config()
        try:
            text = self._config_text(trial)
        except UsageError as error:
            # After an accepted change, a trial goes on with the config that it began with.
            if is_new:
                self.study.end(trial.number, "failed", 0, None, str(error).partition("\n")[0])
                return False
            text = None
        config = self.consistency.prepared_config(trial, text)
        # A new one's config is still in gin.
        build: Callable[..., Trainer] = Trainer if is_new else load(config).trainer
        trainer = build(output_dir=str(folder))
        last_step = trainer.steps if trainer.length_option == "steps" else None
        watch = Watch(folder, self.consistency.experiment.space, last_step, trial.after)
        request = self._request_for(trial, trainer)
        job = self.executor.start(request, worker)
        self._running[worker] = _Running(trial, request, watch, job, is_second_try)
        return True

    def _attend(self, worker: int) -> bool:
        """Returns whether its trial has ended."""
        running = self._running[worker]
        watch, number = running.watch, running.trial.number
        end = running.job.end()
        status = end.status if end else None
        evaluations = watch.new_evaluations()
        if (evaluations or status == 0) and not self.consistency.has_right_data(number):
            if not running.is_second_try:
                return self._begin_again(worker)
            raise UsageError(UNSEEDED)
        if status == UsageError.exit_status:
            self.consistency.require_same_data()  # Or else the trial would take the blame.
        self._prune_if_poor(running, evaluations)
        if end is None:
            return False
        self.consistency.require_same_code_in(number)
        if running.is_pruned and status != 0:
            return self._end(worker, "pruned")
        if status == AGAIN.status or end.is_outage:
            return self._restart(worker, end)
        if cause := end.cause if status else watch.lack_of_result:
            return self._end(worker, "failed", cause)
        self.consistency.require_same_eval_set(number)
        return self._end(worker, *self._outcome(watch))

    def _prune_if_poor(self, running: _Running, evaluations: list[tuple[int, float]]) -> None:
        for step, value in evaluations:
            if running.is_pruned or not self.study.should_stop(running.trial.number, step, value):
                continue
            if running.watch.step < running.watch.last_step:
                running.is_pruned = True
                running.job.stop()  # It saves first, so that `eval` and `sample` work on it.

    def _restart(self, worker: int, end: End) -> bool:
        """From its checkpoint, after an end that wasn't its fault."""
        running = self._running[worker]
        step = running.watch.step
        running.restarts = 1 if step > running.step_at_restart else running.restarts + 1
        running.step_at_restart = step
        if running.restarts > MAX_RESTARTS:
            cause = f"stopped {running.restarts} times without progress"
            return self._end(worker, "failed", end.cause if end.is_outage else cause)
        running.job = self.executor.start(running.request, worker)
        return False

    def _begin_again(self, worker: int) -> bool:
        """From step 0, since it has trained on other data."""
        self._stop([running := self._running[worker]])
        del self._running[worker]
        self.consistency.set_aside(running.trial.number)
        return not self._start(running.trial, worker, is_second_try=True)

    def _end(self, worker: int, state: str, cause: str = "") -> bool:
        running = self._running.pop(worker)
        watch = running.watch
        value = watch.result if state == "complete" else None
        scale = scale_in(watch.folder, steps := watch.steps_taken)
        self.study.end(running.trial.number, state, steps, value, cause, **scale._asdict())
        return True

    def _live(self, results: list[Result]) -> list[Result]:
        steps = {x.trial.number: x.watch.step for x in self._running.values()}
        return [replace(result, steps=steps.get(result.trial, result.steps)) for result in results]

    def _stop(self, stopped: Sequence[_Running]) -> None:
        """Asks them to save and end, and waits for that."""
        for running in stopped:
            running.job.stop()
        for running in stopped:
            while running.job.end() is None:
                self.executor.wait(POLL_SECONDS)
