"""The pure functions of a run: the first state, one update, and one batch of evaluation."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ginrail.core import Variables, transform
from ginrail.core.frame import Arrays
from ginrail.core.shards import regathering
from ginrail.data.batches import Batch
from ginrail.errors import UsageError
from ginrail.training.controls import Controls
from ginrail.training.devices import AXIS, Layout
from ginrail.training.metrics import Scored, Total
from ginrail.training.patterns import matching
from ginrail.training.recipe import Recipe
from ginrail.training.state import TrainState


class Moment(NamedTuple):
    """What changes between steps or trials. It is traced, so that no change recompiles."""

    seed: Any
    step: Any
    hyperparameters: dict[str, Any]
    first_example: Any

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), self.step)


class Report(NamedTuple):
    loss: Any
    weight: Any
    gradient_norm: Any
    # For each of `watched`, whether it was finite. The update was made only if all were.
    finite: Any


def trained(recipe: Recipe, params: Arrays) -> Arrays:
    """Those that aren't frozen."""
    frozen = matching("Trainer.frozen", recipe.frozen, params)
    if params and frozen == set(params):
        raise UsageError("Trainer.frozen covers every parameter. Leave some to train.")
    return {path: x for path, x in params.items() if path not in frozen}


def watched(recipe: Recipe, variables: Variables) -> list[str]:
    return [
        "the loss",
        *(f"the gradient of '{path}'" for path in sorted(trained(recipe, variables.params))),
        *(f"the state '{path}'" for path in sorted(variables.state)),
        "the gradient's norm",
    ]


