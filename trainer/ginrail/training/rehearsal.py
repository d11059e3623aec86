"""The data and the model put together, with nothing compiled: most mistakes show here."""

from dataclasses import dataclass
from typing import Any

from ginrail.core import Variables
from ginrail.core.naming import Call
from ginrail.data.batches import Batch, Position, training_batches
from ginrail.data.sources import Splits, load
from ginrail.data.tokenizers import Kept
from ginrail.training.console import warn
from ginrail.training.fine_tuning import Donor
from ginrail.training.outline import Outline
from ginrail.training.program import Program
from ginrail.training.recipe import Recipe
from ginrail.training.run_folder import RunFolder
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
    # What Trainer.init_from gives a new run, and an account of it.
    gift: tuple[Variables, str] | None

    @classmethod
    def of(cls, recipe: Recipe, program: Program) -> "Rehearsal":
        share, folder = program.share(), RunFolder(recipe.output_dir)
        is_tuning = recipe.init_from and not folder.has_weights()
        donor = Donor(recipe, program.layout) if is_tuning else None
        splits = loaded(recipe.data, donor.vocabulary() if donor else folder.kept())
        with explained("The data can't be read", always=False):
            batch, _ = next(training_batches(splits, share, recipe.seed, Position()))
        outline = Outline.of(recipe, batch.inputs)
        outline.require_range(splits, batch)
        with explained("The training step can't be traced"):
            shapes = program.shapes(batch)
        return cls(
            splits, batch, shapes, outline.calls, donor.gift(shapes.variables) if donor else None
        )


def loaded(data: Any, kept: Kept) -> Splits:
    with explained("The data can't be loaded", always=False):
        splits = load(data, kept)
    for note in splits.notes[:_MOST_NOTES]:
        warn(note)
    if len(splits.notes) > _MOST_NOTES:
        warn(f"The data has {len(splits.notes) - _MOST_NOTES} more of the kind.")
    return splits
