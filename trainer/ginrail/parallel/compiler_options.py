"""Options for XLA: to overlap a mesh's collectives with arithmetic, and to compile quickly."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# What MaxText sets, and XLA doesn't by default. NVIDIA advises the same for its GPUs.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # The next layer's weights are gathered while this one runs. XLA has renamed the option.
        "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
        "xla_gpu_enable_pipelined_all_gather": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
    },
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
    },
}
_NEVER_ASYNCHRONOUS = "TPU v2", "TPU v3"


def overlap_options(mesh: Mesh) -> dict[str, Any]:
    """Those that the user's own flags don't name, and that this compiler takes."""
    device = mesh.devices.flat[0]
    if mesh.size == 1 or device.device_kind in _NEVER_ASYNCHRONOUS:
        return {}
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    return {
        name: value
        for name, value in _DEFAULTS.get(device.platform, {}).items()
        if name not in flags and _compiles_a_gather(mesh, {name: value})
    }


def for_one_run(platform: str, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """For a program that runs once. On a CPU, LLVM's later passes would double its compile time."""
    if platform != "cpu" or jax.config.values["jax_disable_most_optimizations"]:
        return options
    return (options or {}) | {"xla_backend_optimization_level": 1}


def _compiles_a_gather(mesh: Mesh, options: dict[str, Any]) -> bool:
    """An unknown option raises here, where as a flag in the environment it would abort."""
    cut, whole = (NamedSharding(mesh, spec) for spec in (P(mesh.axis_names), P()))
    gather = jax.jit(lambda x: x, out_shardings=whole, compiler_options=options)
    try:
        gather.lower(jax.ShapeDtypeStruct((mesh.size,), np.float32, sharding=cut)).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
