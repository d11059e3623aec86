"""Real ginrail processes on loopback, and what they leave behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

FAULTY = f"--config={Path(__file__).with_name('faulty.gin')}"
PACED = f"--config={Path(__file__).with_name('paced.gin')}"
REWARDED = f"--config={Path(__file__).with_name('rewarded.gin')}"
COMMAND = sys.executable, "-m", "ginrail.cli.main"


class Process:
    def __init__(
        self,
        *arguments: Any,
        devices: int = 1,
        env: Mapping[str, Any] | None = None,
        cwd: Path | None = None,
        prefix: Sequence[str] = (),
        pipe: int | None = None,
    ) -> None:
        self._out, self._err = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
        self.popen = subprocess.Popen(
            # A shell's background job would pass on that it ignores Ctrl-C.
            ["env", "--default-signal", *prefix, *COMMAND, *map(str, arguments)],
            stdout=pipe or self._out,
            stderr=pipe or self._err,
            env=os.environ | flags | {name: str(value) for name, value in (env or {}).items()},
            cwd=cwd,
        )

    @property
    def stdout(self) -> str:
        return _contents(self._out)

    @property
    def stderr(self) -> str:
        return _contents(self._err)

    def wait_until(self, condition: Callable[[], Any], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.popen.poll() is None, f"It ended too soon:\n{self.stderr}"
            assert time.monotonic() < deadline, f"It took too long:\n{self.stderr}"
            time.sleep(0.01)

    def ends(self, *statuses: int, seconds: float = 300) -> "Process":
        """Waits for the end, whose status must be one of those given, if any are."""
        try:
            status = self.popen.wait(seconds)
        finally:
            self.popen.kill()
        assert status in (statuses or [status]), f"Status {status}:\n{self.stderr}"
        return self

    def __del__(self) -> None:
        self.popen.kill()


def train(folder: Any, *arguments: Any, **options: Any) -> Process:
    return Process("train", f"--output_dir={folder}", "--json", *arguments, **options)


def train_on_hosts(
    folder: Any, *arguments: Any, envs: Sequence[Mapping[str, Any]], devices: int = 1
) -> list[Process]:
    """One process for each of `envs`."""
    joining = f"--coordinator=127.0.0.1:{free_port()}", f"--num_processes={len(envs)}"
    return [
        train(folder, *arguments, *joining, f"--process_id={index}", devices=devices, env=env)
        for index, env in enumerate(envs)
    ]


def trainer(**bindings: Any) -> list[str]:
    return [f"--gin.Trainer.{name}={value}" for name, value in bindings.items()]


def write_prompts(folder: Path) -> Path:
    records = ({"prompt": f"{n * n} + 1 =", "answer": n * n + 1} for n in range(100))
    (file := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return file


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rows(folder: Path, split: str = "train") -> list[dict[str, Any]]:
    logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in logged if row["split"] == split]


def losses(folder: Path, split: str = "train") -> list[tuple[int, float]]:
    return [(row["step"], row["loss"]) for row in rows(folder, split)]


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(p.name) for p in folder.glob("checkpoints/*") if p.name.isdecimal())


def saved_bytes(folder: Path, step: int) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in saved_arrays(folder, step).items()}


def saved_arrays(folder: Path, step: int) -> dict[str, np.ndarray]:
    """Read by Orbax alone, so that ginrail doesn't vouch for itself."""
    import orbax.checkpoint as ocp

    reader, arrays = ocp.PyTreeCheckpointHandler(), {}
    for path in [
        folder / f"checkpoints/{step}/arrays",
        *folder.glob("checkpoints/frozen-*/arrays"),
    ]:
        as_numpy = dict.fromkeys(
            reader.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray)
        )
        arrays |= reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return arrays


def _contents(file: Any) -> str:
    return os.pread(file.fileno(), 2**24, 0).decode(errors="replace")
