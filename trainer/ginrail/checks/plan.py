"""What a run would need, from compiling its steps without running them."""

import copy
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ginrail.base.errors import first_line
from ginrail.base.stages import at_step, stages_of
from ginrail.checks import programs
from ginrail.checks.remedies import remedies
from ginrail.checks.rollouts import Sampling, sampling_of
from ginrail.checks.subject import has_prepare
from ginrail.core import Variables
from ginrail.data.datasets.mixture import sources_in
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch, evaluation_batches, with_length
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import HostShard
from ginrail.layers.attention.kernels import cudnn
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.mesh import MeshShape
from ginrail.parallel.topologies import Topology, local_topology, named_topology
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
from ginrail.training.step.stacked import save_bytes


class Needs(NamedTuple):
    """Of one program, on each device."""

    peak_bytes: int
    collective_bytes: int | None = None
    # Why the compiler wouldn't make it.
    refusal: str | None = None


def plan(options: Options, topology: str | None = None) -> dict[str, Any]:
    """For the stage that needs the most. `stages` tells of each, if there are several."""
    found, stages, plans = topology_of(topology), [], {}
    with options.active():
        lengths = spec_of(options.data).stages or 0
        for step, (own, batch) in staged(options, example_batch(options)).items():
            figures = _plan(own, found, batch, is_first_stage=step == 1)
            plans[step] = {"topology": topology or "local", **figures}
            stages.append(
                {
                    "step": step,
                    "batch_size": own.batch_size,
                    "length": at_step(lengths, step) or None,
                    "peak_bytes_per_device": figures["peak_bytes_per_device"],
                    "fits": figures["fits"],
                }
            )
    if len(stages) == 1:
        return plans[1]
    worst = max(stages, key=lambda x: (not x["fits"], x["peak_bytes_per_device"]))["step"]
    return plans[worst] | {"stage": worst, "stages": stages}


def topology_of(name: str | None) -> Topology:
    return named_topology(name) if name else local_topology()


def example_batch(options: Options) -> Batch:
    """One example of the widest batch that a step can get.

    From the data's own description if that will do, so that the files needn't be here.
    """
    objective = options.objective
    if spec_of(options.data).blank_batch and not has_prepare(objective):
        makers = (spec_of(source).blank_batch for source in sources_in(options.data))
        blank = max((make() for make in makers if make), key=_size)
        if objective is None or set(objective.features) <= set(blank.features):
            return blank
    splits, shard = options.data.load({}), HostShard(1)
    prepare = Preparation(options, splits.kept, shard)
    batches = [prepare.first_batch(splits, options.seed)]
    for source in (part.train for part in splits.parts or [splits]):
        if isinstance(source, Padded):  # In order, all its batches are as wide as the widest.
            batch = next(evaluation_batches(source, splits.input_name, shard, 1, prepare.features))
            if spec_of(options.data).has_only_prompts:  # A short one leaves the longest replies.
                batch = batch._replace(mask=np.eye(*batch.mask.shape, dtype=np.float32))
            batches.append(prepare(batch))
    return max(batches, key=_size)


def staged(options: Options, batch: Batch) -> dict[int, tuple[Any, Batch]]:
    """By each stage's first step: the options with its batch size, and a batch of its length."""
    lengths, found = spec_of(options.data).stages or 0, {}
    for step in sorted({*stages_of(options.batch_size), *stages_of(lengths)}):
        own, length = copy.copy(options), at_step(lengths, step)
        own.batch_size = at_step(options.batch_size, step)
        found[step] = own, with_length(batch, length) if length else batch
    return found


def steps_for(
    options: Options, devices: Sequence[Any], batch: Batch, are_attached: bool = True
) -> CompiledSteps:
    """With no more of the data than the shapes of one `batch`."""
    own, first = StepOptions.of(options), Nontrainable(options).first_inputs()
    return CompiledSteps(own, Feeder(own, devices), first, batch, are_attached)


def _size(batch: Batch) -> int:
    return sum(x.size for x in jax.tree.leaves(batch))


