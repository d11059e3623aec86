"""The pure functions of a run: the first state, and one update."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ginrail.base.params import info_of
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.core.shards import Stacked, by_layer, moved, unstacked
from ginrail.core.structure import observed_structure
from ginrail.data.loading.batches import Batch
from ginrail.layers.experts import load
from ginrail.optim import described_by
from ginrail.optim.wrappers import is_schedule_free, schedule_free_average
from ginrail.parallel.layouts import Layout
from ginrail.runs.state import TrainState, companion_prefix
from ginrail.training.metrics import Total
from ginrail.training.step.freezing import frozen_params, frozen_state
from ginrail.training.step.optimizer import Optimizer
from ginrail.training.step.options import StepOptions
from ginrail.training.step.passes import Passes, StepInputs, Traced, mutable_state, without
from ginrail.training.step.stacked import (
    ParamSet,
    StackedState,
    layer_paths,
    squared_norms,
    stackable,
)


class StepOutputs(NamedTuple):
    loss: Any
    weight: Any
    gradient_norm: Any
    # For each of `watched`, whether it was finite. The update was made only if all were.
    finite: Any
    # Added losses and statistics, and the Trainer's metrics if they are asked for.
    totals: dict[str, Total]
    # If asked for: the squared norms of the gradient, weights and update of each of `trained`.
    squares: Any


def trained(state: StackedState, frozen: Collection[str]) -> list[str]:
    return layer_paths(without(state.variables.params, frozen))


def watched(state: StackedState, frozen: Collection[str]) -> list[str]:
    return [
        "the loss",
        *(f"the gradient of '{path}'" for path in trained(state, frozen)),
        *(f"the state '{path}'" for path in sorted(mutable_state(state.variables))),
        "the gradient's norm",
    ]


class Steps:
    def __init__(self, options: StepOptions, passes: Passes, layout: Layout) -> None:
        self._options, self._passes = options, passes
        self._optimizer = Optimizer(options.optimizer, layout)
        self._is_outdated = options.step_version == 1

    def trace(self, inputs: StepInputs, batch: Batch) -> Traced:
        with observed_structure() as structure:
            create, variables = self._passes.trace_init(inputs, batch)
        frozen = frozen_params(self._options, variables)
        if self._options.frozen_precision != "float32":
            # Norms and biases are small, and are used in float32.
            halved = {
                p: x.update(dtype=jnp.bfloat16)
                for p, x in variables.params.items()
                if p in frozen and info_of(variables.constants, p).is_matrix(x.ndim)
            }
            variables = replace(variables, params=variables.params | halved)
        can_stack = self._optimizer.is_per_tensor(inputs.hyperparameters)
        groups = stackable(structure.stacks, variables.params, frozen) if can_stack else []
        still = frozen_state(variables, frozen)
        if still and self._is_outdated:
            structure.faults.add("the state of frozen layers, such as batch norm's, still changes")
            still = frozenset()
        traced = Traced(variables, structure, frozen, groups, create, still)
        return replace(
            traced, poolings=self._passes.poolings(traced.as_run(variables), batch, "train", still)
        )

    def initialize(
        self, traced: Traced, inputs: StepInputs, batch: Batch, given: Variables
    ) -> StackedState:
        """What is `given`, by layer or stacked already, takes the place of new variables."""
        created = traced.create(inputs.key(), batch)
        params = created.params | {k: unstacked(x) for k, x in by_layer(given.params).items()}
        state = created.state | given.state
        for prefix in map(companion_prefix, self._options.copies):
            params |= {k: x for k, x in moved(params, "", prefix).items() if k in params}
            state |= {k: x for k, x in moved(state, "", prefix).items() if k in state}
        params = {path: x.astype(traced.variables.params[path].dtype) for path, x in params.items()}
        stacks = {path: x for path, x in given.params.items() if isinstance(x, Stacked)}
        return self.first_state(traced, inputs, Variables(params, state, created.constants), stacks)

    def first_state(
        self, traced: Traced, inputs: StepInputs, variables: Variables, stacks: ByPath | None = None
    ) -> StackedState:
        """The `stacks` stand for their layers' arrays, which then needn't be stacked again."""

        def first(part: ParamSet, given: ByPath) -> ParamSet:
            part = part._replace(params=part.params | given)
            params = without(part.params, traced.frozen)
            with described_by(traced.variables.constants):
                optimizer = self._optimizer.init(inputs.hyperparameters, params)
            is_averaged = self._options.ema_decay is not None or self._is_schedule_free(optimizer)
            return ParamSet(part.params, optimizer, params if is_averaged else None)

        state = StackedState.of(TrainState(variables), traced.groups).map_parts(first, stacks or {})
        if self._is_outdated:
            return state
        shared = traced.frozen_state | load.state_of_routers(variables.state)
        return state.with_average_state(without(mutable_state(variables), shared))

    def update(
        self, traced: Traced, old: StackedState, inputs: StepInputs, batch: Batch
    ) -> tuple[StackedState, StepOutputs]:
        variables = old.variables
        gradients, totals, written = self._gradients(traced, variables, inputs, batch)
        # The averaged weights have statistics of their own, from a pass of their own.
        if fitted := old.rest.average_state():
            after = self._passes.state_after(traced, old.averaged(), inputs, batch)
            fitted = {path: after[path] for path in fitted}
        loss, weight = totals.pop("loss")
        # Scalars are gathered and applied once, since each kernel for each parameter is compiled.
        scale = 1 / jnp.where(weight == 0, 1, weight)
        squares = squared_norms(gradients)
        loss, norm = loss * scale, jnp.sqrt(squares.sum()) * scale
        logged = squares * jnp.square(scale) if self._options.log_norms else None
        if (limit := self._options.clip_norm) is not None:
            scale *= jnp.minimum(1, limit / norm)
        states = [_stayed_finite(written[path], variables.state[path]) for path in sorted(written)]
        finite = jnp.hstack(
            [jnp.isfinite(loss), jnp.isfinite(squares), *states, jnp.isfinite(norm)]
        )

        def stepped(part: ParamSet, gradients: ByPath) -> ParamSet:
            params = without(part.params, traced.frozen)
            scaled = jax.tree.map(lambda g: g * scale, gradients)
            with described_by(traced.variables.constants):
                updates, optimizer = self._optimizer.update(
                    inputs.hyperparameters, scaled, part.optimizer, params, loss
                )
            new = optax.apply_updates(params, updates)
            average = self._average(part.average, new, optimizer, inputs)
            return ParamSet(part.params | new, optimizer, average)

        # A branch updates in place. To choose between two states, XLA would copy the old one.
        new = jax.lax.cond(
            finite.all(),
            lambda: (
                old.map_parts(stepped, gradients)
                .with_average_state(fitted)
                .with_model_state(written)
            ),
            lambda: old.with_model_state(mutable_state(variables)),
        )
        state = variables.state | new.rest.variables.state
        if logged is not None:
            before, after = (without(x.variables.params, traced.frozen) for x in (old, new))
            change = jax.tree.map(jnp.subtract, after, before)
            logged = jnp.stack([logged, squared_norms(after), squared_norms(change)])
        return new.with_model_state(state), StepOutputs(loss, weight, norm, finite, totals, logged)

    def _gradients(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> tuple[ByPath, dict[str, Total], ByPath]:
        """With the totals and the new state, of which the routers' follows the whole batch."""
        counters = load.counters_for(mutable_state(variables))
        counting = replace(variables, params=variables.params | counters)
        gradients, (totals, written) = self._passes.gradients(traced, counting, inputs, batch)
        counts = {path: gradients.pop(path) for path in counters}
        followed, logged = load.after_step(variables.state, counts, traced.frozen_state)
        return gradients, totals | logged, written | followed

    def _is_schedule_free(self, optimizer: Any) -> bool:
        return not self._is_outdated and is_schedule_free(optimizer)

    def _average(
        self, average: ByPath | None, params: ByPath, optimizer: Any, inputs: StepInputs
    ) -> ByPath | None:
        if self._is_schedule_free(optimizer):
            return schedule_free_average(optimizer, params)
        if (decay := self._options.ema_decay) is None:
            return None
        # As Adam corrects its moments, so that the initial weights don't linger.
        rate = (1 - decay) / -jnp.expm1(inputs.step * math.log(max(decay, 1e-30)))
        return optax.incremental_update(params, average, rate)


def _stayed_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    # A layer may start a state at infinity on purpose.
    return (jnp.isfinite(new) | (new == old)).all()