class Steps:
    def __init__(self, recipe: Recipe, controls: Controls, layout: Layout) -> None:
        self._recipe, self._controls, self._layout = recipe, controls, layout
        model, dtype, chunk_size = recipe.model, jnp.dtype(recipe.precision), recipe.loss_chunk_size
        self._loss = transform(Scored(model, {"loss": recipe.loss}, chunk_size), dtype)
        metrics = {"loss": recipe.loss, **recipe.metrics}
        self._metrics = transform(Scored(model, metrics, chunk_size), dtype)

    def initialize(
        self, moment: Moment, batch: Batch, given: Variables | None = None
    ) -> TrainState:
        """What is `given` takes the place of new variables."""
        # With the metrics, so that a mistake in one shows now. XLA drops what isn't needed.
        variables = self._metrics.init(moment.key(), batch)
        if given is not None:
            params, state = variables.params | given.params, variables.state | given.state
            variables = replace(variables, params=params, state=state)
        params = trained(self._recipe, variables.params)
        optimizer = self._controls.optimizer(moment.hyperparameters).init(params)
        return TrainState(variables, optimizer, None if self._recipe.ema_decay is None else params)

    def update(self, old: TrainState, moment: Moment, batch: Batch) -> tuple[TrainState, Report]:
        params = trained(self._recipe, old.variables.params)
        gradients, ((loss, weight), model_state) = self._layout.per_device(self._gradients, params)(
            old.variables, moment, batch
        )
        # Scalars are gathered and applied once, since each kernel for each parameter is compiled.
        scale = 1 / jnp.where(weight == 0, 1, weight)
        squares = jnp.array([jnp.square(g).sum() for g in jax.tree.leaves(gradients)])
        loss, norm = loss * scale, jnp.sqrt(squares.sum()) * scale
        if (limit := self._recipe.clip_norm) is not None:
            scale *= jnp.minimum(1, limit / norm)
        states = jax.tree.leaves(jax.tree.map(_stayed_finite, model_state, old.variables.state))
        finite = jnp.hstack(
            [jnp.isfinite(loss), jnp.isfinite(squares), *states, jnp.isfinite(norm)]
        )

        def updated() -> TrainState:
            optimizer = self._controls.optimizer(moment.hyperparameters)
            scaled = jax.tree.map(lambda g: g * scale, gradients)
            updates, optimizer_state = optimizer.update(scaled, old.optimizer, params)
            new = optax.apply_updates(params, updates)
            variables = replace(old.variables, params=old.variables.params | new, state=model_state)
            return TrainState(variables, optimizer_state, self._average(old, new, moment))

        # A branch updates in place. To choose between two states, XLA would copy the old one.
        return jax.lax.cond(finite.all(), updated, lambda: old), Report(loss, weight, norm, finite)

    def evaluate(self, variables: Variables, moment: Moment, batch: Batch) -> dict[str, Total]:
        return self._layout.per_device(self._totals, ())(variables, moment, batch)[1]

    def _average(self, old: TrainState, params: Arrays, moment: Moment) -> Arrays | None:
        if (decay := self._recipe.ema_decay) is None:
            return None
        # As Adam corrects its moments, so that the initial weights don't linger.
        rate = (1 - decay) / -jnp.expm1(moment.step * math.log(max(decay, 1e-30)))
        return optax.incremental_update(params, old.average, rate)

    def _gradients(self, variables: Variables, moment: Moment, batch: Batch) -> tuple[Arrays, Any]:
        """Of the loss summed over this device's examples."""
        params = trained(self._recipe, variables.params)

        def loss(params: Arrays, state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Any]:
            totals, new = self._loss.apply(
                replace(variables, params=variables.params | params, state=state),
                moment.key(),
                batch,
                mode="train",
                first_example=first,
                axis_name=AXIS,
            )
            return totals["loss"][0], (totals["loss"], new.state)

        def microbatch(state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Arrays]:
            gradient = jax.grad(regathering(loss) if self._recipe.sharded else loss, has_aux=True)
            gradients, (total, state) = gradient(params, state, first, batch)
            return (gradients, total), state

        zeros = jax.tree.map(jnp.zeros_like, (params, (jnp.float32(0),) * 2))
        (gradients, total), state = self._accumulate(microbatch, zeros, variables, moment, batch)
        learnt = {
            path: jax.lax.pmean(x, AXIS)
            for path, x in state.items()
            if path not in variables.constants and jnp.issubdtype(x.dtype, jnp.inexact)
        }
        return gradients, (jax.lax.psum(total, AXIS), state | learnt)

    def _totals(self, variables: Variables, moment: Moment, batch: Batch) -> tuple[Arrays, Any]:
        def microbatch(state: Arrays, first: jax.Array, batch: Batch) -> tuple[Any, Arrays]:
            totals, _ = self._metrics.apply(
                variables, moment.key(), batch, first_example=first, axis_name=AXIS
            )
            return totals, state

        zeros = dict.fromkeys(["loss", *self._recipe.metrics], (jnp.float32(0),) * 2)
        totals, _ = self._accumulate(microbatch, zeros, variables, moment, batch)
        return {}, jax.lax.psum(totals, AXIS)

    def _accumulate(
        self, microbatch: Any, zeros: Any, variables: Variables, moment: Moment, batch: Batch
    ) -> tuple[Any, Arrays]:
        """Sums `microbatch(state, first example, batch) -> (sums, state)` over the microbatches."""
        count, rows = self._recipe.microbatches, len(batch.target)
        first = moment.first_example + jax.lax.axis_index(AXIS) * rows
        if count == 1:
            return microbatch(variables.state, first, batch)

        def add(carry: Any, item: Any) -> tuple[Any, None]:
            sums, state = microbatch(carry[1], *item)
            return (jax.tree.map(jnp.add, carry[0], sums), state), None

        parts = jax.tree.map(lambda x: x.reshape(count, rows // count, *x.shape[1:]), batch)
        firsts = first + jnp.arange(count) * (rows // count)
        return jax.lax.scan(add, (zeros, variables.state), (firsts, parts))[0]


def _stayed_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    # A layer may start a state at infinity on purpose.
    return (jnp.isfinite(new) | (new == old)).all()