def _plan(
    options: Options, topology: Topology, batch: Batch, is_first_stage: bool
) -> dict[str, Any]:
    steps = steps_for(options, topology.devices, batch, topology.is_attached)
    kernels, compiler_options = list(steps.kernels.in_use), None
    lacks_cudnn = False
    if "cudnn" in kernels and not topology.is_attached:
        if lacks_cudnn := not cudnn.compiles_for(topology.devices[0]):
            own = replace(steps.options, attention_kernel="xla")
            steps = CompiledSteps(own, steps.feeder, steps.first, batch, are_attached=False)
        else:
            compiler_options = cudnn.WITHOUT_A_GPU
    workload = require_soundness(options, steps, batch)
    objective, sampling = options.objective, sampling_of(options, steps, batch)
    # An objective that samples its targets is evaluated by sampling too.
    is_evaluated = is_first_stage and not (objective and objective.samples_targets)
    figures = _figures(steps, batch, compiler_options, is_evaluated, sampling)
    too_big = [name for name, x in figures["peaks"].items() if x > topology.memory_bytes]
    fits = not (too_big or figures["refusal"])
    is_counted = sampling or not has_prepare(objective)
    return {
        "attention_kernels": kernels,
        "sized_without_cudnn": lacks_cudnn,
        **figures,
        "not_counted": None if is_counted else f"{type(objective).__name__}.prepare",
        "memory_bytes_per_device": topology.memory_bytes,
        "fits": fits,
        "remedies": [] if fits else list(remedies(options, steps, workload, batch, too_big)),
    }


def _figures(
    steps: CompiledSteps,
    batch: Batch,
    compiler_options: dict[str, Any] | None,
    is_evaluated: bool,
    sampling: Sampling | None,
) -> dict[str, Any]:
    start, state = time.perf_counter(), steps.stacked_shapes
    resident = bytes_per_device(state)

    def beside_state(program: Any, arguments: tuple[Variables, ...]) -> Needs:
        """A program is given only the weights. The rest of the state waits on the devices."""
        own = _needs(steps, program, arguments, compiler_options)
        return own._replace(peak_bytes=own.peak_bytes + resident - bytes_per_device(arguments[0]))

    update, arguments = steps.update_shapes(batch)
    needs = {"step": _needs(steps, update, arguments, compiler_options)}
    if sampling:
        needs["sampling"] = beside_state(sampling.program, (sampling.variables,))
    if is_evaluated:
        needs["evaluation"] = beside_state(*steps.evaluation_shapes(batch))
    needs["save"] = Needs(resident + save_bytes(state))
    peaks = {name: x.peak_bytes for name, x in needs.items()}
    # A pmap has no `trace`, and a jit with options for the compiler can't stand within another.
    jitted = update if isinstance(steps.layout, OnMesh) else jax.jit(update)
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
        "collective_bytes": needs["step"].collective_bytes,
        "state_bytes_per_device": resident,
        "peaks": peaks,
        "peak_bytes_per_device": max(peaks.values()),
        "refusal": next((x.refusal for x in needs.values() if x.refusal), None),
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
        "Not counted": figures["not_counted"] and f"what {figures['not_counted']} runs or samples",
        "Refused": figures["refusal"],
    }
    lines = [f"{name:12}{text}" for name, text in rows.items() if text]
    lines += [_stage(x, figures["stage"]) for x in figures.get("stages", ())]
    verdict = "What is counted fits." if figures["not_counted"] else "It fits."
    lines.append(verdict if figures["fits"] else "It doesn't fit. These would take less:")
    return "\n".join([*lines, *(f"  {remedy}" for remedy in figures["remedies"])])


def _stage(stage: Mapping[str, Any], described: int) -> str:
    shape = " x ".join(f"{stage[x]:,}" for x in ("batch_size", "length") if stage[x])
    text = f"from step {stage['step']:,}, batches of {shape}: "
    text += describe_bytes(stage["peak_bytes_per_device"]) + ", too much" * (not stage["fits"])
    return f"{'Stage':12}{text}" + " (the figures above)" * (stage["step"] == described)
