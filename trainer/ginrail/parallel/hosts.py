"""Several processes as one run: joining, and agreeing."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ginrail.base.errors import RunFailure, Stop, UsageError, first_line
from ginrail.parallel import cloud, compilation_cache
from ginrail.parallel.gpus import slurm_task_gpus
from ginrail.parallel.layouts import Layout
from ginrail.parallel.plugins import INSTALL_TPU

# Heartbeats come from a native thread, so a long compilation or evaluation doesn't delay them.
HEARTBEAT_SECONDS = 30
SHUTDOWN_SECONDS = 60
# After so long, a host that waits for the others says so.
PATIENCE_SECONDS = 30

_ALONE = "To use this host alone, pass --num_processes=1."
_has_left = threading.Event()


def join(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Connects this process to the others, before anything else uses JAX."""
    if num_processes == 1 and not process_id:
        cloud.keep_tpu_to_this_host()
        return
    if (coordinator, num_processes, process_id) != (None, None, None):
        options = _by_hand(coordinator, num_processes, process_id)
    elif cluster := cloud.cluster_in(os.environ):
        options = _detected(cluster)
    else:
        return
    # Its signal handler would replace ours, which also serves Ctrl-C and evaluation.
    jax.config.update("jax_enable_preemption_service", False)
    _connect(options)
    compilation_cache.turn_on()
    # Gloo allows 30 s to connect, so it must not wait until one host has compiled more slowly.
    with together():
        pass


def leave() -> None:
    """Ends the hosts' joint work. Each may then go on for any time, with its local devices only.

    All hosts must call it. `is_primary` and `is_alone` still describe the run afterwards.
    """
    if jax.distributed.is_initialized():
        # JAX aborts every host unless all shut down within a time limit, so they meet first.
        with together():
            pass
        jax.distributed.shutdown()
        _has_left.set()


def description_of(devices: Sequence[Any]) -> dict[str, Any]:
    return {"kind": devices[0].device_kind, "count": len(devices), "hosts": jax.process_count()}


def is_primary() -> bool:
    """Whether this is the one host that writes logs."""
    return jax.process_index() == 0


def is_alone() -> bool:
    return jax.process_count() == 1


def anyone(flag: bool) -> bool:
    return bool(_gather(flag).any())


def exchange(value: Any) -> list[Any]:
    """Each host's value, by way of JSON."""
    text = json.dumps(value).encode()
    size = 2 ** int(_gather(len(text)).max()).bit_length()  # Each new size is compiled.
    texts = (
        [text]
        if is_alone()
        else multihost_utils.process_allgather(np.frombuffer(text.ljust(size), np.uint8))
    )
    return [json.loads(bytes(own)) for own in texts]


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


def poll(layout: Layout, flag: Callable[[], bool]) -> Callable[[], bool]:
    """Starts to ask all hosts for a flag. The result says whether any host has set it.

    Asked before a step is started and read after, it never leaves the devices idle.
    """
    if is_alone():
        return flag
    rows = np.full(len(layout.mesh.local_devices), flag(), np.int32)
    count = _counter(layout)(
        jax.make_array_from_process_local_data(NamedSharding(layout.mesh, P(layout.axes)), rows)
    )
    return lambda: bool(np.asarray(count))


@functools.cache
def _counter(layout: Layout) -> Any:
    return jax.jit(lambda rows: rows.sum(0), out_shardings=layout.everywhere)


def _gather(value: int) -> np.ndarray:
    if is_alone() or _has_left.is_set():
        return np.array([value])
    return multihost_utils.process_allgather(np.int32(value))


def _connect(options: Mapping[str, Any]) -> None:
    def remind() -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"Waiting for the other hosts to run this command. {_ALONE}", file=sys.stderr)

    reminder = threading.Timer(PATIENCE_SECONDS, remind)
    reminder.start()
    try:
        jax.distributed.initialize(
            **options,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=SHUTDOWN_SECONDS,
        )
    except (ValueError, OSError) as error:  # Detection found nothing, or got no answer.
        raise UsageError(
            f"JAX can't find the other hosts: {first_line(error)}.\n"
            f"Name them with --coordinator, --num_processes and --process_id. {_ALONE}"
        ) from None
    finally:
        reminder.cancel()


def _detected(cluster: str) -> dict[str, Any]:
    if cluster == "slurm":
        return {
            "cluster_detection_method": cluster,
            "local_device_ids": slurm_task_gpus(os.environ),
        }
    if cluster == "k8s" and not importlib.util.find_spec("kubernetes"):
        raise UsageError(
            f"This is an indexed Kubernetes job. To join its pods, pip install kubernetes. {_ALONE}"
        )
    if cluster == "tpu" and not cloud.has_tpu_library(os.environ):
        raise UsageError(
            f"This machine has TPUs, but JAX lacks their library. {INSTALL_TPU}. "
            "To use its CPU instead, set JAX_PLATFORMS=cpu."
        )
    # JAX has two methods for Cloud TPU, and chooses between them itself.
    return {"cluster_detection_method": None if cluster == "tpu" else cluster}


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
