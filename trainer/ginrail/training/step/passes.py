"""The passes of the model over a batch, summed over its microbatches and devices."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.axes import EXPERT
from ginrail.core import Transformed, Variables, terms, transform
from ginrail.core.frame import ByPath, Mode
from ginrail.core.shards import all_but_weights
from ginrail.core.structure import Structure
from ginrail.core.transforms.stacking import UNSTACKED, alike
from ginrail.data.loading.batches import Batch
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.parallel.layouts import Layout
from ginrail.runs.state import without_companions
from ginrail.training.metrics import ByteCounts, Metric, Total
from ginrail.training.step.division import Pooling, find_poolings
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import Scored
from ginrail.training.step.stacked import Group

# Makes the variables from a key and a batch. It is jitted, so that its trace serves again.
Create = Callable[[jax.Array, Batch], Variables]


class StepInputs(NamedTuple):
    """What changes between steps or trials. It is traced, so that no change recompiles."""

    seed: Any
    step: Any
    hyperparameters: dict[str, Any]
    first_example: Any

    @classmethod
    def of(
        cls,
        seed: int,
        step: int = 0,
        hyperparameters: Mapping[str, float] | None = None,
        first_example: int = 0,
    ) -> "StepInputs":
        values = {name: np.float32(x) for name, x in (hyperparameters or {}).items()}
        return cls(np.uint32(seed), np.uint32(step), values, np.int32(first_example))

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), self.step)


@dataclass(frozen=True)
class Traced:
    """What the step must know of the model, which one trace of its initialisation shows."""

    variables: Variables
    structure: Structure
    frozen: set[str]
    groups: list[Group]
    create: Create
    frozen_state: frozenset[str]
    poolings: list[Pooling] = field(default_factory=list)

    def as_run(self, variables: Variables) -> Variables:
        """Equal layers can't share a scan if only some of them keep their state."""
        is_mixed = any(
            not self.frozen_state.issuperset(alike(path.replace(own, stack[0], 1), stack))
            for stack in self.structure.stacks
            for own in stack
            for path in self.frozen_state
            if path.startswith(f"{own}/")
        )
        if not is_mixed:
            return variables
        return replace(variables, constants=variables.constants | {UNSTACKED: True})


