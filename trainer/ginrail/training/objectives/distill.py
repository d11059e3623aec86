"""Knowledge distillation (Hinton, Vinyals and Dean, 2015)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base import hub
from ginrail.base.ranges import Positive, Rate, RunPath, check_fields
from ginrail.core import Layer, splittable
from ginrail.core.transforms.chunks import sum_chunks
from ginrail.data.loading.batches import Batch
from ginrail.huggingface.importing import PretrainedLM
from ginrail.runs.stored import Checkpoint
from ginrail.training.metrics import Total, cross_entropy, weighted
from ginrail.training.objectives.base import Companion, Objective
from ginrail.training.objectives.models import Models


@splittable
@dataclass(frozen=True)
class Distill(Objective):
    """Teaches a model another's predictions, by the KL divergence from the teacher's to its own.
    Both must have the same tokens or classes. Rows have `kl` and the targets' `cross_entropy`.

    Args:
        teacher: a run folder, one of its `checkpoints/STEP`, an export or `hf:NAME`.
        temperature: divides both models' logits. The loss is multiplied by its square.
        hard_weight: the share of the loss that is the cross-entropy of the data's own targets.
        model: the model of the teacher's run. A config takes it from that run. In Python, it is by
            default the student's.
        checkpoint: which of that run's, as in `Companion.init_checkpoint`.
    """

    teacher: RunPath
    temperature: Positive = 1.0
    hard_weight: Rate = 0.0
    model: Layer | None = None
    checkpoint: Checkpoint = "latest"

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def companions(self) -> Mapping[str, Companion | PretrainedLM]:
        if str(self.teacher).startswith(hub.PREFIX):
            return {"teacher": PretrainedLM(self.teacher)}
        return {"teacher": Companion(self.model, self.teacher, self.checkpoint)}

    def __call__(self, models: Models, batch: Batch) -> dict[str, Total]:
        ours, our_head = models.trained.features_and_head(*batch.inputs)
        theirs, their_head = models["teacher"].features_and_head(*batch.inputs)

        def of_chunk(chunk: Any) -> tuple[jax.Array, dict[str, Total]]:
            logits, (target, mask) = our_head(chunk[0]), chunk[2:]
            hard = cross_entropy(logits, target, mask)
            soft = weighted(self._divergence(their_head(chunk[1]), logits), mask)
            loss = (1 - self.hard_weight) * self.temperature**2 * soft[0]
            loss += self.hard_weight * hard[0] if self.hard_weight else 0
            return loss, {"kl": soft, "cross_entropy": hard}

        arrays = ours, theirs, batch.target, batch.mask
        if batch.target.ndim == 1:
            loss, figures = of_chunk(arrays)
        else:
            loss, figures = sum_chunks(of_chunk, arrays, models.trained.chunk_size)
        return {"loss": (loss, batch.mask.sum()), **figures}

    def _divergence(self, theirs: jax.Array, ours: jax.Array) -> jax.Array:
        # Either may have more logits than the tokenizer has tokens.
        size = min(theirs.shape[-1], ours.shape[-1])
        theirs, ours = (
            jax.nn.log_softmax(x.astype(jnp.float32) / self.temperature)[..., :size]
            for x in (theirs[..., :size], ours)
        )
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1)
