"""Learning a reward from comparisons (Bradley and Terry, 1952; Christiano et al., 2017)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.data.loading.batches import Batch
from ginrail.training.metrics import Total
from ginrail.training.objectives.base import Objective
from ginrail.training.objectives.dpo import compared
from ginrail.training.objectives.models import Models


@dataclass(frozen=True)
class BradleyTerry(Objective):
    """Teaches a reward model to score the chosen conversations of `Preferences` above the rejected.

    The model is a `DecoderClassifier` with one output, or any that gives [batch, length, 1]. A
    reward is its output at a conversation's last token. Rows have the same figures as in `DPO`.
    """

    features = ("rejected",)
    counts_examples = True

    def __call__(self, models: Models, batch: Batch) -> dict[str, Total]:
        rewards = models.trained(*batch.inputs)
        if rewards.shape != (*batch.target.shape, 1):
            raise UsageError(
                f"BradleyTerry needs one output for each token, and gets {list(rewards.shape)}. "
                "Use a DecoderClassifier with n_classes = 1."
            )

        def at_end_of(reply: jax.Array) -> jax.Array:
            # A reply marks targets, and each of those is the next position's input.
            last = jnp.where(reply != 0, jnp.arange(reply.shape[1]) + 1, 0).max(1)
            return rewards[jnp.arange(len(rewards)), last, 0]

        return compared(at_end_of(batch.mask), at_end_of(batch.features["rejected"]), batch)