class Passes:
    def __init__(
        self, options: StepOptions, layout: Layout, kernels: Kernels, byte_counts: ByteCounts
    ) -> None:
        self._options, self._layout = options, layout
        self._scored = Scored(
            options,
            sequence_axis=layout.sequence_axis,
            is_sliced=layout.tensor_parts > 1,
            expert_parts=layout.mesh.shape.get(EXPERT, 1),
            kernels=kernels,
            byte_counts=byte_counts,
        )
        self._is_outdated = options.step_version == 1
        self._train_metrics = options.metrics if options.train_metrics else {}

    def trace_init(self, inputs: StepInputs, batch: Batch) -> tuple[Create, Variables]:
        """With the metrics, so that a mistake in one shows now."""
        # A new function each time: a trace from JAX's cache would show no structure.
        scored = self._transformed(self._options.metrics)
        create = jax.jit(lambda key, batch: scored.init(key, batch), inline=True)
        return create, jax.eval_shape(lambda batch: create(inputs.key(), batch), batch)

    def poolings(
        self, variables: Variables, batch: Batch, mode: Mode, frozen: frozenset[str] = frozenset()
    ) -> list[Pooling]:
        """It takes a trace, so it isn't done where nothing would follow."""
        reports = mutable_state(variables) or terms.names_of(variables.constants, "loss")
        is_divided = len(self._layout.devices) > 1 or self._options.microbatches > 1
        if not is_divided and not (reports and mode == "train"):
            return []
        on_one_device = Scored(
            self._options, frozen_state=frozen, byte_counts=self._scored.byte_counts
        )
        objective = transform(on_one_device, jnp.dtype(self._options.precision))
        return find_poolings(objective, variables, batch, mode, frozen)

    def evaluate(self, variables: Variables, inputs: StepInputs, batch: Batch) -> dict[str, Total]:
        metrics, axes = self._options.metrics, self._layout.axes
        pools = self._pools(self.poolings(variables, batch, "eval"))
        is_undivided = pools and not self._layout.sequence_axis

        def on_device(variables: Variables, inputs: StepInputs, batch: Batch) -> tuple[ByPath, Any]:
            def microbatch(state: ByPath, first: jax.Array, batch: Batch) -> tuple[Any, ByPath]:
                totals, _ = self._transformed(metrics).apply(
                    variables, inputs.key(), batch, first_example=first, axis_name=axes
                )
                return totals, state

            zeros = _zeros(metrics, variables)
            totals, _ = self._accumulate(microbatch, zeros, {}, inputs, batch, is_undivided)
            return {}, self._layout.summed(totals)

        return self._layout.per_device(on_device)(variables, inputs, batch)[1]

    def group_totals(self, variables: Variables, inputs: StepInputs, batch: Batch) -> jax.Array:
        axes = self._layout.axes

        def on_device(variables: Variables, inputs: StepInputs, batch: Batch) -> tuple[ByPath, Any]:
            zeros = jnp.zeros((batch.target.size * len(self._layout.devices), 3))
            by_group = functools.partial(self._scored.by_group, groups=len(zeros))
            apply = transform(by_group, jnp.dtype(self._options.precision)).apply

            def microbatch(state: ByPath, first: jax.Array, batch: Batch) -> tuple[Any, ByPath]:
                key = inputs.key()
                return apply(variables, key, batch, first_example=first, axis_name=axes)[0], state

            totals, _ = self._accumulate(microbatch, zeros, {}, inputs, batch, False)
            return {}, self._layout.summed(totals)

        return self._layout.per_device(on_device)(variables, inputs, batch)[1]

    def state_after(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> ByPath:
        """What a forward pass in training makes of the model's state."""

        def on_device(variables: Variables, inputs: StepInputs, batch: Batch) -> tuple[ByPath, Any]:
            return {}, self._forward(traced, variables, inputs, batch)[1]

        return self._layout.per_device(on_device)(variables, inputs, batch)[1]

    def gradients(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> tuple[ByPath, tuple[dict[str, Total], ByPath]]:
        """Of the loss summed over all examples; with the totals, and the model's new state."""
        on_device = functools.partial(self._gradients, traced)
        trained = without(variables.params, traced.frozen)
        return self._layout.per_device(on_device, trained)(variables, inputs, batch)

    def _gradients(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> tuple[ByPath, Any]:
        params = without(variables.params, traced.frozen)
        scales = self._scales_of_added_losses(traced, variables, inputs, batch)

        def loss(params: ByPath, *microbatch: Any) -> tuple[Any, Any]:
            own = replace(variables, params=variables.params | params)
            totals, state = self._score(traced, own, inputs, *microbatch)
            added = (scale * totals[name][0] for name, scale in scales.items())
            return sum(added, totals["loss"][0]), (totals, state)

        # Sharded weights are gathered again, but an outer policy would overrule the model's own.
        if self._options.sharded and not traced.structure.recomputes:
            loss = jax.checkpoint(loss, policy=all_but_weights)

        def of_microbatch(*microbatch: Any) -> tuple[Any, ByPath]:
            gradients, (totals, state) = jax.grad(loss, has_aux=True)(params, *microbatch)
            return (gradients, totals), state

        zeros = jax.tree.map(jnp.zeros_like, params), _zeros(self._train_metrics, variables)
        sums, state = self._in_turn(traced, of_microbatch, zeros, variables, inputs, batch)
        return sums[0], (self._layout.summed(sums[1]), state)

    def _scales_of_added_losses(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> dict[str, Any]:
        """The gradient is divided by the loss's weight, and these must be by their own."""
        if not (names := terms.names_of(variables.constants, "loss")):
            return {}
        # Weights rarely depend on the model's output, so the compiler drops the rest of this pass.
        totals, _ = self._forward(traced, variables, inputs, batch)
        own, theirs = self._layout.summed((totals["loss"][1], totals[names[0]][1]))
        return dict.fromkeys(names, own / jnp.where(theirs == 0, 1, theirs))

    def _forward(
        self, traced: Traced, variables: Variables, inputs: StepInputs, batch: Batch
    ) -> tuple[dict[str, Total], ByPath]:
        score = functools.partial(self._score, traced, variables, inputs)
        zeros = _zeros(self._train_metrics, variables)
        return self._in_turn(traced, score, zeros, variables, inputs, batch)

    def _score(
        self,
        traced: Traced,
        variables: Variables,
        inputs: StepInputs,
        state: ByPath,
        first: jax.Array,
        batch: Batch,
    ) -> tuple[Any, ByPath]:
        """The totals of some examples in training, and the new state."""
        totals, new = self._transformed(self._train_metrics, traced.frozen_state).apply(
            traced.as_run(replace(variables, state=variables.state | state)),
            inputs.key(),
            batch,
            mode="train",
            first_example=first,
            axis_name=self._layout.axes,
        )
        return totals, mutable_state(new)

    def _transformed(
        self, metrics: Mapping[str, Metric], frozen_state: frozenset[str] = frozenset()
    ) -> Transformed:
        scored = replace(self._scored, metrics=metrics, frozen_state=frozen_state)
        return transform(scored, jnp.dtype(self._options.precision))

    def _pools(self, found: list[Pooling]) -> bool:
        """Whether each device must take the whole batch."""
        return not self._is_outdated and not all(pooling.spans_devices for pooling in found)

    def _in_turn(
        self,
        traced: Traced,
        microbatch: Any,
        zeros: Any,
        variables: Variables,
        inputs: StepInputs,
        batch: Batch,
    ) -> tuple[Any, ByPath]:
        """This device's sums of a training batch, and the new state of all devices."""
        old, is_undivided = mutable_state(variables), self._pools(traced.poolings)
        sums, state = self._accumulate(microbatch, zeros, old, inputs, batch, is_undivided)
        averaged = {
            path: jax.lax.pmean(x, self._layout.axes)
            for path, x in state.items()
            if jnp.issubdtype(x.dtype, jnp.inexact)
        }
        return sums, state | averaged | {path: old[path] for path in traced.frozen_state}

    def _accumulate(
        self,
        microbatch: Any,
        zeros: Any,
        state: ByPath,
        inputs: StepInputs,
        batch: Batch,
        is_undivided: bool,
    ) -> tuple[Any, ByPath]:
        """Sums `microbatch(state, first example, batch) -> (sums, state)` over the microbatches.

        If `is_undivided`, each device takes all examples at once, and keeps its share of the sums.
        """
        count, rows, layout = self._options.microbatches, len(batch.target), self._layout
        if is_undivided:
            batch = jax.lax.all_gather(batch, layout.row_axes, tiled=True)
            sums, state = microbatch(state, inputs.first_example, batch)
            return jax.tree.map(lambda x: x / layout.row_blocks, sums), state
        first = inputs.first_example + jax.lax.axis_index(layout.row_axes) * rows
        if count == 1:
            return microbatch(state, first, batch)

        def add(carry: Any, item: Any) -> tuple[Any, None]:
            # Each starts from the step's state, so that changes once however many there are.
            sums, new = microbatch(carry[1] if self._is_outdated else state, *item)
            return (jax.tree.map(jnp.add, carry[0], sums), new), None

        parts = jax.tree.map(lambda x: x.reshape(count, rows // count, *x.shape[1:]), batch)
        firsts = first + jnp.arange(count) * (rows // count)
        return jax.lax.scan(add, (zeros, state), (firsts, parts))[0]


def _zeros(metrics: Collection[str], variables: Variables) -> Any:
    names = "loss", *metrics, *terms.names_of(variables.constants)
    return dict.fromkeys(names, (jnp.float32(0), jnp.float32(0)))


def without(arrays: ByPath, paths: Collection[str]) -> ByPath:
    return {path: x for path, x in arrays.items() if path not in paths}


def mutable_state(variables: Variables) -> ByPath:
    """Without the controls, which a model only reads, and without companions' state."""
    return without(without_companions(variables).state, variables.constants)
