"""The pure functions of a run: the first state, one update, and one batch of evaluation."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ginrail.core import Transformed, Variables, terms, transform
from ginrail.core.frame import Arrays
from ginrail.core.shards import all_but_weights
from ginrail.core.structure import Structure, observed_structure
from ginrail.data.loading.batches import Batch
from ginrail.errors import UsageError
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.layers.lora import UP, is_adapter
from ginrail.parallel.layouts import Layout
from ginrail.patterns import matching
from ginrail.runs.state import TrainState
from ginrail.training.metrics import ByteCounts, Metric, Scored, Total
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.options import Options
from ginrail.training.stacked import Group, Part, StackedState, by_layer, stackable

# Makes the variables from a key and a batch. It is jitted, so that its trace serves again.
Create = Callable[[jax.Array, Batch], Variables]


class StepInputs(NamedTuple):
    """What changes between steps or trials. It is traced, so that no change recompiles."""

    seed: Any
    step: Any
    hyperparameters: dict[str, Any]
    first_example: Any

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), self.step)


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


@dataclass(frozen=True)
class Traced:
    """What the step must know of the model, which one trace of its initialisation shows."""

    variables: Variables
    structure: Structure
    frozen: set[str]
    groups: list[Group]
    create: Create


def trained(state: StackedState, frozen: Collection[str]) -> list[str]:
    paths, layer_paths = sorted(set(state.variables.params) - set(frozen)), state.layer_paths
    return [own for path in paths for own in layer_paths.get(path, [path])]


def watched(state: StackedState, frozen: Collection[str]) -> list[str]:
    variables = state.variables
    return [
        "the loss",
        *(f"the gradient of '{path}'" for path in trained(state, frozen)),
        *(f"the state '{path}'" for path in sorted(_learnt(variables.state, variables))),
        "the gradient's norm",
    ]


class Steps:
    def __init__(
        self,
        options: Options,
        nontrainable: Nontrainable,
        layout: Layout,
        kernels: Kernels,
        byte_counts: ByteCounts,
    ) -> None:
        self._options, self._nontrainable, self._layout = options, nontrainable, layout

        def scored(metrics: Mapping[str, Metric]) -> Transformed:
            layer = Scored(
                options.model,
                metrics,
                options.loss_chunk_size,
                layout.sequence_axis,
                kernels,
                options.lora,
                byte_counts,
            )
            return transform(layer, jnp.dtype(options.precision))

        self._in_training = {
            "loss": options.loss,
            **(options.metrics if options.train_metrics else {}),
        }
        self._loss = scored(self._in_training)
        self._metrics = scored({"loss": options.loss, **options.metrics})

    def trace_init(self, inputs: StepInputs, batch: Batch) -> tuple[Create, Variables]:
        """With the metrics, so that a mistake in one shows now."""
        # A new function each time: a trace from JAX's cache would show no structure.
        create = jax.jit(lambda key, batch: self._metrics.init(key, batch), inline=True)
        return create, jax.eval_shape(lambda batch: create(inputs.key(), batch), batch)

    def trace(self, inputs: StepInputs, batch: Batch) -> Traced:
        with observed_structure() as structure:
            create, variables = self.trace_init(inputs, batch)
        frozen = matching("Trainer.frozen", self._options.frozen, variables.params)
        if lora := self._options.lora:
            adapters = set(filter(is_adapter, variables.params))
            matching(
                "LoRA.layers",
                lora.layers,
                [f"{p.removesuffix(UP)}kernel" for p in adapters if p.endswith(UP)],
            )
            also = matching("LoRA.also_train", lora.also_train, variables.params)
            frozen |= set(variables.params) - adapters - also
        if self._options.frozen_precision != "float32":
            # Norms and biases are small, and are used in float32.
            halved = {
                p: x.update(dtype=jnp.bfloat16)
                for p, x in variables.params.items()
                if p in frozen and x.ndim > 1
            }
            variables = replace(variables, params=variables.params | halved)
        if variables.params and frozen == set(variables.params):
            raise UsageError("Trainer.frozen covers every parameter. Leave some to train.")
        can_stack = self._nontrainable.treats_tensors_alone
        groups = stackable(structure.stacks, variables.params, frozen) if can_stack else []
        return Traced(variables, structure, frozen, groups, create)

    def initialize(
        self, traced: Traced, inputs: StepInputs, batch: Batch, given: Variables, stacked: Arrays
    ) -> StackedState:
        """What is `given`, by layer or `stacked` already, takes the place of new variables."""
        variables = traced.create(inputs.key(), batch)
        params = {
            path: x.astype(traced.variables.params[path].dtype)
            for path, x in variables.params.items()
        }
        variables = replace(
            variables, params=params | given.params, state=variables.state | given.state
        )
        return self.first_state(traced, inputs, variables, stacked)

    def first_state(
        self, traced: Traced, inputs: StepInputs, variables: Variables, stacked: Arrays
    ) -> StackedState:
        def first(part: Part, given: Arrays) -> Part:
            part = part._replace(params=part.params | given)
            params = _without(part.params, traced.frozen)
            optimizer = self._nontrainable.optimizer(inputs.hyperparameters).init(params)
            return Part(part.params, optimizer, None if self._options.ema_decay is None else params)

        return StackedState.of(TrainState(variables), traced.groups).map_parts(first, stacked)

    def update(
        self, traced: Traced, old: StackedState, inputs: StepInputs, batch: Batch
    ) -> tuple[StackedState, StepOutputs]:
        variables, layer_paths = old.variables, old.layer_paths
        on_device = functools.partial(self._gradients, traced, layer_paths)
        mapped = self._layout.per_device(
            on_device, _without(variables.params, traced.frozen), layer_paths
        )
        gradients, (totals, learnt) = mapped(variables, inputs, batch)
        loss, weight = totals.pop("loss")
        # Scalars are gathered and applied once, since each kernel for each parameter is compiled.
        scale = 1 / jnp.where(weight == 0, 1, weight)
        squares = _squares(gradients, layer_paths)
        loss, norm = loss * scale, jnp.sqrt(squares.sum()) * scale
        logged = squares * jnp.square(scale) if self._options.log_norms else None
        if (limit := self._options.clip_norm) is not None:
            scale *= jnp.minimum(1, limit / norm)
        states = [_stayed_finite(learnt[path], variables.state[path]) for path in sorted(learnt)]
        finite = jnp.hstack(
            [jnp.isfinite(loss), jnp.isfinite(squares), *states, jnp.isfinite(norm)]
        )

        def stepped(part: Part, gradients: Arrays) -> Part:
            optimizer = self._nontrainable.optimizer(inputs.hyperparameters)
            params, scaled = (
                _without(part.params, traced.frozen),
                jax.tree.map(lambda g: g * scale, gradients),
            )
            updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
                scaled, part.optimizer, params, value=loss
            )
            new = optax.apply_updates(params, updates)
            return Part(
                part.params | new, optimizer_state, self._average(part.average, new, inputs)
            )

        # A branch updates in place. To choose between two states, XLA would copy the old one.
        new = jax.lax.cond(
            finite.all(),
            lambda: old.map_parts(stepped, gradients).with_model_state(learnt),
            lambda: old.with_model_state(_learnt(variables.state, variables)),
        )
        state = variables.state | new.rest.variables.state
        if logged is not None:
            before, after = (_without(x.variables.params, traced.frozen) for x in (old, new))
            moved = jax.tree.map(jnp.subtract, after, before)
            logged = jnp.stack([logged, *(_squares(x, layer_paths) for x in (after, moved))])
        return new.with_model_state(state), StepOutputs(loss, weight, norm, finite, totals, logged)

    def evaluate(self, variables: Variables, inputs: StepInputs, batch: Batch) -> dict[str, Total]:
        return self._layout.per_device(self._totals, ())(variables, inputs, batch)[1]

    def _average(self, average: Arrays | None, params: Arrays, inputs: StepInputs) -> Arrays | None:
        if (decay := self._options.ema_decay) is None:
            return None
        # As Adam corrects its moments, so that the initial weights don't linger.
        rate = (1 - decay) / -jnp.expm1(inputs.step * math.log(max(decay, 1e-30)))
        return optax.incremental_update(params, average, rate)

    def _gradients(
        self,
        traced: Traced,
        layer_paths: Any,
        variables: Variables,
        inputs: StepInputs,
        batch: Batch,
    ) -> tuple[Arrays, Any]:
        """Of the loss summed over this device's examples."""
        params, axes = _without(variables.params, traced.frozen), self._layout.axes

        def score(params: Arrays, state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Any]:
            params = by_layer(variables.params | params, layer_paths)
            totals, new = self._loss.apply(
                replace(variables, params=params, state=variables.state | state),
                inputs.key(),
                batch,
                mode="train",
                first_example=first,
                axis_name=axes,
            )
            return totals, _learnt(new.state, variables)

        zeros = _zeros(self._in_training, variables)
        state = _learnt(variables.state, variables)
        if added := terms.names_of(variables.constants, "loss"):
            # The gradient is divided by the loss's weight, and these must be by their own. Weights
            # rarely depend on the model's output, so the compiler drops the rest of this pass.
            weights, _ = self._accumulate(
                functools.partial(score, params), zeros, state, inputs, batch
            )
            own, theirs = jax.lax.psum((weights["loss"][1], weights[added[0]][1]), axes)
            ratio = own / jnp.where(theirs == 0, 1, theirs)

        def loss(params: Arrays, *arguments: Any) -> tuple[Any, Any]:
            totals, state = score(params, *arguments)
            return sum((ratio * totals[name][0] for name in added), totals["loss"][0]), (
                totals,
                state,
            )

        # An outer policy would overrule the model's own.
        regathers = self._options.sharded and not traced.structure.recomputes
        gradient = jax.grad(
            jax.checkpoint(loss, policy=all_but_weights) if regathers else loss, has_aux=True
        )

        def microbatch(state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Arrays]:
            gradients, (total, state) = gradient(params, state, first, batch)
            return (gradients, total), state

        zeros = jax.tree.map(jnp.zeros_like, params), zeros
        (gradients, total), state = self._accumulate(microbatch, zeros, state, inputs, batch)
        averaged = {
            path: jax.lax.pmean(x, axes)
            for path, x in state.items()
            if jnp.issubdtype(x.dtype, jnp.inexact)
        }
        return gradients, (jax.lax.psum(total, axes), state | averaged)

    def _totals(self, variables: Variables, inputs: StepInputs, batch: Batch) -> tuple[Arrays, Any]:
        def microbatch(state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Arrays]:
            totals, _ = self._metrics.apply(
                variables, inputs.key(), batch, first_example=first, axis_name=self._layout.axes
            )
            return totals, state

        zeros = _zeros(["loss", *self._options.metrics], variables)
        totals, _ = self._accumulate(microbatch, zeros, {}, inputs, batch)
        return {}, jax.lax.psum(totals, self._layout.axes)

    def _accumulate(
        self, microbatch: Any, zeros: Any, state: Arrays, inputs: StepInputs, batch: Batch
    ) -> tuple[Any, Arrays]:
        """Sums `microbatch(state, first example, batch) -> (sums, state)` over the microbatches."""
        count, rows = self._options.microbatches, len(batch.target)
        first = inputs.first_example + jax.lax.axis_index(self._layout.row_axes) * rows
        if count == 1:
            return microbatch(state, first, batch)

        def add(carry: Any, item: Any) -> tuple[Any, None]:
            sums, state = microbatch(carry[1], *item)
            return (jax.tree.map(jnp.add, carry[0], sums), state), None

        parts = jax.tree.map(lambda x: x.reshape(count, rows // count, *x.shape[1:]), batch)
        firsts = first + jnp.arange(count) * (rows // count)
        return jax.lax.scan(add, (zeros, state), (firsts, parts))[0]


def _zeros(metrics: Collection[str], variables: Variables) -> Any:
    return dict.fromkeys([*metrics, *terms.names_of(variables.constants)], (jnp.float32(0),) * 2)


def _squares(arrays: Arrays, stacked: Collection[str]) -> jax.Array:
    """The squared norm of each layer's array."""
    sums = [jnp.square(x).sum(range(path in stacked, x.ndim)) for path, x in sorted(arrays.items())]
    return jnp.hstack(sums or [jnp.zeros(0)])


def _without(arrays: Arrays, paths: Collection[str]) -> Arrays:
    return {path: x for path, x in arrays.items() if path not in paths}


def _learnt(state: Arrays, variables: Variables) -> Arrays:
    """Without the controls, which a model only reads."""
    return _without(state, variables.constants)


def _stayed_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    # A layer may start a state at infinity on purpose.
    return (jnp.isfinite(new) | (new == old)).all()
