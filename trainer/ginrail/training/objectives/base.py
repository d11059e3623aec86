"""What a user writes to train on something other than one loss of one model's output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.base.ranges import RunPath, check_fields
from ginrail.core import Layer
from ginrail.data.loading.batches import Batch
from ginrail.huggingface.importing import PretrainedLM
from ginrail.runs.stored import Checkpoint
from ginrail.training.metrics import Total
from ginrail.training.objectives.current_model import CurrentModel

if TYPE_CHECKING:
    from ginrail.training.objectives.models import Models


@dataclass(frozen=True)
class Companion:
    """A frozen model that an objective calls, such as a teacher. With no arguments, it is the
    trained model as it began.

    Args:
        model: a layer. By default `Trainer.model`.
        init_from: its weights: a run folder, one of its `checkpoints/STEP` or an export. A
            `PretrainedLM` needs none.
        init_checkpoint: which of that run's: `'latest'`, `'best'`, a step or steps to average.
    """

    model: Layer | None = None
    init_from: RunPath | None = None
    init_checkpoint: Checkpoint = "latest"

    def __post_init__(self) -> None:
        check_fields(self)
        if str(self.init_from).startswith(hub.PREFIX):
            raise UsageError(
                f"Companion.init_from is {self.init_from}, but takes a run or an export. Use a "
                "PretrainedLM of that name as the companion."
            )

    @property
    def is_first_self(self) -> bool:
        return self.model is None and self.init_from is None


class Objective:
    """What a run minimises, as `Trainer.objective`. Subclass it, and write `__call__`.

    Its attribute `features` names the data's features that it reads besides the model's inputs, the
    target and the mask. Those are in `batch.features`. Set `counts_examples` if the loss's weight
    counts examples, such as pairs, and not their targets. Rows then have `examples_seen`.
    """

    features: ClassVar[Sequence[str]] = ()
    counts_examples: ClassVar[bool] = False
    # Whether `prepare` puts replies in the target, which then has a length of its own.
    samples_targets: ClassVar[bool] = False

    @property
    def companions(self) -> Mapping[str, Companion | PretrainedLM]:
        """The frozen models by name. By default, the attributes that are a `Companion` or a
        `PretrainedLM`."""
        return {k: x for k, x in vars(self).items() if isinstance(x, Companion | PretrainedLM)}

    def __call__(self, models: "Models", batch: Batch) -> Mapping[str, Total]:
        """Gives `'loss'`, and any figures to log, each as (weighted sum, weight) over some of the
        batch's examples. It is traced, like a layer."""
        raise UsageError(f"{type(self).__name__} has no __call__(self, models, batch). Write it.")

    def prepare(self, batch: Batch, model: CurrentModel) -> Batch:
        """Turns this host's rows, as NumPy arrays, into those that `__call__` gets. It is plain
        Python, which runs before each step and for each held-out batch."""
        return batch


def companions_in(objective: Any) -> dict[str, Companion]:
    """Of `Trainer.objective`, which may be None."""
    given = objective.companions if objective else {}
    if odd := [name for name in given if not name.isidentifier()]:
        raise UsageError(f"A companion is named '{odd[0]}'. Use letters, digits and underscores.")
    return {name: x if isinstance(x, Companion) else Companion(x) for name, x in given.items()}
