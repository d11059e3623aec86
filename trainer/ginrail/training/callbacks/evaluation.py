"""Evaluation during training."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from ginrail.data.loading.batches import Batch
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
from ginrail.runs.folder import LOG, RunFolder
from ginrail.runs.metrics_log import last_rows
from ginrail.runs.record import Row
from ginrail.training.callbacks.base import Callback, Loop, Run
from ginrail.training.held_out import HeldOut, evaluate, require_metric


class Evaluation(Callback):
    """Asks for a checkpoint of each step that is the best so far."""

    def __init__(self, tests: Sequence[HeldOut], is_signalled: Callable[[], bool]) -> None:
        self._tests, self._is_signalled = tests, is_signalled
        self._is_first = True
        # The `test/` figures of a finished run. No record holds them, so they choose nothing.
        self.tested: Row = {}

    def was_cut_short(self, loop: Loop) -> bool:
        """Whether a finished run was stopped before it had logged its last evaluation or test."""
        if loop.held_out and not loop.record.is_evaluated:
            return True
        return bool(self._tests) and hosts.anyone(_last_tested(loop.folder) != loop.record.step)

    def test(self, loop: Loop) -> None:
        if self._tests and not self.tested and not loop.should_stop:
            with loop.monitor.paused():
                self.tested = self._evaluated(loop, self._tests) or {}
            if self.tested:
                loop.log("test", self.tested)

    def on_start(self, run: Run) -> None:
        loop = run.loop
        if run.step == 0 and loop.options.init_from and loop.held_out:
            self._log_starting_point(loop)
        self.after_step(run)  # A signal may have cut short the evaluation of a resumed step.

    def before_save(self, run: Run) -> None:
        run.loop.agree()
        self.after_step(run)  # A callback may just have made this step the last.

    def after_step(self, run: Run) -> None:
        loop = run.loop
        options, record = loop.options, loop.record
        is_due = loop.held_out and run.is_due(options.eval_every) and not record.is_evaluated
        if not is_due or loop.should_stop:
            return

        with loop.monitor.paused():
            if (metrics := self._evaluated(loop, loop.held_out)) is None:
                return
            for_training, loop.added = loop.added, {}
            for callback in loop.callbacks:
                loop.call_one(callback, "on_evaluation", dict(metrics))
                metrics |= loop.take_added(metrics)
            loop.added = for_training
            loop.agree()
            if loop.shortage:  # A resume evaluates this step again.
                return
            if options.best_metric != "loss":
                require_metric("Trainer.best_metric", options.best_metric, metrics)
            row = {"step": run.step, **metrics}
            if run.step % options.eval_every == 0:
                record.history.append(row)
            loop.should_save |= record.note_evaluation(row, options.goal)
            loop.log("eval", metrics)
            loop.agree()

    def _log_starting_point(self, loop: Loop) -> None:
        """It has no checkpoint and must choose nothing, so the user's callbacks don't see it."""
        with loop.monitor.paused():
            if metrics := self._evaluated(loop, loop.held_out):
                for callback in itertools.filterfalse(loop.is_users, loop.callbacks):
                    loop.call_one(callback, "on_row", {"step": 0, "split": "eval", **metrics})

    def _evaluated(self, loop: Loop, sets: Sequence[HeldOut]) -> Row | None:
        """None, if a signal or a lack of memory cuts it short."""

        def until_signalled(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                is_signalled = hosts.poll(loop.steps.layout, self._is_signalled)
                yield batch
                if is_signalled():
                    raise InterruptedError

        if self._is_first and sets is loop.held_out and not loop.steps.has_evaluated:
            say("Compiling the evaluation step.")
        self._is_first, loop.prepare.samples = False, []
        with contextlib.suppress(InterruptedError), loop.noting_shortage("Evaluation"):
            row = evaluate(loop.steps, loop.prepare, loop.state.averaged(), sets, until_signalled)
            for index, text in enumerate(loop.prepare.samples if sets is loop.held_out else ()):
                loop.call("on_sample", f"rollout/{index}", text)
            return row
        loop.should_stop = True
        return None


def _last_tested(folder: RunFolder) -> int | None:
    """The step of the log's last test row."""
    if not (folder.path / LOG).exists():
        return None
    with (folder.path / LOG).open("rb") as log:
        return last_rows(log).get("test", {}).get("step")
