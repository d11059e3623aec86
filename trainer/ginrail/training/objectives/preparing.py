"""Batches on their way from the data to the step."""

from collections.abc import Sequence

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core import Variables, transform
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch, Position, checked_batch, training_batches
from ginrail.data.loading.sources import HostShard, Splits
from ginrail.data.tokenizers import Artifacts
from ginrail.training.objectives.current_model import CurrentModel
from ginrail.training.options import Options

_SAMPLES = 4


class Preparation:
    """Gives the objective its features, and its turn before each step."""

    def __init__(self, options: Options, artifacts: Artifacts, shard: HostShard) -> None:
        self._objective, self.seed, self.shard = options.objective, options.seed, shard
        self.features: Sequence[str] = options.objective.features if options.objective else ()
        self._samples_targets = options.objective and options.objective.samples_targets
        self._has_only_prompts = spec_of(options.data).has_only_prompts
        model = transform(options.model, options.precision)
        self.model = CurrentModel(
            model, spec_of(options.data), artifacts, options.sequence_parallel
        )
        # Texts to log, from the first held-out batch since this was emptied.
        self.samples: list[str] = []
        if self._samples_targets and options.metrics:
            raise UsageError(
                f"Trainer.metrics has no targets to score under {type(self._objective).__name__}. "
                "Set it to {}. To log a figure of the replies, add a reward with the weight 0."
            )

    def first_batch(self, splits: Splits, seed: int) -> Batch:
        """Of training, for its shapes."""
        if self._objective is None and self._has_only_prompts:
            raise UsageError("Prompts has no replies to learn. Set Trainer.objective = @GRPO().")
        if self._samples_targets and not self._has_only_prompts:
            raise UsageError(
                "The objective samples its own replies. Set Trainer.data = @Prompts()."
            )
        batch, _ = next(training_batches(splits, self.shard, seed, Position(), self.features))
        return self(batch)

    def __call__(
        self,
        batch: Batch,
        weights: Variables | None = None,
        step: int = 0,
        index: int = 0,
        shard: HostShard | None = None,
    ) -> Batch:
        """For a training `step`, or else the held-out batch with this `index`.

        With no `weights`, only the result's shapes mean anything. A later stage has a `shard` of
        its own.
        """
        if self._objective is None:
            return batch
        name, rows = type(self._objective).__name__, (shard or self.shard).rows[: len(batch.target)]
        model = self.model.at(weights, (self.seed, step), rows + index * self.shard.batch_size)
        with explained(f"{name}.prepare fails", always=False):
            given = self._objective.prepare(batch, model)
        if not isinstance(given, Batch):
            raise UsageError(f"{name}.prepare must return a Batch, as `batch._replace(...)` does.")
        inputs = tuple(map(np.asarray, given.inputs))
        features = {key: np.asarray(x) for key, x in given.features.items()}
        if weights is not None and not step and not self.samples and "sample" in features:
            is_real = np.reshape(given.mask, (len(rows), -1)).any(1)
            self.samples = list(map(str, features["sample"][is_real][:_SAMPLES]))
        # Texts go no further.
        features = {key: x for key, x in features.items() if x.dtype.kind not in "OSU"}
        batch = checked_batch(inputs, np.asarray(given.target), np.asarray(given.mask), features)
        if any(x.shape[:1] != rows.shape for x in (*inputs, batch.target, *features.values())):
            raise UsageError(
                f"{name}.prepare was given {len(rows)} rows, and must return as many of each "
                "array, in a tuple for the inputs. Put a row's several samples on a second axis."
            )
        return batch
