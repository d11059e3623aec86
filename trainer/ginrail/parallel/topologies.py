"""Devices to compile for: this machine's, or accelerators that are only described."""

import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ginrail.base.errors import UsageError, first_line
from ginrail.parallel.gpus import has_cuda_plugin
from ginrail.parallel.hardware import memory_bytes

# What the compiler leaves to a program on one JAX device: a core up to v3, and a chip from v4 on.
TPU_MEMORY_GIB = {"v2": 7.48, "v3": 15.48, "v4": 30.75, "v5e": 15.75, "v5p": 95.74, "v6e": 31.25}


class GPU(NamedTuple):
    kind: str
    memory_mib: int
    capability: int
    cores: int
    ghz: float
    gigabytes_per_second: int
    l2_mib: float

    def target_config(self) -> str:
        """As XLA describes a GPU."""
        is_ampere = self.capability == 8
        shared = (164 if is_ampere else 228) * 1024
        return f"""
            platform_name: "CUDA" device_description_str: "{self.kind}"
            gpu_device_info {{
                cuda_compute_capability {{
                    major: {self.capability}
                    feature_extension: {"NONE" if is_ampere else "ACCELERATED_FEATURES"}
                }}
                device_memory_size: {self.memory_mib * 2**20}
                memory_bandwidth: {self.gigabytes_per_second * 10**9}
                l2_cache_size: {round(self.l2_mib * 2**20)}
                core_count: {self.cores} clock_rate_ghz: {self.ghz}
                fpus_per_core: {64 if is_ampere else 128}
                shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared - 1024}
                shared_memory_per_block: 49152
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
                thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
                block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
                dnn_version: "9.23.0"
            }}"""


GPUS = {
    "a100": GPU("NVIDIA A100-SXM4-80GB", 81157, 8, 108, 1.41, 2039, 40),
    "h100": GPU("NVIDIA H100 80GB HBM3", 81007, 9, 132, 1.98, 3352, 50),
    "h200": GPU("NVIDIA H200", 143155, 9, 132, 1.98, 4800, 50),
    "b200": GPU("NVIDIA B200", 182631, 10, 148, 1.965, 7672, 126.5),
}


class Topology(NamedTuple):
    devices: Sequence[Any]
    # What a run can use of each.
    memory_bytes: int
    is_attached: bool = False
    # How many share a GPU node's fast links, if not all do.
    node_size: int | None = None


def local_topology() -> Topology:
    return Topology(jax.devices(), memory_bytes(jax.devices()), is_attached=True)


def named_topology(name: str) -> Topology:
    if (match := re.fullmatch(r"(\w+):([1-9]\d*)x([1-9]\d*)", name.lower())) and match[1] in GPUS:
        return _gpus(GPUS[match[1]], int(match[2]), int(match[3]))
    if (match := re.fullmatch(r"(\w+):\d+(x\d+){1,2}", name)) and match[1] in TPU_MEMORY_GIB:
        return Topology(_tpu_slice(name), round(TPU_MEMORY_GIB[match[1]] * 2**30))
    raise UsageError(
        f"--topology is '{name}'. Write a GPU ({', '.join(GPUS)}) and hosts x GPUs, as in "
        f"h100:2x8, or a TPU ({', '.join(TPU_MEMORY_GIB)}) and a grid of chips, as in v5e:4x4. "
        "For 8 CPU devices, leave it out and set JAX_NUM_CPU_DEVICES=8."
    )


def _gpus(gpu: GPU, hosts: int, each: int) -> Topology:
    from jax.experimental import topologies

    if not has_cuda_plugin():
        raise UsageError(
            "Compiling for a GPU needs its compiler: pip install '.[cuda13]' in a clone."
        )
    try:
        described = topologies.get_topology_desc(
            platform="cuda", target_config=gpu.target_config(), topology=f"{hosts}x1x{each}"
        )
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"This JAX can't describe a GPU: {first_line(error)}. Install JAX 0.12 and its plugin."
        ) from None
    # JAX takes only this share of a GPU's memory.
    shares = map(os.environ.get, ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
    share = float(next(filter(None, shares), 0.75))
    return Topology(described.devices, round(share * gpu.memory_mib * 2**20), node_size=each)


def _tpu_slice(name: str) -> Sequence[Any]:
    from jax.experimental import topologies

    if not importlib.util.find_spec("libtpu"):
        raise UsageError("Compiling for a TPU needs its compiler: pip install '.[tpu]' in a clone.")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"There is no TPU slice {name}: {first_line(error)}.") from None
