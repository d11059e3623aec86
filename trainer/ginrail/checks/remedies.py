"""The settings under which a run that doesn't fit would take less memory."""

from collections.abc import Collection, Iterator

import gin

from ginrail.base.axes import MODEL_AXES, SEQUENCE
from ginrail.core.capabilities import HasHead
from ginrail.core.sequences import is_splittable
from ginrail.data.loading.batches import Batch
from ginrail.parallel.mesh import Workload, sizes_in
from ginrail.training import Trainer
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.scored import LOSS_CHUNK_SIZES


def remedies(
    options: Options,
    steps: CompiledSteps,
    workload: Workload,
    batch: Batch,
    too_big: Collection[str],
) -> Iterator[str]:
    """For the peaks that are `too_big`: those that aren't in use, and that these devices and this
    model allow."""
    if not options.sharded and workload.devices > 1:
        yield "Trainer.sharded = True"
    if options.replicas > 1:
        yield "Trainer.replicas = 1"
    if options.precision == "float32":
        yield "Trainer.precision = 'bfloat16'"
    if options.frozen_precision == "float32" and steps.traced.frozen:
        yield "Trainer.frozen_precision = 'bfloat16'"
    if set(too_big) != {"sampling"}:
        yield from _for_activations(options, steps, workload, batch)
    if "sampling" in too_big:
        yield "a smaller Trainer.batch_size, GRPO.group_size or GRPO.max_tokens"
    yield "more or larger devices"


def usable_axes(options: Options, workload: Workload) -> list[str]:
    """Those that divide some of this model's work."""
    used = {axis for x in workload.divided for axis in x.axes}
    return [x for x in MODEL_AXES if x in used and (x != SEQUENCE or is_splittable(options.model))]


def model_selector(options: Options) -> str:
    """What a binding calls the model. A PretrainedLM has become a DecoderLM by now."""
    written = getattr(gin.get_bindings(Trainer, False).get("model"), "scoped_selector", "")
    return written if written.endswith("PretrainedLM") else type(options.model).__name__


def _for_activations(
    options: Options, steps: CompiledSteps, workload: Workload, batch: Batch
) -> Iterator[str]:
    model, settings = model_selector(options), getattr(options.model, "__dict__", {})
    if settings.get("recompute", True) not in (True, "layers", "when_long"):
        yield f"{model}.recompute = {True if settings['recompute'] is False else 'layers'!r}"
    if settings.get("residual_precision") == "float32":
        yield f"{model}.residual_precision = 'bfloat16'"
    rows = workload.batch_size // steps.layout.row_blocks
    if more := next((n for n in range(options.microbatches + 1, rows + 1) if rows % n == 0), None):
        yield f"Trainer.microbatches = {more}"
    else:
        asked, meshes = sizes_in(options), workload.meshes()
        for axis in usable_axes(options, workload):
            sizes = range(asked[axis] + 1, workload.devices + 1)
            if wider := next((x for n in sizes if (x := {**asked, axis: n}) in meshes), None):
                # Each group of devices then has more rows, which would undo the gain.
                parts = workload.batch_size // workload.row_blocks(wider)
                binding = f"Trainer.{MODEL_AXES[axis].option} = {wider[axis]}"
                yield f"{binding}, with Trainer.microbatches = {parts}"
    chunk_size = options.loss_chunk_size or LOSS_CHUNK_SIZES.get(steps.kernels.platform, 0)
    if isinstance(options.model, HasHead) and min(chunk_size, batch.target.size) > 1024:
        yield "Trainer.loss_chunk_size = 1024"
