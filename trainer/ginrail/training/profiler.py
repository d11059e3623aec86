"""A JAX trace of some steps."""

from collections.abc import Callable
from typing import Any

import jax

from ginrail.training import hosts
from ginrail.training.console import say, warn
from ginrail.training.run_folder import RunFolder


class Profiler:
    def __init__(self, folder: RunFolder, steps: tuple[int, int] | None) -> None:
        self._folder, self._steps = folder, steps if hosts.is_primary() else None
        self._is_tracing = False

    def before(self, step: int, when_idle: Callable[[], Any]) -> None:
        """`when_idle` is a context in which no step is under way."""
        if self._steps and self._is_tracing != (self._steps[0] <= step <= self._steps[1]):
            with when_idle():
                self.close() if self._is_tracing else self._start()

    def close(self) -> None:
        if self._is_tracing:
            jax.profiler.stop_trace()
            say(f"Wrote a trace. To see it: xprof {self._folder.path / 'profile'}")
        elif self._steps:
            warn("Traced nothing, since none of the steps {} to {} ran.".format(*self._steps))
        self._steps, self._is_tracing = None, False

    def _start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Python's own calls would swamp the layers.
        jax.profiler.start_trace(self._folder.logs / "profile", profiler_options=options)
        self._is_tracing = True
