"""The steps, compiled for some devices. They hold nothing of any one run."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ginrail.core import Variables, terms, transform
from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers.byte_counts import bytes_per_token
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.layers.attention.kernels.fitting import Target
from ginrail.parallel import hosts
from ginrail.parallel.compiler_options import for_one_run
from ginrail.parallel.hardware import return_freed_memory
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.messages import warn
from ginrail.runs.state import TrainState, placed_shapes, without_companions
from ginrail.training.objectives.models import NO_GRADIENT
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.flops import backward_flops, count_flops
from ginrail.training.step.options import StepOptions
from ginrail.training.step.passes import Passes, StepInputs, Traced
from ginrail.training.step.scored import Scored
from ginrail.training.step.stacked import Group, StackedState, take_stacks
from ginrail.training.step.update import StepOutputs, Steps


class CompiledSteps:
    """Making them traces the model on the `first` inputs and batch, which finds most mistakes.

    Each is compiled at its first use, and again for each new shape of batch.
    """

    def __init__(
        self,
        options: StepOptions,
        feeder: Feeder,
        first: StepInputs,
        batch: Batch,
        are_attached: bool = True,
    ) -> None:
        self.options, self.feeder, self.layout, self.first = options, feeder, feeder.layout, first
        accept = _accept_kernel if are_attached else None
        target = Target(self.layout.devices[0].platform, options.splash_block_size)
        self.kernels = Kernels(options.attention_kernel, target, accept)
        passes = Passes(options, self.layout, self.kernels, functools.cache(self._byte_counts))
        self._steps = Steps(options, passes, self.layout)
        # The mesh is part of an array's type: without it, `initialize` would trace the model again.
        shapes = feeder.global_shapes(batch)
        placed = jax.tree.map(lambda x: x.update(sharding=self.layout.everywhere), shapes)
        self.traced = self._steps.trace(first, placed)
        update = functools.partial(self._steps.update, self.traced)
        self._update = self.layout.compile(update, donate=True)
        self._evaluate = self.layout.compile(passes.evaluate, donate=False)
        self._group_totals = self.layout.compile(passes.group_totals, donate=False)
        self._updates: dict[Any, tuple[Any, int]] = {}
        self.has_evaluated = False

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The state without its values, as a checkpoint has it."""
        return self._first_shapes(replace(self.traced, groups=[])).rest

    @functools.cached_property
    def stacked_shapes(self) -> StackedState:
        if not self.traced.groups:
            return StackedState(self.shapes)
        return self._first_shapes(self.traced)

    @functools.cached_property
    def initializer(self) -> Any:
        """Each device creates only its own part."""
        return jax.jit(
            functools.partial(self._steps.initialize, self.traced),
            out_shardings=self.stacked_shapes.shardings(self.layout),
            donate_argnums=2,
            compiler_options=for_one_run(self.kernels.platform, self.layout.compiler_options),
        )

    def initialize(
        self, inputs: StepInputs, batch: Batch, given: Variables | None = None
    ) -> StackedState:
        """It empties what is `given`, so that pretrained weights are never held twice."""
        given = given or Variables({})
        params = take_stacks(given.params, self.stacked_shapes.variables.params) | given.params
        given.params.clear()
        batch = self.layout.spread(self.feeder.in_even_parts(batch))
        return self.initializer(inputs, batch, replace(given, params=params))

    def stacked(self, state: TrainState, groups: list[Group] | None = None) -> StackedState:
        """It empties the `state`, which has come from a checkpoint."""
        stacked = StackedState.of(state, self.traced.groups if groups is None else groups)
        return jax.device_put(stacked, stacked.shardings(self.layout))

    def update(
        self,
        state: StackedState,
        inputs: StepInputs,
        batch: Batch,
        while_compiling: Callable[[], Any] = contextlib.nullcontext,
    ) -> tuple[StackedState, StepOutputs, int]:
        """Starts one update, and gives its model FLOPs too. It uses up the old state."""
        arguments = state, inputs, self.feeder.fed(batch)
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves(arguments[2]))
        if types not in self._updates:
            with while_compiling():
                compiled = self.compile(self._update.lower(*arguments))
                flops = self.model_flops(self.feeder.in_even_parts(batch))
                flops = flops * self.feeder.global_rows(batch) // self.options.batch_size
                return_freed_memory()
            # On several hosts, pmap's own call is what joins their rows.
            self._updates[types] = compiled if jax.process_count() == 1 else self._update, flops
        update, flops = self._updates[types]
        state, outputs = update(*arguments)
        return self.layout.rejoin(state), outputs, flops

    def evaluate(
        self, variables: Variables, seed: int, batches: Iterable[Batch]
    ) -> dict[str, float]:
        return self.means(self.totals(variables, seed, batches))

    def totals(
        self, variables: Variables, seed: int, batches: Iterable[Batch]
    ) -> dict[str, np.ndarray]:
        """Each figure's sum and weight."""
        # The model's code may have gained or lost some terms since a checkpoint was saved.
        others = {k: x for k, x in variables.constants.items() if not terms.is_term(k)}
        constants = others | terms.terms_in(self.traced.variables.constants)
        variables = replace(variables, constants=constants)
        sums = {x: np.zeros(2) for x in ["loss", *self.options.metrics, *terms.names_of(constants)]}
        running: dict[str, Any] = {}
        seen = 0
        for batch in batches:
            inputs = StepInputs.of(seed, first_example=seen)
            # One batch ahead, so that the devices stay busy.
            done, running = running, self._evaluate(variables, inputs, self.feeder.fed(batch))
            seen += self.feeder.global_rows(batch)
            _add(sums, done)
        _add(sums, running)
        self.has_evaluated = True
        return sums

    def means(self, *totals: dict[str, np.ndarray]) -> dict[str, float]:
        """Of the examples behind all these."""
        sums = {name: np.sum([x[name] for x in totals], 0) for name in totals[0]}
        return {
            name: float(total / weight) if weight else np.nan
            for name, (total, weight) in sums.items()
            if weight or name == "loss" or name in self.options.metrics
        }

    def group_totals(
        self, variables: Variables, seed: int, batches: Iterable[Batch]
    ) -> Iterator[np.ndarray]:
        """For each batch: see `generation.likelihood.group_totals`."""
        for batch in batches:
            totals = self._group_totals(variables, StepInputs.of(seed), self.feeder.fed(batch))
            self.has_evaluated = True
            yield jax.device_get(totals)

    def model_flops(self, batch: Batch) -> int:
        """Both passes, with no recomputation. The backward one is twice the forward one, as is
        usual, unless frozen weights spare some of it."""
        kernels = Kernels("xla", self.kernels.target, None, counts=True)
        scored = Scored(replace(self.options, loss_chunk_size=sys.maxsize), kernels=kernels)
        apply = transform(scored, self.options.precision).apply
        forward = jax.make_jaxpr(lambda own, x: apply(own, jax.random.key(0), x, mode="train"))
        variables, frozen = self.traced.variables, self.traced.frozen
        shapes = self.feeder.global_shapes(batch)
        jaxpr = forward(variables, shapes).jaxpr
        if frozen.isdisjoint(without_companions(variables).params):
            return 3 * count_flops(jaxpr) - 2 * count_flops(jaxpr, within=NO_GRADIENT)
        marked = replace(variables, params={path: path not in frozen for path in variables.params})
        trained = [x is True for x in jax.tree.leaves((marked, shapes))]
        return count_flops(jaxpr) + backward_flops(jaxpr, trained, outside=NO_GRADIENT)

    def compile(self, lowered: Any) -> Any:
        if self.layout.devices[0].platform == "cpu" and jax.process_count() == 1:
            # As quick as the default order of operations, and an eighth leaner. XLA may drop it.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return lowered.compile({"xla_cpu_enable_concurrency_optimized_scheduler": False})
        return lowered.compile()

    def update_shapes(self, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        """The real step and the shapes of its arguments, to compile it without running it."""
        return self._update, (self.stacked_shapes, self.first, self.feeder.fed_shapes(batch))

    def evaluation_shapes(self, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        variables = self.stacked_shapes.variables
        return self._evaluate, (variables, StepInputs.of(0), self.feeder.fed_shapes(batch))

    def trace_evaluation(self, batch: Batch) -> None:
        step, arguments = self.evaluation_shapes(batch)
        if isinstance(self.layout, OnMesh):
            step.trace(*arguments)
        elif jax.process_count() == 1:
            jax.eval_shape(step, *arguments)

    def _first_shapes(self, traced: Traced) -> StackedState:
        first_state = functools.partial(self._steps.first_state, traced)
        return placed_shapes(jax.eval_shape(first_state, self.first, traced.variables), self.layout)

    def _byte_counts(self, size: int) -> np.ndarray | None:
        tokenizer, artifacts = self.options.tokenizer, self.options.artifacts
        if tokenizer is None or (tokenizer.file_name and tokenizer.file_name not in artifacts):
            return None  # A plan has no data.
        return bytes_per_token(vocabulary_of(tokenizer, artifacts, "The run"), size)


def _accept_kernel(name: str, failure: str | None) -> bool:
    """All hosts must run the same program."""
    if has_failed := hosts.anyone(failure is not None):
        why = failure or "it failed on another host"
        warn(f"Attention falls back to XLA. In a self-test of the {name} kernel, {why}.")
    return not has_failed


def _add(sums: dict[str, np.ndarray], totals: dict[str, Any]) -> None:
    for name, total in jax.device_get(totals).items():
        sums[name] += total
