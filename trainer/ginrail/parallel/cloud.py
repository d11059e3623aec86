"""This machine's TPUs and cluster, judged without starting JAX or asking a metadata server."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

DEVICE_FILES = Path("/dev")
PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")

# How the chips of one host lie. A host with 8 is a whole slice, and so waits for no other.
_CHIP_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}


def cluster_in(environment: Mapping[str, str]) -> str | None:
    """The kind of cluster that shows here. Detection itself would ask a metadata server."""
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        return "slurm"
    is_slice = "," in environment.get("TPU_WORKER_HOSTNAMES", "") or has_tpu_chips()
    if is_slice:
        is_confined = environment.get("TPU_PROCESS_BOUNDS") == "1,1,1"
        return "tpu" if allows(environment, "tpu") and not is_confined else None
    if "KUBERNETES_SERVICE_HOST" in environment and "JOB_COMPLETION_INDEX" in environment:
        return "k8s"
    return None


def has_tpu_chips() -> bool:
    return bool(_chip_files()) and PRODUCT_NAME.exists() and "Google" in PRODUCT_NAME.read_text()


def visible_tpu_chips(environment: Mapping[str, str]) -> list[str]:
    """Those that JAX would use, as TPU_VISIBLE_CHIPS names them."""
    if not allows(environment, "tpu") or not has_tpu_chips():
        return []
    every = ",".join(map(str, range(len(_chip_files()))))
    return [chip for chip in environment.get("TPU_VISIBLE_CHIPS", every).split(",") if chip]


def allows(environment: Mapping[str, str], *platforms: str) -> bool:
    """Whether JAX_PLATFORMS leaves JAX free to use one of them."""
    chosen = environment.get("JAX_PLATFORMS")
    return not chosen or bool(set(platforms) & set(chosen.split(",")))


def has_tpu_library(environment: Mapping[str, str]) -> bool:
    return "TPU_LIBRARY_PATH" in environment or bool(importlib.util.find_spec("libtpu"))


def one_host_settings(chips: int) -> dict[str, str]:
    """The environment in which libtpu takes so many chips of this host for a whole slice."""
    if chips not in _CHIP_GRIDS:
        return {}
    # Kubernetes sets the older names, with HOST.
    return {
        **dict.fromkeys(["TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"], "1,1,1"),
        **dict.fromkeys(
            ["TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"], _CHIP_GRIDS[chips]
        ),
        **dict.fromkeys(["CLOUD_TPU_TASK_ID", "TPU_WORKER_ID"], "0"),
        "TPU_WORKER_HOSTNAMES": "localhost",
    }


def keep_tpu_to_this_host() -> None:
    """Before JAX starts, which otherwise waits until every worker of the slice starts it too."""
    if "TPU_PROCESS_BOUNDS" not in os.environ:
        os.environ.update(one_host_settings(len(visible_tpu_chips(os.environ))))


def keep_tpu_library_offline() -> None:
    """Once installed, as for `plan`, it asks the network where it is whenever JAX starts."""
    if not has_tpu_chips() and importlib.util.find_spec("libtpu"):
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_WORKER_ID", "0")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-16")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")


def _chip_files() -> list[Path]:
    return [*DEVICE_FILES.glob("accel[0-9]*"), *DEVICE_FILES.glob("vfio/[0-9]*")]
