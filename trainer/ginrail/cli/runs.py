"""What the commands do alike: join the hosts, open a run, print a result."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ginrail.config.loading import load
from ginrail.errors import UsageError
from ginrail.training import Trainer, hosts
from ginrail.training.console import describe_metrics
from ginrail.training.run_folder import RunFolder
from ginrail.training.trackers import as_json


def join_hosts(flags: Any) -> None:
    # Gloo greets on stdout, which is for results.
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 1)
    try:
        hosts.join(flags.coordinator, flags.num_processes, flags.process_id)
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def open_run(path: str, bindings: Sequence[str], data: str | None = None) -> Trainer:
    folder = RunFolder(path)
    if not folder.description() or not folder.config.exists():
        raise UsageError(f"{folder.path} is not a run folder. Name the --output_dir of `train`.")
    return load(folder.config, bindings, data).trainer(output_dir=path)


def print_metrics(row: Mapping[str, Any], json: bool) -> None:
    if hosts.is_primary():
        print(as_json(row) if json else f"step {row['step']}  {describe_metrics(row)}".strip())
        sys.stdout.flush()
