"""Direct preference optimisation (Rafailov et al., 2023)."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from ginrail.base.ranges import Positive, check_fields
from ginrail.core import splittable
from ginrail.core.sequences import sum_over_positions
from ginrail.data.loading.batches import Batch
from ginrail.training.metrics import Total
from ginrail.training.objectives.base import Companion, Objective
from ginrail.training.objectives.models import Models


@splittable
@dataclass(frozen=True)
class DPO(Objective):
    """Makes the chosen replies of `Preferences` likelier than the rejected, beside a reference.

    A reply's reward is `beta` times the log of its probability over the reference's. Rows have the
    `margin` between the two rewards, and as `pair_accuracy` the share of margins above 0.

    Args:
        beta: the higher, the nearer the model stays to the reference.
        reference: by default the model as it began, which under LoRA takes no memory.
    """

    beta: Positive = 0.1
    reference: Companion = field(default_factory=Companion)

    features = ("rejected",)
    counts_examples = True

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, models: Models, batch: Batch) -> dict[str, Total]:
        ours, theirs = (
            model.log_probs(batch.inputs, batch.target)
            for model in (models.trained, models["reference"])
        )
        chosen, rejected = (
            self.beta * sum_over_positions(jnp.where(reply != 0, ours - theirs, 0))
            for reply in (batch.mask, batch.features["rejected"])
        )
        return compared(chosen, rejected, batch)


def compared(chosen: jax.Array, rejected: jax.Array, batch: Batch) -> dict[str, Total]:
    """The Bradley-Terry loss of each row's two rewards, and the figures beside it."""
    margin, is_pair = chosen - rejected, sum_over_positions(batch.mask) > 0
    figures = {
        "loss": -jax.nn.log_sigmoid(margin),
        "margin": margin,
        "pair_accuracy": margin > 0,
        "chosen_reward": chosen,
    }
    return {name: (jnp.where(is_pair, x, 0).sum(), is_pair.sum()) for name, x in figures.items()}
