"""Refusing a run whose step wouldn't learn what its config says."""

import math

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.core.frame import PADDING
from ginrail.data.datasets.labelled_text import LabelledText
from ginrail.data.datasets.mixture import sources_in
from ginrail.data.datasets.reader import Reader
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch
from ginrail.layers.attention.documents import leak_in
from ginrail.optim import mup
from ginrail.optim.wrappers import is_schedule_free
from ginrail.parallel.mesh import Workload, sizes_in
from ginrail.parallel.messages import say, warn
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.division import require_divisible
from ginrail.training.step.passes import without


def require_soundness(options: Options, steps: CompiledSteps, batch: Batch) -> Workload:
    """Gives the sizes that the mesh divides. A stored run keeps its faults, and is told of them."""
    traced, nontrainable = steps.traced, Nontrainable(options)
    nontrainable.require_targets(traced.variables.state)
    hyperparameters = nontrainable.first_inputs().hyperparameters
    nontrainable.optimizer.require_fit(hyperparameters, traced.variables.params, traced.frozen)
    mup.require_followed(
        lambda params: nontrainable.optimizer.first_update(hyperparameters, params),
        without(traced.variables.params, traced.frozen),
        traced.variables.constants,
    )
    _require_padding_known(options, steps)
    workload = workload_of(options, steps, batch)
    workload.require_divided(sizes_in(options))
    if options.step_version == 1:
        _tell_of_faults(steps, workload)
    else:
        _refuse_faults(options, steps, workload)
    if options.sequence_parallel > 1:
        steps.trace_evaluation(batch)  # It refuses what can't be split.
    return workload


def require_later_stages(
    options: Options, steps: CompiledSteps, reader: Reader, prepare: Preparation
) -> None:
    """So that a last stage that can't run shows on the first day."""
    for step in reader.boundaries[1:]:
        try:
            stage = reader.stage(step)
            shard = steps.feeder.host_shard(stage.batch_size)
            with explained("The data can't be read", always=False):
                start = reader.turned(stage._replace(weights=(), drawn=0))
                batch = prepare(next(reader.read(start, shard))[0], shard=shard)
            workload = workload_of(options, steps, batch)._replace(batch_size=stage.batch_size)
            workload.require_divided(sizes_in(options))
            if options.step_version > 1:
                _require_no_leak(steps, workload)
            with explained("The training step can't be traced"):
                steps.model_flops(steps.feeder.in_even_parts(batch))
        except UsageError as error:
            raise UsageError(f"In the stage from step {step}: {error.message}") from None


def workload_of(options: Options, steps: CompiledSteps, batch: Batch) -> Workload:
    sequences = [x for x in batch.features.values() if x.ndim > 1]
    lengths = {x.shape[1:2] for x in (*batch.inputs, batch.target, *sequences)}
    is_uneven = len(lengths) > 1 and not (options.objective and options.objective.samples_targets)
    if options.sequence_parallel > 1 and (is_uneven or not min(lengths)):
        raise UsageError(
            "Trainer.sequence_parallel needs inputs and targets of [batch, length, ...], all "
            "of one length. Set it to 1."
        )
    spec = spec_of(options.data)
    return Workload(
        devices=len(steps.layout.devices),
        batch_size=steps.options.batch_size,
        microbatches=options.microbatches,
        # Shorter batches are padded to divide.
        length=(not spec.stages and spec.length) or math.prod(max(lengths)),
        divided=steps.traced.structure.divided,
    )


def _require_padding_known(options: Options, steps: CompiledSteps) -> None:
    padding, constants = steps.options.padding, steps.traced.variables.constants
    is_padded = any(isinstance(x, LabelledText) for x in sources_in(options.data))
    if padding and is_padded and PADDING not in constants:
        raise UsageError(
            f"LabelledText.tokenizer pads with {padding}, and the model would read that as text. "
            "Use DecoderClassifier, or in your own model find it by ginrail.core.padding_token()."
        )


def _leak(steps: CompiledSteps, workload: Workload) -> str | None:
    """How packed documents would see each other, if they would."""
    patterns = steps.traced.structure.patterns
    return leak_in(patterns, workload.length) if steps.options.is_packed else None


def _require_no_leak(steps: CompiledSteps, workload: Workload) -> None:
    if leak := _leak(steps, workload):
        raise UsageError(f"{leak}, or set the data's pack = False.")


def _tell_of_faults(steps: CompiledSteps, workload: Workload) -> None:
    shapes, traced = steps.shapes, steps.traced
    state = shapes.variables.state.keys() - shapes.variables.constants.keys()
    is_free = is_schedule_free(shapes.optimizer)
    faults = {
        "its result depends on how the batch is divided": bool(traced.poolings),
        "packed documents see each other": _leak(steps, workload),
        "its schedule-free optimizer is evaluated at the wrong weights": is_free,
        "the averaged weights get the state of the latest": shapes.average and state,
    }
    for fault in sorted(traced.structure.faults | {name for name, x in faults.items() if x}):
        warn(f"This run keeps Trainer.step_version = 1, under which {fault}.")


def _refuse_faults(options: Options, steps: CompiledSteps, workload: Workload) -> None:
    poolings = steps.traced.poolings
    require_divisible(poolings, options.microbatches, options.sequence_parallel)
    _require_no_leak(steps, workload)
    if is_schedule_free(steps.shapes.optimizer) and options.ema_decay is not None:
        raise UsageError(
            "A schedule-free optimizer keeps its own average. Unset Trainer.ema_decay."
        )
    local = next((pooling for pooling in poolings if not pooling.spans_devices), None)
    if local and steps.layout.row_blocks > 1:
        other = "" if local.kind == "noise" else ", or take its means with mean_over_devices"
        say(
            f"Each device computes the whole batch, since {local}. To share the work, "
            f"{local.remedy}{other}."
        )
