"""The model under its objective, as one layer from a batch to totals."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core import is_initializing, terms
from ginrail.core.frame import SequenceSplit, TensorSplit, Training, current_frame, for_device
from ginrail.core.sequences import require_splittable
from ginrail.data.loading.batches import Batch
from ginrail.generation.likelihood import group_totals
from ginrail.layers import lora
from ginrail.layers.attention.kernels.choice import Kernels
from ginrail.runs.state import companion_prefix
from ginrail.training.metrics import ByteCounts, Metric, Total, counting_bytes
from ginrail.training.objectives.base import Objective, companions_in
from ginrail.training.objectives.models import (
    Models,
    StepModel,
    checked_total,
    frozen_caller,
    trained_call,
)
from ginrail.training.step.options import StepOptions

LOSS_CHUNK_SIZES = {"cpu": 512, "gpu": 4096, "tpu": 4096}


@dataclass(frozen=True)
class Scored:
    """The totals are the loss, the `metrics`, and what the objective and the layers report."""

    options: StepOptions
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    frozen_state: frozenset[str] = frozenset()
    # The mapped axis over which sequences are split.
    sequence_axis: str | None = None
    # Whether each layer is divided over the tensor axis.
    is_sliced: bool = False
    expert_parts: int = 1
    kernels: Kernels | None = None
    byte_counts: ByteCounts | None = None

    def __call__(self, batch: Batch) -> dict[str, Total]:
        options = self.options
        self._begin(batch)
        mask = jax.lax.broadcast_in_dim(batch.mask, batch.target.shape, range(batch.mask.ndim))
        batch = batch._replace(mask=mask)
        terms.start_collecting(mask.mean(range(2, mask.ndim)))
        trained = StepModel(options.model, self._chunk_size, trained_call)
        with counting_bytes(self.byte_counts):
            if options.objective is None:
                totals = trained.totals(batch, {"loss": options.loss, **self.metrics})
            else:
                totals = self._of_objective(options.objective, trained, batch)
        return totals | terms.collected()

    def by_group(self, batch: Batch, groups: int) -> jax.Array:
        """The model's own `group_totals`, whatever the objective."""
        self._begin(batch)
        trained = StepModel(self.options.model, self._chunk_size, trained_call)
        return group_totals(trained, batch, self._chunk_size, groups)

    def _begin(self, batch: Batch) -> None:
        options, frame = self.options, current_frame()
        frame.kernels = self.kernels
        frame.training = Training(
            options.is_packed, self.frozen_state, options.step_version, options.padding
        )
        if is_initializing():
            if options.lora:
                lora.install(options.lora, options.new_tokens)
            return
        frame.expert_parts = self.expert_parts
        if self.sequence_axis:
            frame.sequence = SequenceSplit(self.sequence_axis, batch.target.shape[1])
        if self.is_sliced:
            frame.tensor = TensorSplit()

    @property
    def _chunk_size(self) -> int:
        return self.options.loss_chunk_size or for_device(LOSS_CHUNK_SIZES)

    def _of_objective(
        self, objective: Objective, trained: StepModel, batch: Batch
    ) -> dict[str, Total]:
        options, name = self.options, type(objective).__name__
        require_splittable(objective)
        with explained(f"{name} fails"):
            given = objective(Models(trained, self._companions()), batch)
        if not isinstance(given, Mapping) or "loss" not in given:
            raise UsageError(f"{name} must return a dict, as in {{'loss': (total, weight)}}.")
        for key in sorted(given.keys() - {"loss"}):
            terms.log_total(key, *checked_total(key, given[key]))
        observed = StepModel(options.model, self._chunk_size, frozen_caller())
        metrics = observed.totals(batch, self.metrics) if self.metrics else {}
        return {"loss": checked_total("loss", given["loss"]), **metrics}

    def _companions(self) -> dict[str, StepModel]:
        options, found = self.options, {}
        for name, companion in companions_in(options.objective).items():
            call = frozen_caller(companion_prefix(name))
            if name in options.adapters_off:
                call = frozen_caller(without=[lora.SETTINGS])
            layer = companion.model or options.model
            found[name] = StepModel(layer, self._chunk_size, call)
        return found
