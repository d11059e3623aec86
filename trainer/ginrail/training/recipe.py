"""Everything that a user decides about a run."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

import gin
from annotated_types import Lt

from ginrail.core import Layer
from ginrail.data.sources import Data
from ginrail.errors import UsageError
from ginrail.optim import Adam
from ginrail.optim.schedules import Schedule
from ginrail.ranges import Count, DataPath, Natural, Positive, Rate, check_fields
from ginrail.training.metrics import Metric, cross_entropy


@runtime_checkable
class Transformation(Protocol):
    """An Optax optimizer."""

    init: Callable[..., Any]
    update: Callable[..., Any]


@runtime_checkable
class Tracker(Protocol):
    """Where rows of metrics go. It may also have `start(folder, step)` and `close()`."""

    def write(self, row: Mapping[str, Any]) -> None:
        """Takes a flat row with 'step' and 'split'."""


Checkpoint = Literal["latest", "best"] | Count


@dataclass(eq=False)
class Recipe:
    """The Trainer's arguments, which docs/configs.md lists with their meaning."""

    model: Layer
    data: Data
    output_dir: str | PurePath = "runs/default"

    # What is learnt.
    optimizer: Callable[..., Any] | Transformation = Adam
    schedule: Schedule | Sequence[Schedule] | None = None
    nontrainable_param_map: Mapping[str, str] | None = None
    loss: Metric = cross_entropy
    clip_norm: Positive | None = None
    batch_size: Count = 32
    seed: Annotated[Natural, Lt(2**32)] = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    init_from: DataPath | None = None
    init_checkpoint: Checkpoint = "latest"
    init_skip: str | Sequence[str] = ()
    frozen: str | Sequence[str] = ()
    ema_decay: Rate | None = None

    # How it is computed.
    steps: Count = 1000
    microbatches: Count = 1
    sharded: bool = False
    loss_chunk_size: Count = 4096
    max_skipped: Count = 10

    # What is reported and kept.
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    trackers: Sequence[Tracker] = field(default=(), repr=False)
    log_every: Count = 10
    eval_every: Count = 500
    eval_examples: Count | None = None
    checkpoint_every: Count = 500
    checkpoint_seconds: Positive | None = None
    checkpoint_timeout: Positive = 600
    keep_checkpoints: Count = 3
    best_metric: str = "loss"
    higher_is_better: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        self.model, self.data = _built(self.model), _built(self.data)
        self.optimizer = _configured(self.optimizer)
        schedules = self.schedule if isinstance(self.schedule, Sequence) else [self.schedule]
        self.schedule = [_built(schedule) for schedule in schedules if schedule is not None]
        self.trackers = [_built(tracker) for tracker in self.trackers]
        if not all(isinstance(tracker, Tracker) for tracker in self.trackers):
            raise UsageError("Trainer.trackers must each have a method write(row). Add it.")
        if not isinstance(self.data, Data):
            raise UsageError(
                f"Trainer.data is a {type(self.data).__name__}. Describe the data with Text, "
                "Images, Arrays or, for tf.data, Pipeline."
            )
        if taken := {"loss", "step", "split"} & set(self.metrics):
            raise UsageError(f"Trainer.metrics can't have the name '{min(taken)}'. Rename it.")
        if self.best_metric not in ("loss", *self.metrics):
            raise UsageError(
                f"Trainer.best_metric is '{self.best_metric}'. "
                f"Choose from {', '.join(['loss', *self.metrics])}."
            )


def _built(value: Any) -> Any:
    """Lets a config say @X for @X()."""
    return _configured(value)() if inspect.isclass(value) else value


def _configured(function: Any) -> Any:
    """A registered function or class, with its gin bindings even if no config referred to it."""
    if hasattr(function, "__wrapped__") or type(function) not in (type, type(_built)):
        return function  # It is gin's version already, perhaps with a scope.
    try:
        return gin.get_configurable(function)
    except ValueError:
        return function
