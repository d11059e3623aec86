"""What a training step would need, from compiling it without running it."""

import importlib.util
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ginrail.data.batches import Batch, Position, training_batches
from ginrail.data.sources import Share
from ginrail.errors import UsageError, first_line
from ginrail.training.console import describe_bytes
from ginrail.training.program import Program
from ginrail.training.recipe import Recipe

GIB = 2**30
# Of one JAX device: a core up to v3, and a chip from v4 on.
_TPU_MEMORY = {"v2": 8, "v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}


def plan(recipe: Recipe, topology: str | None = None) -> dict[str, Any]:
    devices = _tpu_devices(topology) if topology else jax.devices()
    program = Program(recipe, devices)
    program.share()
    step, arguments = program.update_shapes(example_batch(recipe))
    lowered = step.lower(*arguments)
    memory = _memory_of(devices, topology)
    try:
        needs = program.compile(lowered).memory_analysis()
        peak = needs.argument_size_in_bytes + needs.temp_size_in_bytes
        peak += needs.output_size_in_bytes - needs.alias_size_in_bytes
        peak += needs.generated_code_size_in_bytes
    except jax.errors.JaxRuntimeError as error:
        peak = _bytes_in_refusal(error)
    return {
        "topology": topology or "local",
        "devices": len(devices),
        "device_kind": devices[0].device_kind,
        "sharded": recipe.sharded,
        "parameters": arguments[0].count_parameters(),
        "flops_per_step": count_flops(jax.make_jaxpr(step)(*arguments).jaxpr),
        "state_bytes_per_device": arguments[0].bytes_per_device(),
        "peak_bytes_per_device": peak,
        "memory_bytes_per_device": memory,
        "fits": peak <= memory,
    }


def describe(figures: Mapping[str, Any]) -> str:
    remedy = "Raise Trainer.microbatches, use bfloat16, or take more devices"
    remedy += "." if figures["sharded"] else ", with Trainer.sharded = True."
    return (
        f"Devices     {figures['devices']} x {figures['device_kind']}, "
        f"{'sharded' if figures['sharded'] else 'replicated'}\n"
        f"Parameters  {figures['parameters']:,}\n"
        f"FLOPs       {figures['flops_per_step']:.3g} a step, in matrix multiplications\n"
        f"Memory      {describe_bytes(figures['peak_bytes_per_device'])} of "
        f"{describe_bytes(figures['memory_bytes_per_device'])} on each device, of which "
        f"weights and optimizer state take {describe_bytes(figures['state_bytes_per_device'])}\n"
        + ("It fits." if figures["fits"] else f"It doesn't fit. {remedy}")
    )


def example_batch(recipe: Recipe) -> Batch:
    """From the data's own description if it has one, so that the files needn't be here."""
    if hasattr(recipe.data, "blank_batch"):
        return recipe.data.blank_batch()
    return next(training_batches(recipe.data.load(), Share(1), recipe.seed, Position()))[0]


def _tpu_devices(topology: str) -> Sequence[Any]:
    from jax.experimental import topologies

    match = re.fullmatch(r"(\w+):(\d+(?:x\d+){1,2})", topology)
    if not match or match[1] not in _TPU_MEMORY:
        raise UsageError(
            f"--topology is '{topology}'. Write a generation ({', '.join(_TPU_MEMORY)}) and a "
            "grid of chips, as in v5e:4x4 or v4:2x2x2."
        )
    if not importlib.util.find_spec("libtpu"):
        raise UsageError("Compiling for a TPU needs its compiler: pip install '.[tpu]' in a clone.")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"There is no TPU slice {topology}: {first_line(error)}.") from None


def _memory_of(devices: Sequence[Any], topology: str | None) -> int:
    if topology:
        return _TPU_MEMORY[topology.partition(":")[0]] * GIB
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (devices[0].memory_stats() or {}).get("bytes_limit", host // len(devices))


def _bytes_in_refusal(error: Exception) -> int:
    """The TPU's compiler refuses a program that is too big, and says how big it is."""
    match = re.search(r"(?:Used|temporaries \(|size=) ?([\d.]+)([KMGT]?)", str(error))
    if "RESOURCE_EXHAUSTED" not in str(error) or not match:
        raise error
    return round(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def count_flops(jaxpr: Any) -> int:
    """Over all devices. XLA's own count takes a loop's body once, so a stack as one layer."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            kernel, outputs = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
            total += 2 * kernel.size // kernel.shape[outputs] * equation.outvars[0].aval.size
        times = params["mesh"].size if name == "shard_map" else params.get("length", 1)
        inner = [count_flops(part) for part in jaxprs_in_params(params)]
        total += max(inner) if name == "cond" else sum(times * count for count in inner)
    return total
