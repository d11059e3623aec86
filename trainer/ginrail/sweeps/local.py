"""Workers on this machine, each with its own cores and devices."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ginrail.base.errors import UsageError
from ginrail.parallel.cloud import one_host_settings, visible_tpu_chips
from ginrail.parallel.gpus import visible_gpus
from ginrail.sweeps.workers.interface import Job
from ginrail.sweeps.workers.messages import Request, Setup
from ginrail.sweeps.workers.process import LocalJob, Share, Worker


class LocalExecutor:
    def __init__(self, workers: int, configs: Sequence[str]) -> None:
        self._shares, self._setup = shares_for(workers, os.environ), Setup(configs)
        self._workers: dict[int, Worker] = {}

    def __enter__(self) -> Self:
        """Workers do their imports while the sweep checks its settings."""
        for number, share in enumerate(self._shares[: os.cpu_count()]):
            self._workers[number] = Worker(self._setup, share)
        return self

    def __exit__(self, *_: Any) -> None:
        Worker.close_all(list(self._workers.values()))

    def start(self, request: Request, worker: int) -> Job:
        if worker not in self._workers or not self._workers[worker].is_alive:
            self._workers[worker] = Worker(self._setup, self._shares[worker])
        return LocalJob(self._workers[worker], request)

    def wait(self, seconds: float) -> None:
        Worker.wait_for(self._workers.values(), seconds)


def shares_for(workers: int, environment: Mapping[str, str]) -> list[Share]:
    """Cores can be shared by more workers than there are, but accelerators can't."""
    if workers == 1:
        return [Share()]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    chips = visible_tpu_chips(environment)
    devices = chips or visible_gpus(environment)
    if 0 < len(devices) < workers:
        raise UsageError(f"--workers is {workers}, but there are {len(devices)} devices. Lower it.")

    def share(worker: int) -> Share:
        size, each = max(1, len(cores) // workers), len(devices) // workers
        own = [cores[(worker * size + n) % len(cores)] for n in range(size)] if cores else []
        if not devices:
            return Share(own)
        if chips:
            return Share(own, one_host_settings(1) | {"TPU_VISIBLE_CHIPS": chips[worker]})
        gpus = devices[worker * each : (worker + 1) * each]
        return Share(own, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})

    return list(map(share, range(workers)))
