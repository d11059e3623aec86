"""Models as an objective calls them, within the step."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained, is_our_module
from ginrail.core import Layer, terms
from ginrail.core.capabilities import HasHead, features_and_head
from ginrail.core.frame import Scope, current_frame, entered
from ginrail.core.log_probs import chunked_log_probs
from ginrail.core.sequences import is_splittable, require_splittable
from ginrail.core.shards import moved
from ginrail.core.slices import is_sliceable, logits_of, sliceable, whole
from ginrail.core.structure import observed_structure, structure
from ginrail.core.transforms.chunks import sum_chunks
from ginrail.data.loading.batches import Batch
from ginrail.training.metrics import Metric, Total

# In a trace, the name of the scope of all that has no backward pass.
NO_GRADIENT = "#no_gradient"

# Calls a function of some inputs as a part of a model, in a scope at that model's root.
Caller = Callable[..., Any]


class StepModel:
    """A model with its weights in place. Call it on a batch's inputs, as often as you need.

    Args:
        layer, chunk_size, call: the Trainer's own. Only the Trainer makes a StepModel.
    """

    def __init__(self, layer: Layer, chunk_size: int, call: Caller) -> None:
        self.layer, self.chunk_size, self._call = layer, chunk_size, call

    def with_layer(self, layer: Layer) -> "StepModel":
        # Another form of the model, with the same weights.
        return StepModel(layer, self.chunk_size, self._call)

    def __call__(self, *inputs: Any) -> Any:
        require_splittable(self.layer)
        return self._call(Scope(), self.layer, *inputs)

    def features_and_head(self, *inputs: Any) -> tuple[Any, Layer]:
        """The model in two parts, so that `scan_chunks` can take its logits a chunk at a time. The
        head of a model that has none changes nothing."""
        require_splittable(self.layer)
        scope = Scope()
        features, head = self._call(scope, features_and_head, self.layer, *inputs)

        def called(x: Any) -> Any:
            return self._call(copy.deepcopy(scope), head, x)

        # Another's head may go on to compare its logits, as a softmax does.
        author = getattr(getattr(self.layer, "features_and_head", None), "__module__", "")
        return features, sliceable(called) if is_our_module(author) else called

    def log_probs(self, inputs: Sequence[Any], targets: jax.Array) -> jax.Array:
        """The log-probability of each of the `targets` [batch, length], for a tuple of `inputs`.
        It holds the logits of `Trainer.loss_chunk_size` tokens at a time."""
        if not isinstance(inputs, tuple | list):
            raise UsageError("log_probs takes a tuple of inputs, as in log_probs((x,), targets).")
        return chunked_log_probs(self, inputs, targets, self.chunk_size)

    def totals(self, batch: Batch, metrics: Mapping[str, Metric]) -> dict[str, Total]:
        """Applies each loss or metric to the output for `batch`, in chunks where it can. A gradient
        flows through the one named `'loss'` alone."""
        has_chunks = isinstance(self.layer, HasHead) and batch.target.ndim > 1
        for metric in metrics.values():
            require_splittable(metric)
        if not has_chunks or not all(map(is_splittable, metrics.values())):
            return _applied(metrics, self(*batch.inputs), batch.target, batch.mask)
        features, head = self.features_and_head(*batch.inputs)

        def of_chunk(chunk: Any) -> tuple[jax.Array, dict[str, Total]]:
            totals = _applied(metrics, logits_of(head, chunk[0]), *chunk[1:])
            return totals["loss"][0] if "loss" in totals else jnp.float32(0), totals

        loss, totals = sum_chunks(of_chunk, (features, batch.target, batch.mask), self.chunk_size)
        return {name: (loss, x[1]) if name == "loss" else x for name, x in totals.items()}


class Models:
    """What an objective is given: `models.trained`, and each companion as `models[name]`.

    Args:
        trained: the `StepModel` that learns.
        companions: the others, which run in evaluation mode and pass no gradient.
    """

    def __init__(self, trained: StepModel, companions: Mapping[str, StepModel]) -> None:
        self.trained, self._companions = trained, companions

    def __getitem__(self, name: str) -> StepModel:
        if name not in self._companions:
            raise UsageError(
                f"The objective has no companion '{name}'. Give it an attribute of that name, "
                "which is a Companion or a PretrainedLM."
            )
        return self._companions[name]


def trained_call(scope: Scope, function: Layer, *inputs: Any) -> Any:
    frame = current_frame()
    outer, frame.scope = frame.scope, scope
    try:
        return function(*inputs)
    finally:
        frame.scope = outer


def frozen_caller(prefix: str = "", without: Sequence[str] = ()) -> Caller:
    """For the variables under `prefix`, or with none the trained model's, less some constants."""
    return functools.partial(_frozen_call, prefix, without)


def checked_total(name: str, total: Any) -> Total:
    if not isinstance(total, tuple) or [jnp.shape(x) for x in total] != [(), ()]:
        raise UsageError(
            f"The function for '{name}' must return two scalars: a weighted sum and its "
            "weight, as in `return (values * mask).sum(), mask.sum()`."
        )
    return jnp.float32(total[0]), jnp.float32(total[1])


def _frozen_call(
    prefix: str, without: Sequence[str], scope: Scope, function: Layer, *inputs: Any
) -> Any:
    """The model sees its own paths and keys, as if it ran alone. Its effects are dropped."""
    outer = current_frame()
    is_new = outer.initial_state is not None
    if is_new:
        outer.require_own_trace("create a companion")
    # Only the trained model's own call may create its variables.
    is_scratch = is_new and not prefix
    inner = replace(
        outer,
        params={} if is_scratch else moved(outer.params, prefix, ""),
        state={} if is_scratch else moved(outer.state, prefix, ""),
        constants={k: x for k, x in moved(outer.constants, prefix, "").items() if k not in without},
        initial_state={} if is_new else None,
        mode="eval",
        collects_terms=False,
        recording=False,
        scope=scope,
        uses=Counter(),
    )
    with entered(inner), observed_structure() as seen, jax.named_scope(NO_GRADIENT):
        output = function(*inputs)
    if prefix and outer.initial_state is not None:
        state = moved(inner.initial_state or {}, "", prefix)
        constants = {k: x for k, x in inner.constants.items() if not terms.is_term(k)}
        outer.params |= moved(inner.params, "", prefix)
        outer.initial_state |= state
        outer.state |= state
        outer.constants |= moved(constants, "", prefix)
        structure().include(seen, prefix)
    return jax.tree.map(lambda x: x if callable(x) else jax.lax.stop_gradient(x), output)


def _applied(
    metrics: Mapping[str, Metric], output: Any, target: jax.Array, mask: jax.Array
) -> dict[str, Total]:
    totals = {}
    structure().output = jax.eval_shape(lambda: output)
    for name, metric in metrics.items():
        with explained("The loss fails" if name == "loss" else f"The metric '{name}' fails"):
            given = output if is_sliceable(metric) else whole(output)
            total = metric(given if name == "loss" else jax.lax.stop_gradient(given), target, mask)
        totals[name] = checked_total(name, total)
    return totals
