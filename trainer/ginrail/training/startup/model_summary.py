"""A model's shapes, and whether some data or some weights fit them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core import Variables, transform
from ginrail.core.structure import Call, observed_structure
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits, ValueRange
from ginrail.layers.lora import is_adapter
from ginrail.runs.state import without_companions
from ginrail.training.options import Options
from ginrail.training.step.passes import Traced


@dataclass(frozen=True)
class ModelSummary:
    output: Any
    variables: Variables
    calls: dict[str, Call]

    @classmethod
    def of(cls, options: Options, inputs: Sequence[Any]) -> "ModelSummary":
        model = transform(options.model, options.precision)
        with explained("The model can't take this data"), observed_structure() as structure:
            output, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), *inputs)
        return cls(output, variables, structure.calls)

    @classmethod
    def of_trace(cls, traced: Traced) -> "ModelSummary":
        """Of the model as the step calls it."""
        structure = traced.structure
        return cls(structure.output, without_companions(traced.variables), structure.calls)

    def require_range(self, splits: Splits, batch: Batch) -> None:
        """Refuses tokens and labels that the model has no row or logit for. JAX would give NaN."""
        tables = [getattr(call.layer, "vocab_size", 0) for call in self.calls.values()]
        limits = [("token", max(tables))] if any(tables) else []
        shape = list(getattr(self.output, "shape", [])) or [0]
        kind = "token" if splits.unit == "tokens" else "label"
        if (
            len(shape) == batch.target.ndim + 1
            and tuple(shape[1:-1]) == batch.target.shape[1:]
            and shape[-1] > 1
            and batch.target.dtype.kind in "iu"
        ):
            limits.append((kind, shape[-1]))
        for extent in splits.extents or _extents_of(batch, kind):
            limit = min((size for of, size in limits if of == extent.kind), default=None)
            if extent.watch:
                extent.watch.limit = limit
            if limit is None or 0 <= extent.lowest <= extent.highest < limit:
                continue
            where, value = extent.find(limit) or (splits.description, extent.highest)
            size = "vocab_size" if extent.kind == "token" else "n_classes"
            remedy = f"Correct the data, or raise the model's {size} to {extent.highest + 1}"
            if value < 0:
                remedy = "Count from 0, and drop any rows in which -1 stands for no label"
            raise UsageError(
                f"{where}: The {extent.kind} {value} is outside the model's range of 0 to "
                f"{limit - 1}. {remedy}."
            )

    def require_weights(self, stored: Variables) -> None:
        """A model with fewer layers would otherwise leave some weights out without a word."""
        ours, theirs = (
            {path: list(x.shape) for path, x in variables.params.items() if not is_adapter(path)}
            for variables in (self.variables, stored)
        )
        for path in sorted(ours | theirs):
            if ours.get(path) != theirs.get(path):
                raise UsageError(
                    f"These bindings change the weights: '{path}' is {theirs.get(path, 'absent')} "
                    f"in the checkpoint and {ours.get(path, 'absent')} in the model. Drop them, or "
                    "train with Trainer.init_from."
                )


@contextlib.contextmanager
def blaming_the_model(options: Options, splits: Splits, batch: Batch) -> Iterator[None]:
    """If a step can't be traced because the model and the data don't fit, to say so is plainer."""
    try:
        yield
    except UsageError:
        if options.objective is None:
            ModelSummary.of(options, batch.inputs).require_range(splits, batch)
        raise


def _extents_of(batch: Batch, kind: Any) -> list[ValueRange]:
    """For data that can't be seen whole."""
    scored = batch.target[batch.mask != 0]
    if scored.dtype.kind not in "iu" or not scored.size:
        return []
    lowest, highest = int(scored.min()), int(scored.max())
    worst = "The data's first batch", lowest if lowest < 0 else highest
    return [ValueRange(kind, lowest, highest, lambda _: worst)]
