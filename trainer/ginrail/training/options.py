"""Everything that a user decides about a run."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePath
from typing import Annotated, Any, Literal, Protocol, Self, cast, runtime_checkable

import jax
from annotated_types import Le, Lt

from ginrail.base import hub
from ginrail.base.direction import Goal
from ginrail.base.errors import RunFailure, UsageError, causes, first_line, is_out_of_memory
from ginrail.base.ranges import (
    AnyCount,
    AnyPositive,
    Count,
    Location,
    MayChange,
    Natural,
    Positive,
    Rate,
    RunPath,
    check_fields,
    checked,
)
from ginrail.base.stages import Staged, ranges_of, stages_of
from ginrail.core import Layer
from ginrail.data.datasets.chat import within_context
from ginrail.data.interface import Data, spec_of
from ginrail.huggingface.importing import PretrainedLM, body_of, context_of, fetch_config, pinned
from ginrail.layers.attention.kernels.choice import Kernel
from ginrail.layers.lora import LoRA
from ginrail.optim import Adam
from ginrail.optim.schedules import Schedule
from ginrail.parallel import compilation_cache
from ginrail.runs import base_models
from ginrail.runs.base_models import BaseModel
from ginrail.runs.folder import RunFolder
from ginrail.runs.stored import Checkpoint, run_and_step
from ginrail.training.bindings import Bindings, built, configured
from ginrail.training.metrics import Metric, cross_entropy
from ginrail.training.objectives.base import Objective

# The options that decide the steps.
BUDGETS = "epochs", "tokens", "flops"


@runtime_checkable
class Transformation(Protocol):
    """An Optax optimizer."""

    init: Callable[..., Any]
    update: Callable[..., Any]


@runtime_checkable
class Tracker(Protocol):
    """Where rows of metrics go.

    It may also have `start(folder, step)`, `write_sample(step, name, sample)` and `close()`, and
    `set_exit_status(status)`, which comes before `close()`.
    """

    def write(self, row: Mapping[str, Any]) -> None:
        """Takes a flat row with 'step' and 'split'."""


@dataclass(eq=False)
class Options:
    """The Trainer's arguments. Building them reads no file, and asks no server.

    Args:
        model: a layer or a plain function, from a batch's inputs to its output.
        data: a data set, such as `Text` or `Images`.
        output_dir: the run folder. `--output_dir` wins.
        optimizer: a function that returns an Optax transformation, or a finished one, which no
            schedule can reach into.
        schedule: a function `(history, step) -> {name: value}`, or a list of them. Each entry sets
            the optimizer's argument of that name, and the model state whose path ends in it.
        nontrainable_param_map: maps a state variable, matched by the end of its path, to a
            schedule's entry of another name.
        loss: `(output, target, mask) -> (weighted sum, weight)`.
        clip_norm: the most that the gradient's global norm may be.
        batch_size: over all devices. It must divide by devices x `microbatches` /
            `sequence_parallel`. `{first step: size}` makes stages, of which evaluation takes the
            first.
        seed: of the weights, the data's order and all noise.
        precision: `'float32'` or `'bfloat16'`, for matrix products. Weights stay float32.
        init_from: weights to start from: a run folder, one of its `checkpoints/STEP`, an export or
            `hf:NAME`.
        init_checkpoint: which of that run's: `'latest'`, `'best'`, a step, or a list of steps to
            average.
        init_skip: patterns of variables to reinitialise; and `'tokenizer'`, to learn a new
            vocabulary.
        frozen: patterns of parameters that get no gradient and no optimizer state.
        ema_decay: keeps a moving average of the weights, which evaluation, sampling, export and
            `init_from` use.
        steps: the number of updates. The last always logs, evaluates and saves.
        microbatches: parts of a batch whose gradients are accumulated in turn, to save memory.
        sharded: whether weights and optimizer state are sharded over the devices.
        loss_chunk_size: how many tokens' logits a device holds at once. None is 4,096, or 512 on a
            CPU, whose cache then holds them.
        max_skipped: non-finite updates are skipped. So many in a row exit 3, and so do as many in
            all if they are 1% of the steps. So many batches in a row with no target exit 2.
        metrics: functions like `loss`, by name, to compute in evaluation.
        trackers: where rows go besides `metrics.jsonl` and TensorBoard.
        log_every, eval_every, checkpoint_every: in steps.
        eval_examples: a limit for all evaluations, which then take a fixed, even spread of each
            set. By default they take all.
        checkpoint_seconds: also saves when the last save is this old.
        checkpoint_timeout: seconds after which a save counts as failed.
        keep_checkpoints: how many of the latest to keep, besides the best.
        best_metric: the held-out metric that makes a checkpoint the best.
        higher_is_better: its direction. It must be bound unless the name is a known one.
        sequence_parallel: over how many devices each sequence is spread.
        tensor_parallel: among how many devices each layer's heads, hidden units and vocabulary are
            divided.
        expert_parallel: among how many devices each layer's experts are divided.
        replicas: with `sharded`, the number of groups of devices that each hold all the weights.
        attention_kernel: `'auto'`, `'xla'`, `'splash'` or `'cudnn'`.
        splash_block_size: how many queries and keys the splash kernel takes at once, at most.
        lora: a `LoRA`, to train low-rank adapters in place of the weights.
        frozen_precision: `'bfloat16'` halves the memory of frozen matrices.
        matmul_precision: `'highest'` multiplies float32 in full. Otherwise TPUs round its factors
            to bfloat16, and recent GPUs to TF32.
        deterministic: makes XLA repeat itself bit for bit on GPUs.
        eval_sets: more data sets to evaluate on, by name. Their metrics are `NAME/loss` and so on.
        callbacks: instances of `Callback`, which run in this order.
        loss_by_position: whether evaluations of text also give the cross-entropy after 1, 2, 4 and
            more tokens of context. It takes a second pass.
        train_metrics: whether training rows have `metrics` too.
        log_norms: whether they have the norms of gradients, weights and updates, by layer.
        keep_every: checkpoints at multiples of this step are kept for good.
        branch_from: `RUN/checkpoints/STEP`, whose weights, optimizer state, history and place in
            the data a new run starts with.
        step_version: 1 keeps the step of runs stored in formats 1 and 2, and warns of each of its
            faults that the run has.
        eval_version: 1 evaluates as those runs did: `eval_examples` takes the first examples,
            and only during training; and `eval_sets` keep what was trained on.
        objective: an `Objective` to minimise. By default, `loss` of the model's output.
        skip_steps: steps that make no update, so that their batches are left out, as in
            `[120, (340, 360)]`. A pair is a first and a last. Other steps keep their batches.
        epochs: decides `steps`, as so many passes over the data. One over a `Mixture` has as many
            examples as all its sources together.
        tokens: decides `steps`, as so many tokens read.
        flops: decides `steps`, as so many model FLOPs.
    """

    model: Layer
    data: Data
    output_dir: Location[str | PurePath] = "runs/default"

    # What is learnt.
    optimizer: Callable[..., Any] | Transformation = Adam
    schedule: Schedule | Sequence[Schedule] | None = None
    nontrainable_param_map: Mapping[str, str] | None = None
    loss: Metric = cross_entropy
    clip_norm: AnyPositive | None = None
    batch_size: Staged[Annotated[AnyCount, Le(2**24)]] = 32
    seed: Annotated[Natural, Lt(2**32)] = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    init_from: RunPath | None = None
    init_checkpoint: Checkpoint = "latest"
    init_skip: str | Sequence[str] = ()
    frozen: str | Sequence[str] = ()
    ema_decay: Rate | None = None

    # How it is computed.
    steps: MayChange[AnyCount] = 1000
    microbatches: MayChange[Annotated[AnyCount, Le(2**16)]] = 1
    sharded: MayChange[bool] = False
    loss_chunk_size: MayChange[AnyCount | None] = None
    max_skipped: MayChange[AnyCount] = 10

    # What is reported and kept.
    metrics: MayChange[Mapping[str, Metric]] = field(default_factory=dict)
    trackers: Sequence[Tracker] = field(default=(), repr=False)
    log_every: MayChange[AnyCount] = 10
    eval_every: MayChange[AnyCount] = 500
    eval_examples: MayChange[AnyCount | None] = None
    checkpoint_every: MayChange[AnyCount] = 500
    checkpoint_seconds: MayChange[AnyPositive | None] = None
    checkpoint_timeout: MayChange[AnyPositive] = 600
    keep_checkpoints: MayChange[AnyCount] = 3
    best_metric: MayChange[str] = "loss"
    higher_is_better: MayChange[bool | None] = None

    # The mesh, and kernels.
    sequence_parallel: MayChange[Count] = 1
    replicas: MayChange[Count] = 1
    attention_kernel: MayChange[Kernel] = "auto"

    # Fine-tuning.
    lora: LoRA | None = None
    frozen_precision: Literal["float32", "bfloat16"] = "float32"

    # Numerics on accelerators.
    matmul_precision: Literal["default", "highest"] = "default"
    deterministic: MayChange[bool] = False

    # Studying a run.
    eval_sets: Mapping[str, Data] = field(default_factory=dict, repr=False)
    callbacks: Sequence[Any] = field(default=(), repr=False)
    train_metrics: MayChange[bool] = False
    log_norms: MayChange[bool] = False
    keep_every: MayChange[AnyCount | None] = None
    branch_from: RunPath | None = None

    # For stored runs.
    step_version: Literal[1, 2] = 2
    eval_version: MayChange[Literal[1, 2]] = 2

    objective: Objective | None = None
    splash_block_size: MayChange[Literal[128, 256, 512, 1024, 2048]] = 512
    loss_by_position: MayChange[bool] = False

    # Steering.
    skip_steps: MayChange[Sequence[AnyCount | tuple[AnyCount, AnyCount]]] = ()
    epochs: MayChange[Positive | None] = None
    tokens: MayChange[Positive | None] = None
    flops: MayChange[Positive | None] = None

    # More axes of the mesh.
    tensor_parallel: MayChange[Count] = 1
    expert_parallel: MayChange[Count] = 1

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        # Here the caller's own arguments can still be told from those that gin adds.
        self = super().__new__(cls)
        vars(self)["passed"] = {*[f.name for f in fields(cls)][: len(positional)], *named}
        return self

    def __post_init__(self) -> None:
        check_fields(self)
        for x in fields(self):
            if x.name in ("batch_size", "skip_steps") and (value := getattr(self, x.name)):
                setattr(self, x.name, checked(f"Trainer.{x.name}", value, x.type))
        self.model, self.data = built(self.model), built(self.data)
        self.lora, self.objective = built(self.lora), built(self.objective)
        self.optimizer = configured(self.optimizer)
        schedules = self.schedule if isinstance(self.schedule, Sequence) else [self.schedule]
        self.schedule = [built(schedule) for schedule in schedules if schedule is not None]
        self.trackers = [built(tracker) for tracker in self.trackers]
        self.callbacks = [built(callback) for callback in self.callbacks]
        self.eval_sets = {name: built(data) for name, data in self.eval_sets.items()}
        self.passed: set[str]
        if self.passed & {"steps", *BUDGETS}:  # An argument outranks a config's budget.
            for name in [x for x in BUDGETS if getattr(self, x) and x not in self.passed]:
                setattr(self, name, None)
                self.passed.add(name)
        self._require_kinds()
        self._require_consistency()
        self.bindings, self._as_built = Bindings.current(), self._values()
        # The pretrained model that the run starts from, once it is resolved.
        self.base_model: BaseModel | None = None

    @property
    def goal(self) -> Goal:
        return Goal.of(self.best_metric, self.higher_is_better)

    @property
    def length_option(self) -> str:
        # The one that says how long the run is.
        return next((name for name in BUDGETS if getattr(self, name)), "steps")

    @property
    def schedules(self) -> list[Schedule]:
        # `schedule` has been made a list.
        return cast(list[Schedule], self.schedule)

    @property
    def spreads_weights(self) -> bool:
        # Whether a device has only a part of them.
        return self.sharded or self.expert_parallel * self.tensor_parallel > 1

    def skips(self, step: int) -> bool:
        # Whether `skip_steps` has it.
        return any(step in steps for steps in ranges_of(self.skip_steps))

    @functools.cached_property
    def base_models(self) -> dict[str, BaseModel]:
        # A run that has begun has its own note of them, and so needs no network.
        noted = base_models.read(RunFolder(self.output_dir))
        return noted or (
            base_models.read(run_and_step(self.branch_from)[0]) if self.branch_from else {}
        )

    def resolved(self) -> Self:
        # With what follows from a pretrained model's config, which is fetched once.
        body = body_of(self.model)
        name = body.name if isinstance(body, PretrainedLM) else self.init_from
        is_pretrained = isinstance(body, PretrainedLM) or str(name).startswith(hub.PREFIX)
        if self.base_model or not is_pretrained:
            return self
        self.passed = self._set_in_python()
        with self._pinned():
            self.base_model = fetch_config(str(name))
            if isinstance(body, PretrainedLM):
                self.init_from, whole = self.init_from or name, cast(Any, self.model)
                self.model = (
                    body.decoder() if body is whole else replace(whole, body=body.decoder())
                )
        context = context_of(self.base_model)
        self.data = within_context(self.data, context)
        self.eval_sets = {k: within_context(x, context) for k, x in self.eval_sets.items()}
        self._as_built = self._values()
        return self

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # All of a run's work is done within this, since other runs may share the process.
        compilation_cache.turn_on()
        precision: Any = contextlib.nullcontext()
        if self.matmul_precision != "default":
            precision = jax.default_matmul_precision(self.matmul_precision)
        with _explaining_memory(), self.bindings.active(), self._pinned(), precision:
            self.resolved()
            yield

    def config_file(self) -> str:
        # The bindings, and what Python code has set in their place.
        names = self._set_in_python() - {"output_dir", "metrics", "trackers", "eval_sets"}
        return self.bindings.config_file({k: x for k, x in self._values().items() if k in names})

    def _pinned(self) -> contextlib.AbstractContextManager[None]:
        return pinned(lambda: self.base_models, spec_of(self.data).tokenizer)

    def _values(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def _set_in_python(self) -> set[str]:
        return self.passed | {k for k, x in self._values().items() if x is not self._as_built[k]}

    def _require_kinds(self) -> None:
        if not all(isinstance(tracker, Tracker) for tracker in self.trackers):
            raise UsageError("Trainer.trackers must each have a method write(row). Add it.")
        if not isinstance(self.objective, Objective | None):
            raise UsageError("Trainer.objective must subclass ginrail.training.Objective.")
        if not isinstance(self.data, Data):
            raise UsageError(
                f"Trainer.data is a {type(self.data).__name__}. Describe the data with Text, "
                "Images, Arrays or, for tf.data, Pipeline."
            )
        if not inspect.signature(self.data.load).parameters:
            raise UsageError(
                f"{type(self.data).__name__}.load takes no argument. Write load(self, kept=None)."
            )
        for name, data in self.eval_sets.items():
            if not isinstance(data, Data) or not name or "/" in name:
                raise UsageError(
                    f"Trainer.eval_sets has '{name}': {type(data).__name__}. Give each a name "
                    "without a slash, and a data set, as in {'wiki': @wiki/Text()}."
                )

    def _require_consistency(self) -> None:
        stages_of(self.batch_size, "Trainer.batch_size")
        if len(bound := [f"Trainer.{x}" for x in BUDGETS if getattr(self, x)]) > 1:
            raise UsageError(f"{' and '.join(bound)} each decide the steps. Leave only one bound.")
        if not all(ranges_of(self.skip_steps)):
            raise UsageError("Trainer.skip_steps has a pair out of order. Write (first, last).")
        if self.replicas > 1 and not self.sharded:
            raise UsageError(
                "Trainer.replicas is the number of groups of devices that each shard the weights. "
                "Set Trainer.sharded = True, or leave it at 1."
            )
        if self.objective and inspect.unwrap(self.loss) is not cross_entropy:
            raise UsageError(
                "Trainer.loss has no effect, since Trainer.objective gives the loss. Set it to "
                "@cross_entropy, its default, and call your loss from the objective."
            )
        if taken := {"loss", "step", "split", "subset"} & set(self.metrics):
            raise UsageError(f"Trainer.metrics can't have the name '{min(taken)}'. Rename it.")
        Goal.of(self.best_metric, self.higher_is_better)  # It refuses an unknown direction.


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        *_, root = causes(error)
        raise RunFailure(
            f"Out of memory: {first_line(root)}.\n"
            "Lower Trainer.batch_size or the length, raise Trainer.microbatches, or set "
            "Trainer.precision = 'bfloat16' or Trainer.sharded = True. `ginrail plan` says "
            "what a step needs."
        ) from error
