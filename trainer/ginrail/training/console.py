"""What the person at the terminal sees. All of it goes to stderr, from one host."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from ginrail.training import hosts
from ginrail.training.recipe import Recipe
from ginrail.training.state import TrainState


def say(message: str) -> None:
    if hosts.is_primary():
        tqdm.write(message, sys.stderr)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def summary(recipe: Recipe, shapes: TrainState, data: str, devices: Mapping[str, Any]) -> str:
    parts: Counter[str] = Counter()
    for path, x in shapes.variables.params.items():
        parts[path.partition("/")[0]] += math.prod(x.shape)
    name = getattr(recipe.model, "__name__", type(recipe.model).__name__)
    largest = ", ".join(f"{part} {count:,}" for part, count in parts.most_common(4))
    return (
        f"Model    {name}, {shapes.count_parameters():,} parameters ({largest})\n"
        f"Data     {data}\n"
        f"Devices  {describe_devices(devices)}, {recipe.precision}, "
        f"{'sharded' if recipe.sharded else 'replicated'}: "
        f"{describe_bytes(shapes.bytes_per_device())} of weights and optimizer state on each\n"
        f"Run      {recipe.steps:,} steps of {recipe.batch_size} examples, in {recipe.output_dir}"
    )


def describe_devices(devices: Mapping[str, Any]) -> str:
    on = f" on {devices['hosts']} hosts" if devices["hosts"] > 1 else ""
    return f"{devices['count']} x {devices['kind']}{on}"


def describe_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe_metrics(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {x:.4f}" for name, x in row.items() if name not in ("step", "split"))


class Progress:
    """A bar on a terminal, and elsewhere a line for each row."""

    def __init__(self, step: int, steps: int, unit: str) -> None:
        self._steps, self._speed, self._unit = steps, f"{unit}_per_second", unit
        self._bar = tqdm(
            initial=step,
            total=steps,
            file=sys.stderr,
            disable=not (hosts.is_primary() and sys.stderr.isatty()),
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}  {desc}",
            dynamic_ncols=True,
        )

    def advance(self) -> None:
        self._bar.update()

    def write(self, row: Mapping[str, Any]) -> None:
        step = f"step {row['step']}/{self._steps}"
        if row["split"] == "eval":
            say(f"{step}  eval  {describe_metrics(row)}")
            return
        left = tqdm.format_interval((self._steps - row["step"]) / row["steps_per_second"])
        status = f"loss {row['loss']:.4f}  {row[self._speed]:,.0f} {self._unit}/s  {left} left"
        if self._bar.disable:
            say(f"{step}  {status}")
        else:
            self._bar.set_description_str(status, refresh=False)

    def close(self) -> None:
        self._bar.close()
