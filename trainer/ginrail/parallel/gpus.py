"""The GPUs of this machine and of this Slurm task, counted without JAX, which would seize them."""

import importlib.util
from collections.abc import Mapping

from ginrail.parallel import cloud


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Those that JAX would use, as CUDA_VISIBLE_DEVICES names them."""
    if not cloud.allows(environment, "cuda", "gpu"):
        return []
    every = ",".join(str(n) for n, _ in enumerate(cloud.DEVICE_FILES.glob("nvidia[0-9]*")))
    names = environment.get("CUDA_VISIBLE_DEVICES", every).split(",")
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def slurm_task_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's own, by their places among those it sees. None leaves the choice to JAX.

    JAX takes number SLURM_LOCALID, which suits only one task for each GPU, with all GPUs in sight.
    """
    seen = len(visible_gpus(environment))
    if not seen or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if on_node and "CUDA_VISIBLE_DEVICES" not in environment:
        seen = min(seen, on_node)  # Other jobs' device files show, but CUDA can't open them.
    tasks = len(environment.get("SLURM_GTIDS", "").split(","))
    # As with --gpus-per-task or --gpu-bind, where Slurm hides the other tasks' GPUs.
    is_bound = (
        seen < max(tasks, on_node)
        or str(seen) == environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    )
    if is_bound:
        return list(range(seen))
    each, task = seen // tasks, int(environment["SLURM_LOCALID"])
    return list(range(task * each, (task + 1) * each))
