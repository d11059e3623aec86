"""Telling the user of an accelerator that JAX can't use."""

from collections.abc import Mapping

from ginrail.parallel import cloud
from ginrail.parallel.gpus import has_cuda_plugin, visible_gpus

INSTALL_TPU = "In a clone of ginrail, run pip install '.[tpu]'"


def idle_accelerator(environment: Mapping[str, str], is_on_cpu: bool = False) -> str | None:
    """A warning. `is_on_cpu` says that JAX has started, and has found nothing better."""
    to_silence = "To use the CPU with no warning, set JAX_PLATFORMS=cpu."
    if cloud.visible_tpu_chips(environment) and not cloud.has_tpu_library(environment):
        return f"This machine has TPUs, but JAX lacks their library. {INSTALL_TPU}. {to_silence}"
    if not visible_gpus(environment) or not (cloud.DEVICE_FILES / "nvidiactl").exists():
        return None
    if not has_cuda_plugin():
        return (
            "This machine has an NVIDIA GPU, but JAX lacks CUDA and so uses the CPU. In a clone of "
            "ginrail, run pip install '.[cuda13]', or '.[cuda12]' with a driver older than 580. "
            + to_silence
        )
    if is_on_cpu:
        return (
            "JAX couldn't start this machine's GPU, and so uses the CPU. To see why, set "
            f"JAX_PLATFORMS=cuda,cpu. {to_silence}"
        )
    return None
