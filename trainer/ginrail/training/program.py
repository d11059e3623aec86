"""The steps, compiled for the devices at hand."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ginrail.core import Variables
from ginrail.data.batches import Batch
from ginrail.data.sources import Share
from ginrail.errors import UsageError
from ginrail.training.controls import Controls, Entries
from ginrail.training.devices import Replicated, Sharded
from ginrail.training.recipe import Recipe
from ginrail.training.state import TrainState
from ginrail.training.step import Moment, Report, Steps


class Program:
    def __init__(self, recipe: Recipe, devices: Sequence[Any]) -> None:
        self._recipe = recipe
        self.controls = Controls(recipe)
        self.layout = (Sharded if recipe.sharded else Replicated)(devices)
        self._steps = Steps(recipe, self.controls, self.layout)
        self._update = self.layout.compile(self._steps.update, donate=True)
        self._evaluate = self.layout.compile(self._steps.evaluate, donate=False)
        self._compiled: dict[Any, Any] = {}

    def share(self, round_up: bool = False) -> Share:
        """This host's part of a batch. Evaluation can `round_up`, since it pads anyway."""
        size, microbatches = self._recipe.batch_size, self._recipe.microbatches
        unit = len(self.layout.devices) * microbatches
        fitting = -(-size // unit) * unit
        if size != fitting and not round_up:
            parts = f"{len(self.layout.devices)} device(s)"
            parts += f" x {microbatches} microbatches" if microbatches > 1 else ""
            raise UsageError(
                f"Trainer.batch_size is {size}, which doesn't divide among {parts}. "
                f"Use a multiple of {unit}, as in --gin.Trainer.batch_size={fitting}."
            )
        return Share(fitting, jax.process_index(), jax.process_count())

    def shapes(self, batch: Batch) -> TrainState:
        """The state without its values, for a batch's shapes. It finds most mistakes in a model."""
        moment, batch = self._moment(0), self._global_shapes(batch)
        state = jax.eval_shape(self._steps.initialize, moment, batch)
        self.controls.check_reach(state.variables.state)
        return state.placed_shapes(self.layout)

    def initialize(self, shapes: TrainState, batch: Batch, given: Variables | None) -> TrainState:
        """Each device creates only its own part."""
        initialize = jax.jit(self._steps.initialize, out_shardings=shapes.shardings(self.layout))
        return initialize(self._moment(0), self.layout.spread(batch), given)

    def update(
        self,
        state: TrainState,
        step: int,
        entries: Entries,
        batch: Batch,
        while_compiling: Callable[[], Any] = contextlib.nullcontext,
    ) -> tuple[TrainState, Report]:
        """Starts one update, without waiting for it. It uses up the old state."""
        arguments = state, self._moment(step, entries), self.layout.feed(batch)
        shapes = tuple(x.shape for x in jax.tree.leaves(batch))
        if shapes not in self._compiled:
            with while_compiling():
                compiled = self.compile(self._update.lower(*arguments))
                _return_freed_memory()
            # On several hosts, pmap's own call is what joins their rows.
            self._compiled[shapes] = compiled if jax.process_count() == 1 else self._update
        state, report = self._compiled[shapes](*arguments)
        return self.layout.rejoin(state), report

    def compile(self, lowered: Any) -> Any:
        if self.layout.devices[0].platform == "cpu" and jax.process_count() == 1:
            # As quick as the default order of operations, and an eighth leaner. XLA may drop it.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return lowered.compile({"xla_cpu_enable_concurrency_optimized_scheduler": False})
        return lowered.compile()

    def evaluate(self, variables: Variables, batches: Iterable[Batch]) -> dict[str, float]:
        sums = {name: np.zeros(2) for name in ["loss", *self._recipe.metrics]}
        running: dict[str, Any] = {}
        seen = 0
        for batch in batches:
            moment = self._moment(0, {}, first_example=seen)
            # One batch ahead, so that the devices stay busy.
            done, running = running, self._evaluate(variables, moment, self.layout.feed(batch))
            seen += len(batch.target) * jax.process_count()
            _add(sums, done)
        _add(sums, running)
        return {
            name: float(total / weight) if weight else np.nan
            for name, (total, weight) in sums.items()
        }

    def trace_evaluation(self, shapes: TrainState, batch: Batch) -> None:
        fed = jax.tree.map(self.layout.feed_shape, self._global_shapes(batch))
        if jax.process_count() == 1:
            jax.eval_shape(self._evaluate, shapes.variables, self._moment(0, {}), fed)

    def update_shapes(self, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        """The real step and the shapes of its arguments, to compile it without running it."""
        fed = jax.tree.map(self.layout.feed_shape, self._global_shapes(batch))
        return self._update, (self.shapes(batch), self._moment(1), fed)

    def _global_shapes(self, batch: Batch) -> Batch:
        def whole(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((self._recipe.batch_size, *x.shape[1:]), dtype)

        return jax.tree.map(whole, batch)

    def _moment(self, step: int, entries: Entries | None = None, first_example: int = 0) -> Moment:
        entries = self.controls.entries([], 1) if entries is None else entries
        hyperparameters = self.controls.hyperparameters(entries)
        seed = np.uint32(self._recipe.seed)
        return Moment(seed, np.uint32(step), hyperparameters, np.int32(first_example))


def _add(sums: dict[str, np.ndarray], totals: dict[str, Any]) -> None:
    for name, total in jax.device_get(totals).items():
        sums[name] += total


def _return_freed_memory() -> None:
    """glibc would keep the hundreds of MiB that compiling took, on top of what steps need."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
