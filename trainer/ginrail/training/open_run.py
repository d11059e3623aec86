"""A run that Python code advances."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from ginrail.base.errors import Interrupted, UsageError
from ginrail.base.ranges import Natural, checked
from ginrail.data.datasets.reader import Bookmarks
from ginrail.data.loading.batches import Batch, Prefetched
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
from ginrail.runs.record import Row
from ginrail.training.callbacks.base import Loop, Run
from ginrail.training.callbacks.checkpointing import Checkpointing
from ginrail.training.callbacks.evaluation import Evaluation


class OpenRun(Run):
    """A run as `Trainer.open` returns it, with all that a callback's `Run` has.

    It holds its folder until it is closed, so use it in a `with` statement.

    Args:
        update, resources: the Trainer's own too. Only the Trainer makes an OpenRun.
    """

    def __init__(
        self,
        loop: Loop,
        update: Callable[[Loop, Batch, Bookmarks], None],
        resources: contextlib.ExitStack,
    ) -> None:
        super().__init__(loop)
        self._update = update
        self._evaluation, self._checkpointing = loop.own(Evaluation), loop.own(Checkpointing)
        batches = loop.reader.batches(loop.record.bookmarks, loop.steps.feeder.host_shard)
        self._batches = resources.enter_context(contextlib.closing(Prefetched(batches)))
        if not loop.is_finished or self._evaluation.was_cut_short(loop):
            resources.enter_context(loop.started())
        self._resources: contextlib.ExitStack | None = resources.pop_all()

    @property
    def is_finished(self) -> bool:
        """Whether it has reached `Trainer.steps`, or a callback has finished it."""
        return self.loop.is_finished

    def advance(self, steps: int | None = None) -> Row:
        """Takes so many steps, or all that are left, just as `train` would. It returns the last
        evaluation, with the `test/` figures once the run has finished."""
        loop, first = self.loop, self.step
        last = math.inf if steps is None else first + checked("`steps`", steps, Natural)
        with self._working(), loop.monitor.running():
            while self.step < last and not loop.is_finished and not loop.should_stop:
                loop.call("before_step")
                with loop.monitor.waiting_for_input():
                    batch, bookmarks = next(self._batches)
                self._update(loop, batch, bookmarks)
                loop.call("after_step")
            if loop.is_finished:
                self._evaluation.test(loop)
            elif not loop.should_stop:
                # The data's code may read gin, and another run's bindings may be next.
                self._batches.wait()
        if loop.should_stop:
            self.close()
            raise Interrupted(
                f"Stopped by a signal, with step {self.step} saved. Run the same command to resume."
            )
        if loop.record.finished_by and self.step > first:
            say(f"Finished at step {self.step}, since {loop.record.finished_by}.")
        return (loop.record.last_evaluation or {"step": self.step}) | self._evaluation.tested

    def save(self) -> None:
        """Writes a checkpoint of this step, unless there is one, and waits for it."""
        with self._working():
            self._checkpointing.save_and_wait(self.loop)

    def close(self) -> None:
        """Saves this step, ends the callbacks and frees the folder."""
        if self._resources is not None:
            self.save()
            self._release(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.loop.failure = self.loop.failure or error
        # After another error, the other hosts might never join a save.
        is_shared = error is None or isinstance(error, Interrupted)
        if is_shared or (isinstance(error, Exception) and hosts.is_alone()):
            self.close()
        else:
            self._release(kind, error, traceback)

    def _release(self, *failure: Any) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            with self.loop.options.active():
                resources.__exit__(*failure)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """A failure closes the run, whose state may be half updated."""
        if (resources := self._resources) is None:
            raise UsageError(f"The run in {self.output_dir} is closed. Open it again to go on.")
        self._resources = None
        with self.loop.options.active(), resources:
            yield
            self._resources = resources.pop_all()
