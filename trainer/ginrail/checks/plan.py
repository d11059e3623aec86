"""What a run would need, from compiling its steps without running them."""

import copy
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from ginrail.base.axes import MODEL_AXES, SEQUENCE
from ginrail.base.errors import first_line
from ginrail.base.stages import at_step, stages_of
from ginrail.checks import programs
from ginrail.core.capabilities import HasHead
from ginrail.core.sequences import is_splittable
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch, with_length
from ginrail.data.loading.sources import HostShard
from ginrail.layers.attention.kernels import cudnn
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.mesh import MeshShape, Workload, sizes_in
from ginrail.parallel.topologies import local_topology, named_topology
from ginrail.runs.lazy import bytes_per_device
from ginrail.training.callbacks.console import describe_bytes, describe_mesh
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.startup.soundness import require_soundness
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.flops import count_flops, without_dead_code
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import LOSS_CHUNK_SIZES
from ginrail.training.step.stacked import save_bytes


class Needs(NamedTuple):
    """Of one program, on each device."""

    peak_bytes: int
    collective_bytes: int | None = None
    # Why the compiler wouldn't make it.
    refusal: str | None = None


def plan(options: Options, topology: str | None = None) -> dict[str, Any]:
    """For the stage that needs the most. `stages` tells of each, if there are several."""
    with options.active():
        stages, plans, lengths = [], {}, spec_of(options.data).stages or 0
        for step, (own, batch) in staged(options).items():
            plans[step] = _plan(own, topology, batch, is_evaluated=step == 1)
            length = at_step(lengths, step) or None
            stages.append({"step": step, "batch_size": own.batch_size, "length": length})
    if len(stages) == 1:
        return plans[1]
    for stage in stages:
        stage |= {name: plans[stage["step"]][name] for name in ("peak_bytes_per_device", "fits")}
    worst = max(stages, key=lambda x: (not x["fits"], x["peak_bytes_per_device"]))["step"]
    return plans[worst] | {"stage": worst, "stages": stages}


def staged(options: Options) -> dict[int, tuple[Any, Batch]]:
    """By each stage's first step: the options with its batch size, and a batch of its length."""
    batch, lengths, found = example_batch(options), spec_of(options.data).stages or 0, {}
    for step in sorted({*stages_of(options.batch_size), *stages_of(lengths)}):
        own, length = copy.copy(options), at_step(lengths, step)
        own.batch_size = at_step(options.batch_size, step)
        found[step] = own, with_length(batch, length) if length else batch
    return found


def _plan(
    options: Options, topology: str | None, batch: Batch, is_evaluated: bool
) -> dict[str, Any]:
    devices, memory, are_attached, *_ = named_topology(topology) if topology else local_topology()
    steps = steps_for(options, devices, batch, are_attached)
    kernels, compiler_options = list(steps.kernels.in_use), None
    lacks_cudnn = False
    if "cudnn" in kernels and not are_attached:
        if lacks_cudnn := not cudnn.compiles_for(devices[0]):
            own = replace(steps.options, attention_kernel="xla")
            steps = CompiledSteps(own, steps.feeder, steps.first, batch, are_attached)
        else:
            compiler_options = cudnn.WITHOUT_A_GPU
    workload = require_soundness(options, steps, batch)
    figures = _figures(steps, batch, compiler_options, is_evaluated)
    fits = not figures["refusal"] and figures["peak_bytes_per_device"] <= memory
    return {
        "topology": topology or "local",
        "attention_kernels": kernels,
        "sized_without_cudnn": lacks_cudnn,
        **figures,
        "memory_bytes_per_device": memory,
        "fits": fits,
        "remedies": [] if fits else list(_remedies(options, steps, workload, batch)),
    }


def steps_for(
    options: Options, devices: Sequence[Any], batch: Batch, are_attached: bool = True
) -> CompiledSteps:
    """With no more of the data than the shapes of one `batch`."""
    own, first = StepOptions.of(options), Nontrainable(options).first_inputs()
    return CompiledSteps(own, Feeder(own, devices), first, batch, are_attached)


def _figures(
    steps: CompiledSteps, batch: Batch, compiler_options: dict[str, Any] | None, is_evaluated: bool
) -> dict[str, Any]:
    start, state = time.perf_counter(), steps.stacked_shapes
    update, arguments = steps.update_shapes(batch)
    step = _needs(steps, update, arguments, compiler_options)
    evaluation = Needs(0)
    if is_evaluated:
        evaluation = _needs(steps, *steps.evaluation_shapes(batch), compiler_options)
    resident = bytes_per_device(state)
    # A pmap has no `trace`, and a jit with options for the compiler can't stand within another.
    jitted = update if isinstance(steps.layout, OnMesh) else jax.jit(update)
    peaks = {
        "step": step.peak_bytes,
        # The rest of the state waits on the devices.
        "evaluation": evaluation.peak_bytes + resident - bytes_per_device(state.variables),
        "save": resident + save_bytes(state),
    }
    if not is_evaluated:
        del peaks["evaluation"]
    return {
        "compile_seconds": time.perf_counter() - start,
        "devices": len(steps.layout.devices),
        "device_kind": steps.layout.devices[0].device_kind,
        "sharded": steps.options.sharded,
        "mesh": steps.feeder.mesh_shape._asdict(),
        "parameters": steps.shapes.count_parameters(),
        "active_parameters": steps.shapes.count_active(),
        "flops_per_step": count_flops(without_dead_code(jitted.trace(*arguments).jaxpr.jaxpr)),
        "model_flops_per_step": steps.model_flops(batch),
        "collective_bytes": step.collective_bytes,
        "state_bytes_per_device": resident,
        "peaks": peaks,
        "peak_bytes_per_device": max(peaks.values()),
        "refusal": step.refusal or evaluation.refusal,
    }


