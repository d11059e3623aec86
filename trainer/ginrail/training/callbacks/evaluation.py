"""Evaluation during training."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ginrail.data.loading.batches import Batch
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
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

    def test(self, loop: Loop) -> None:
        if self._tests and not self.tested and not loop.should_stop:
            with loop.monitor.paused():
                self.tested = self._evaluated(loop, self._tests) or {}
            if self.tested:
                loop.log("test", self.tested)

    def on_start(self, run: Run) -> None:
        loop = run.loop
        if run.step == 0 and loop.options.init_from and loop.held_out:
            # What training starts from. It has no checkpoint, and so chooses nothing.
            with loop.monitor.paused():
                if metrics := self._evaluated(loop, loop.held_out):
                    loop.log("eval", metrics)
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
            for callback in loop.callbacks:
                loop.call_one(callback, "on_evaluation", dict(metrics))
                metrics |= loop.take_added(metrics)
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

    def _evaluated(self, loop: Loop, sets: Sequence[HeldOut]) -> Row | None:
        """None, if a signal or a lack of memory cuts it short."""

        def until_signalled(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                is_signalled = hosts.poll(loop.steps.layout, self._is_signalled)
                yield batch
                if is_signalled():
                    raise InterruptedError

        if self._is_first and sets is loop.held_out:
            say("Compiling the evaluation step.")
        self._is_first, loop.prepare.samples = False, []
        with contextlib.suppress(InterruptedError), loop.noting_shortage("Evaluation"):
            row = evaluate(loop.steps, loop.prepare, loop.state.averaged(), sets, until_signalled)
            for index, text in enumerate(loop.prepare.samples if sets is loop.held_out else ()):
                loop.call("on_sample", f"rollout/{index}", text)
            return row
        loop.should_stop = True
        return None
