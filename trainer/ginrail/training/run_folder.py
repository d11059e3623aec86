"""The files of a run besides its checkpoints, on a disk or in a bucket."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from ginrail.data.tokenizers import Kept
from ginrail.errors import RunFailure, UsageError, first_line
from ginrail.paths import as_path, is_remote, unused_path, write_whole
from ginrail.training import hosts
from ginrail.training.lock import Lock
from ginrail.training.record import FORMAT_VERSION, require_known_format

# The file that makes a folder an export, which has a run's config and tokenizer too.
EXPORT = "export.json"

_LIBRARIES = ["ginrail", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "gin-config"]


class RunFolder:
    def __init__(self, path: Any) -> None:
        self.path = as_path(path)
        self.config = self.path / "config.gin"
        self.checkpoints = self.path / "checkpoints"
        # Where logs are appended. Objects can't be, so a bucket gets copies from a local folder.
        self.logs = Path(self.path)
        self._lock = Lock(self.path)
        self._uploaded: dict[Path, int] = {}

    @property
    def is_export(self) -> bool:
        return (self.path / EXPORT).exists()

    def require_run(self) -> None:
        if not (self.is_export or self.description()) or not self.config.exists():
            raise UsageError(f"{self.path} is not a run folder. Name the --output_dir of `train`.")

    def description(self) -> dict[str, Any]:
        """The contents of run.json, or nothing in a new folder."""
        file = self.path / "run.json"
        if not file.exists():
            return {}
        try:
            description = json.loads(file.read_bytes())
            version = int(description["format_version"])
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{file} is damaged, or not ginrail's. Move it away, and `train` writes a new one."
            ) from None
        require_known_format(version, f"The run folder {self.path}")
        return description

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs out of it."""
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_primary():
                    self._claim(stack)
            if hosts.anyone(not self._lock.holder()):
                raise UsageError(
                    f"Not all hosts see the folder {self.path}. Give --output_dir a bucket, such "
                    "as gs://name/run, or a folder on a shared disk."
                )
            yield

    def kept(self) -> Kept:
        """What the run learnt from its data. Until it has a checkpoint, nothing depends on that."""
        folder = self.path / "tokenizer"
        if not folder.exists() or not self.has_weights():
            return {}
        return {f.name: f.read_bytes() for f in folder.iterdir() if not f.name.startswith(".")}

    def has_weights(self) -> bool:
        return self.is_export or any(p.name.isdecimal() for p in self.checkpoints.glob("*"))

    def write_config(self, config: str, kept: Kept) -> None:
        if self.config.exists() and self.config.read_bytes() != config.encode():
            self.keep_earlier(self.config.name)
        write_whole(self.config, config.encode())
        for name, content in kept.items():
            (self.path / "tokenizer").mkdir(exist_ok=True)
            write_whole(self.path / "tokenizer" / name, content)

    def describe(self, config: str, step: int, fingerprint: str, kept: Kept) -> None:
        """Notes a start from `step` in run.json, and the config with which it goes on."""
        start = {
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "devices": devices_at_hand(),
            "data_fingerprint": fingerprint,
        }
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        starts = [*self.description().get("starts", []), {"step": step, "time": now, **start}]
        description = {"format_version": FORMAT_VERSION, **start, "starts": starts}
        with self.writing():
            write_whole(self.path / "run.json", json.dumps(description, indent=2).encode() + b"\n")
            self.write_config(config, kept)

    def keep_earlier(self, name: str) -> Any:
        """Copies a file that is about to be replaced."""
        copy = unused_path(self.path / "earlier" / name)
        copy.parent.mkdir(exist_ok=True)
        write_whole(copy, (self.path / name).read_bytes())
        return copy

    def sync(self) -> None:
        """Makes the logs durable, as they must be before a checkpoint of their steps is."""
        self._lock.check()
        with self.writing():
            traces = [file for file in self.logs.glob("profile/**/*") if file.is_file()]
            for file in [self.logs / "metrics.jsonl", *self.logs.glob("tensorboard/*"), *traces]:
                size = file.stat().st_size
                if self._uploaded.get(file) == size:
                    continue
                with file.open("rb") as opened:
                    if is_remote(self.path):
                        write_whole(self.path / file.relative_to(self.logs), opened.read())
                    else:
                        os.fsync(opened.fileno())
                self._uploaded[file] = size

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailure(
                f"Couldn't write in {self.path}: {first_line(error)}.\n"
                "Earlier checkpoints are intact. Fix the cause and run the same command to resume."
            ) from error

    def _claim(self, stack: contextlib.ExitStack) -> None:
        try:
            self.description()
            if self.is_export:
                raise UsageError(
                    f"{self.path} is an export. To train on from it, name it in Trainer.init_from."
                )
            if is_remote(self.path):
                self.logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(self._lock.held())
        except UsageError:
            raise
        except Exception as error:  # A bucket's client has error types of its own.
            raise UsageError(
                f"Can't use {self.path} as a run folder: {first_line(error)}. "
                "Check it, or choose another --output_dir."
            ) from None


def devices_at_hand() -> dict[str, Any]:
    devices = jax.devices()
    return {"kind": devices[0].device_kind, "count": len(devices), "hosts": jax.process_count()}
