"""The data and the model put together, with nothing compiled: most mistakes show here."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ginrail.core import transform
from ginrail.core.naming import Call, observed_calls
from ginrail.data.batches import Batch, Position, training_batches
from ginrail.data.sources import Extent, Splits, load
from ginrail.data.tokenizers import Kept
from ginrail.errors import UsageError
from ginrail.training.console import warn
from ginrail.training.program import Program
from ginrail.training.recipe import Recipe
from ginrail.training.state import TrainState
from ginrail.user_code import explained

_MOST_NOTES = 3


@dataclass(frozen=True)
class Rehearsal:
    splits: Splits
    # This host's rows of the first one.
    batch: Batch
    shapes: TrainState
    calls: dict[str, Call]

    @classmethod
    def of(cls, recipe: Recipe, program: Program, kept: Kept) -> "Rehearsal":
        share = program.share()
        splits = loaded(recipe.data, kept)
        with explained("The data can't be read", always=False):
            batch, _ = next(training_batches(splits, share, recipe.seed, Position()))
        with explained("The model can't take this data"):
            calls = require_fit(recipe, splits, batch)
        with explained("The training step can't be traced"):
            return cls(splits, batch, program.shapes(batch), calls)


def loaded(data: Any, kept: Kept) -> Splits:
    with explained("The data can't be loaded", always=False):
        splits = load(data, kept)
    for note in splits.notes[:_MOST_NOTES]:
        warn(note)
    if len(splits.notes) > _MOST_NOTES:
        warn(f"So were those of {len(splits.notes) - _MOST_NOTES} more file(s).")
    return splits


def require_fit(recipe: Recipe, splits: Splits, batch: Batch) -> dict[str, Call]:
    """Refuses tokens and labels that the model has no row or logit for. JAX would give NaN."""
    model = transform(recipe.model, recipe.precision)
    with observed_calls() as calls:
        output, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), *batch.inputs)
    limits = {}
    if sizes := [x for call in calls.values() if (x := getattr(call.layer, "vocab_size", None))]:
        limits["token"] = max(sizes), "vocab_size"
    scores_classes = (
        getattr(output, "shape", (0,))[:-1] == batch.target.shape and output.shape[-1] > 1
    )
    if scores_classes and batch.target.dtype.kind in "iu":
        is_text = splits.unit == "tokens"
        limits["token" if is_text else "label"] = (
            min(output.shape[-1], limits.get("token", (np.inf,))[0] if is_text else np.inf),
            "vocab_size" if is_text else "n_classes",
        )
    for extent in splits.extents or _extents_of(batch, splits.unit):
        limit, argument = limits.get(extent.kind, (None, ""))
        if limit is not None and not 0 <= extent.lowest <= extent.highest < limit:
            where, value = extent.find(limit) or (splits.description, extent.highest)
            remedy = (
                f"Set the model's {argument} to {extent.highest + 1} or more, or correct the data"
            )
            raise UsageError(
                f"{where}: The {extent.kind} {value} is outside the model's range of 0 to "
                f"{limit - 1}. {'Count from 0' if value < 0 else remedy}."
            )
    return calls


def _extents_of(batch: Batch, unit: str) -> list[Extent]:
    """For data that can't be seen whole."""
    scored = batch.target[batch.mask != 0]
    if scored.dtype.kind not in "iu" or not scored.size:
        return []
    lowest, highest = int(scored.min()), int(scored.max())
    worst = "The data's first batch", lowest if lowest < 0 else highest
    return [Extent("token" if unit == "tokens" else "label", lowest, highest, lambda _: worst)]
