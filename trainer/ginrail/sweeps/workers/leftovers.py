"""What a trial leaves in its worker, where the next would meet it."""

import contextlib
import gc
import hashlib
import inspect
import os
import pickle
import random
import re
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import psutil

from ginrail.parallel.hardware import return_freed_memory
from ginrail.training.startup import computation

# What a worker may gain, as compiled steps and imports take some.
HOST_BYTES, ARRAY_BYTES = 2**30, 2**24
# Libraries start these once, for good.
_LASTING_THREADS = re.compile(r"tqdm_monitor|fsspecIO|asyncio_\d+|ExecutorManager.*|QueueFeeder.*")
_READS_GIN = re.compile(rb"query_parameter|get_bindings|config_str")


class Baseline:
    """A worker as it is before its first trial, with the config's `modules` imported."""

    def __init__(self, modules: Collection[str]) -> None:
        self._modules, self._code = modules, computation.code_in_use(modules)
        self._state, self._config = _state_of(self._code), dict(jax.config.values)
        self._environment, self._folder = dict(os.environ), Path.cwd()
        self._random = random.getstate(), np.random.get_state()
        self._threads, self._bytes = set(threading.enumerate()), _bytes_in_use()
        files = filter(None, map(computation.file_of, self._code))
        # Then a trace may depend on any binding.
        self.code_reads_gin = any(_READS_GIN.search(file.read_bytes()) for file in files)

    @property
    def is_edited(self) -> bool:
        """Whether the user's files are no longer those that it has imported."""
        return computation.code_digests(self._code) != self._code

    def restore(self) -> bool:
        """Puts back what can be, and returns whether any of that had changed."""
        now = dict(os.environ), Path.cwd(), random.getstate(), pickle.dumps(np.random.get_state())
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        os.chdir(self._folder)
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        with contextlib.suppress(OSError):  # So that the next trial logs its own peak of memory.
            Path("/proc/self/clear_refs").write_text("5")
        same = self._environment, self._folder, self._random[0], pickle.dumps(self._random[1])
        return now != same

    def leftover(self) -> str:
        """What can't be put back, if anything."""
        if names := [k for k, x in self._config.items() if jax.config.values[k] != x]:
            return f"changed JAX's {names[0]}"
        state = _state_of(computation.code_in_use(self._modules))
        if names := [k for k, x in state.items() if not x or x != self._state.get(k)]:
            return f"changed the globals of {names[0]}"
        for thread in set(threading.enumerate()) - self._threads:
            if not _LASTING_THREADS.fullmatch(thread.name):
                thread.join(0.2)
                if thread.is_alive():
                    return f"left the thread {thread.name} running"
        host, arrays = np.subtract(_bytes_in_use(), self._bytes)
        if host > HOST_BYTES or arrays > ARRAY_BYTES:
            return f"left {max(host, arrays) >> 20:,} MiB in use"
        return ""


def _bytes_in_use() -> tuple[int, int]:
    gc.collect()
    gc.freeze()  # The rest is there to stay, so the collector needn't go over it again.
    return_freed_memory()
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0), sum(x.nbytes for x in jax.live_arrays())


def _state_of(modules: Collection[str]) -> dict[str, str]:
    """A digest of all that each one's globals hold, which is empty if there is no telling."""
    state = dict.fromkeys(modules, "")
    for name in modules:
        digest = hashlib.sha256()
        with contextlib.suppress(Exception):
            _Contents(digest, modules).dump(_attributes(sys.modules[name]))
            state[name] = digest.hexdigest()
    return state


class _Contents(pickle.Pickler):
    """It also looks into the user's classes and functions, and nothing that it writes is loaded."""

    def __init__(self, digest: Any, modules: Collection[str]) -> None:
        super().__init__(SimpleNamespace(write=digest.update), protocol=5)
        self._modules = modules

    def reducer_override(self, x: Any) -> Any:
        if x is str:
            return NotImplemented
        if inspect.isclass(x) and x.__module__ in self._modules:
            return str, (x.__name__,), _attributes(x)
        if inspect.isfunction(x) and x.__module__ in self._modules:
            cells = [cell.cell_contents for cell in x.__closure__ or ()]
            return str, (x.__name__,), (vars(x), x.__defaults__, x.__kwdefaults__, cells)
        if not (inspect.isclass(x) or inspect.isfunction(x) or isinstance(x, np.memmap)):
            with contextlib.suppress(Exception):
                if not isinstance(reduced := x.__reduce_ex__(5), str):
                    return reduced
        return str, (repr(x),)


def _attributes(owner: Any) -> dict[str, Any]:
    return {name: x for name, x in vars(owner).items() if not name.startswith("__")}