def _needs(
    steps: CompiledSteps, step: Any, arguments: Any, compiler_options: dict[str, Any] | None
) -> Needs:
    lowered = step.lower(*arguments)
    try:
        compiled = lowered.compile(compiler_options) if compiler_options else steps.compile(lowered)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # JAX has one type for all of XLA's codes.
            raise
        # The TPU's compiler says how much was asked, though perhaps of a small memory on the chip.
        size = re.search(r"(?:Used|temporaries \(|size=) ?([\d.]+)([KMGT]?)", str(error))
        asked = round(float(size[1]) * 1024 ** " KMGT".index(size[2] or " ")) if size else 0
        return Needs(max(asked, bytes_per_device(arguments[0])), refusal=first_line(error))
    is_alone = len(steps.layout.devices) == 1
    exchanged = 0 if is_alone else programs.collective_bytes(compiled.as_text())
    return Needs(programs.peak_bytes(compiled), exchanged)


def describe(figures: Mapping[str, Any]) -> str:
    mesh = describe_mesh(MeshShape(**figures["mesh"]), figures["sharded"])
    kernels, exchanged = ", ".join(figures["attention_kernels"]), figures["collective_bytes"]
    if figures["sized_without_cudnn"]:
        kernels += ". cuDNN can't be compiled here, so the figures are for XLA's attention"
    peaks = ", ".join(f"{name} {describe_bytes(x)}" for name, x in figures["peaks"].items())
    count, active = figures["parameters"], figures["active_parameters"]
    rows = {
        "Devices": f"{figures['devices']} x {figures['device_kind']}, {mesh}",
        "Parameters": f"{count:,}" + f", of which {active:,} are active" * (active < count),
        "Kernel": kernels,
        "FLOPs": f"{figures['flops_per_step']:.3g} a step, in matrix multiplications; "
        f"{figures['model_flops_per_step']:.3g} without recomputation",
        "Traffic": exchanged and f"{describe_bytes(exchanged)} a step, in collectives",
        "Memory": f"{describe_bytes(figures['peak_bytes_per_device'])} of "
        f"{describe_bytes(figures['memory_bytes_per_device'])} usable on each device, of which "
        f"weights and optimizer state take {describe_bytes(figures['state_bytes_per_device'])}",
        "Peaks": peaks,
        "Refused": figures["refusal"],
    }
    lines = [f"{name:12}{text}" for name, text in rows.items() if text]
    lines += [_stage(x, figures["stage"]) for x in figures.get("stages", ())]
    lines.append("It fits." if figures["fits"] else "It doesn't fit. These would take less:")
    return "\n".join([*lines, *(f"  {remedy}" for remedy in figures["remedies"])])


def _stage(stage: Mapping[str, Any], described: int) -> str:
    shape = " x ".join(f"{stage[x]:,}" for x in ("batch_size", "length") if stage[x])
    text = f"from step {stage['step']:,}, batches of {shape}: "
    text += describe_bytes(stage["peak_bytes_per_device"]) + ", too much" * (not stage["fits"])
    return f"{'Stage':12}{text}" + " (the figures above)" * (stage["step"] == described)


def _remedies(
    options: Options, steps: CompiledSteps, workload: Workload, batch: Batch
) -> Iterator[str]:
    """Only those that aren't in use, and that these devices and this model allow."""
    model = type(options.model).__name__
    rows = workload.batch_size // steps.layout.row_blocks
    if not options.sharded and workload.devices > 1:
        yield "Trainer.sharded = True"
    if options.replicas > 1:
        yield "Trainer.replicas = 1"
    if options.precision == "float32":
        yield "Trainer.precision = 'bfloat16'"
    settings = getattr(options.model, "__dict__", {})
    if settings.get("recompute", True) not in (True, "layers"):
        yield f"{model}.recompute = {True if settings['recompute'] is False else 'layers'!r}"
    if settings.get("residual_precision") == "float32":
        yield f"{model}.residual_precision = 'bfloat16'"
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
    yield "more or larger devices"


def usable_axes(options: Options, workload: Workload) -> list[str]:
    """Those that divide some of this model's work."""
    used = {axis for x in workload.divided for axis in x.axes}
    return [x for x in MODEL_AXES if x in used and (x != SEQUENCE or is_splittable(options.model))]


def example_batch(options: Options) -> Batch:
    """From the data's own description if it has one, so that the files needn't be here."""
    blank_batch = spec_of(options.data).blank_batch
    if blank_batch and options.objective is None:
        return blank_batch()
    splits = options.data.load({})
    return Preparation(options, splits.kept, HostShard(1)).first_batch(splits, options.seed)
