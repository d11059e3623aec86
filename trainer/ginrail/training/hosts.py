"""Several processes as one run: joining, and agreeing."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ginrail.cloud import has_tpu_chips
from ginrail.errors import RunFailure, Stop, UsageError
from ginrail.training.devices import Layout

# Heartbeats come from a native thread, so a long compilation or evaluation doesn't delay them.
HEARTBEAT_SECONDS = 30


def join(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Connects this process to the others, before anything else uses JAX."""
    if num_processes == 1 and not process_id:
        return
    if (coordinator, num_processes, process_id) != (None, None, None):
        options = _by_hand(coordinator, num_processes, process_id)
    elif cluster := cluster_in(os.environ):
        # JAX has two methods for Cloud TPU, and chooses between them itself.
        options = {"cluster_detection_method": None if cluster == "tpu" else cluster}
    else:
        return
    if options["cluster_detection_method"] == "k8s" and not importlib.util.find_spec("kubernetes"):
        raise UsageError(
            "This is an indexed Kubernetes job. To join its pods, pip install kubernetes; "
            "to train alone, pass --num_processes=1."
        )
    # Its signal handler would replace ours, which also serves Ctrl-C and evaluation.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        **options, heartbeat_timeout_seconds=HEARTBEAT_SECONDS, shutdown_timeout_seconds=60
    )
    if jax.default_backend() == "cpu":
        # Gloo hangs when one host runs a program from the cache and another a fresh one.
        jax.config.update("jax_enable_compilation_cache", False)
    # Gloo allows 30 s to connect, so it must not wait until one host has compiled more slowly.
    with together():
        pass


def cluster_in(environment: Mapping[str, str]) -> str | None:
    """The kind of cluster that shows here. Detection itself would ask a metadata server."""
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        return "slurm"
    if "," in environment.get("TPU_WORKER_HOSTNAMES", "") or has_tpu_chips():
        return "tpu"
    if "KUBERNETES_SERVICE_HOST" in environment and "JOB_COMPLETION_INDEX" in environment:
        return "k8s"
    return None


def is_primary() -> bool:
    """Whether this is the one host that writes logs."""
    return jax.process_index() == 0


def is_alone() -> bool:
    return jax.process_count() == 1


def anyone(flag: bool) -> bool:
    return bool(_gather(flag).any())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All hosts leave this block together, and all stop if one does."""
    try:
        yield
    except Stop as stop:
        _gather(stop.exit_status)
        raise
    for host, status in enumerate(_gather(0)):
        if status:
            kind = UsageError if status == UsageError.exit_status else RunFailure
            raise kind(f"Host {host} stopped the run. Its output says why.")


def require_alike(description: str, text: str) -> None:
    digests = _gather(int.from_bytes(hashlib.sha256(text.encode()).digest()[:3]))
    if len(set(digests.tolist())) > 1:
        raise UsageError(
            f"Hosts 0 and {np.argmax(digests != digests[0])} differ in their {description}. "
            "Run the same command, on the same files and Python, on every host."
        )


def poll(layout: Layout, wishes: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
    """Starts to ask all hosts for their wishes. The result says which any host has.

    Asked before a step is started and read after, it never leaves the devices idle.
    """
    if is_alone():
        return wishes
    rows = np.tile(np.array(wishes(), np.int32), (len(layout.mesh.local_devices), 1))
    counts = _counter(layout)(layout.spread(rows))
    return lambda: [count > 0 for count in np.asarray(counts).tolist()]


@functools.cache
def _counter(layout: Layout) -> Any:
    return jax.jit(lambda rows: rows.sum(0), out_shardings=layout.everywhere)


def _gather(value: int) -> np.ndarray:
    if is_alone():
        return np.array([value])
    return multihost_utils.process_allgather(np.int32(value))


def _by_hand(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if coordinator is None or count is None or index is None:
        raise UsageError("Give all of --coordinator=HOST:PORT, --num_processes and --process_id.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise UsageError(f"--coordinator is '{coordinator}', but must be process 0's HOST:PORT.")
    if not 0 <= index < count:
        raise UsageError(f"--process_id is {index}, but must be from 0 to {count - 1}.")
    is_loopback = host == "localhost" or host.startswith("127.")
    if index == 0:
        _require_free(host if is_loopback else "", int(port))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise UsageError(
            f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another in --coordinator."
        ) from None
