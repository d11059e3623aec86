"""What the person at the terminal sees. All of it goes to stderr, from one host."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from ginrail.base.axes import MODEL_AXES
from ginrail.base.bookmarks import Bookmark
from ginrail.base.breakdowns import is_of_breakdown
from ginrail.base.direction import SUBSET
from ginrail.data.datasets.reader import Bookmarks, Reader
from ginrail.parallel import hosts
from ginrail.parallel.mesh import MeshShape
from ginrail.parallel.messages import describe_devices, say
from ginrail.runs.lazy import bytes_per_device
from ginrail.runs.state import without_companions
from ginrail.training.callbacks.base import Callback, Run, Sample
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.options import Options
from ginrail.training.settings import is_library_code
from ginrail.training.step.compiled import CompiledSteps


def header(options: Options, data: str, steps: CompiledSteps, course: Mapping[str, str]) -> str:
    params, parts = steps.shapes.variables.params, Counter[str]()
    own = without_companions(steps.shapes.variables).params
    for path, x in own.items():
        parts[path.partition("/")[0]] += x.size
    name = getattr(options.model, "__name__", type(options.model).__name__)
    largest = ", ".join(f"{part} {count:,}" for part, count in parts.most_common(4))
    frozen = sum(x.size for path, x in own.items() if path in steps.traced.frozen)
    trained = f", {parts.total() - frozen:,} trainable" if frozen else ""
    active = steps.shapes.count_active()
    trained += f", {active:,} active" if active < parts.total() else ""
    others = sum(x.size for x in params.values()) - parts.total()
    companions = f", with {others:,} frozen parameters in its companions" if others else ""
    devices = describe_devices(hosts.description_of(steps.layout.devices))
    lines = {
        "Model": f"{name}, {parts.total():,} parameters ({largest}){trained}",
        "Loss": options.objective and type(options.objective).__name__ + companions,
        "Data": data,
        "Devices": f"{devices}, {options.precision}, "
        f"{describe_mesh(steps.feeder.mesh_shape, options.sharded)}: "
        f"{describe_bytes(bytes_per_device(steps.shapes))} of weights and optimizer state on each",
        "Kernel": ", ".join(steps.kernels.in_use),
        "Best": f"the checkpoint with the {options.goal} on held-out data",
        **course,
        "Run": f"{course['Run']}, in {options.output_dir}",
    }
    return "\n".join(f"{heading:<9}{text}" for heading, text in lines.items() if text)


def course_of(options: Options, reader: Reader, past: Bookmarks = ()) -> dict[str, str]:
    """By heading: where the run's stages, data and learning rate are going."""
    stages = [reader.stage(step) for step in reader.boundaries]
    now = reader.turned(past[-1] if past else None)
    end = reader.ahead(now, options.steps + 1) if reader.progress(now) else now
    name = options.length_option
    budget = f", for Trainer.{name} = {getattr(options, name):g}" * (name != "steps")
    size = f" of {stages[0].batch_size} examples" * (len(stages) == 1)
    return {
        "Stages": ("\n" + " " * 9).join(_stage(x, options.steps) for x in stages if stages[1:]),
        "Epochs": (epochs := _epochs(reader, end)) and f"{epochs} by the last step",
        "Rate": _rates(options, now.step),
        "Run": f"{options.steps:,} steps{size}{budget}",
    }


def _stage(stage: Bookmark, last_step: int) -> str:
    text = f"from step {stage.step:,}: {stage.batch_size:,} examples"
    text += f" of {stage.length:,} tokens" * bool(stage.length)
    text += ", mixed " * bool(stage.weights) + " : ".join(f"{x:g}" for x in stage.weights)
    return text + " (after the last step)" * (stage.step > last_step)


def _epochs(reader: Reader, now: Bookmark) -> str:
    return ", ".join(f"{name} {x:,.2f}".strip() for name, (x, _) in reader.progress(now).items())


def _rates(options: Options, first: int) -> str:
    """As far as they are known before any evaluation. A user's own schedule may count on a history
    or have effects, so it is asked only for step 1."""
    nontrainable = Nontrainable(options)

    def rate_at(step: int) -> float | None:
        return nontrainable.learning_rate(nontrainable.entries([], step))

    if (initial := rate_at(1)) is None:
        return ""
    if not is_library_code(options.schedules):
        return f"a learning rate of {initial:.2g} at step 1, by your own schedule"
    steps = {round(x) for x in np.geomspace(first, float(options.steps), 256)}
    rates = [rate_at(step) or 0 for step in sorted(steps)]
    start, peak, end = (f"{x:.2g}" for x in (rates[0], max(rates), rates[-1]))
    shape = f"{start} at first, {peak} at its peak and {end} at last"
    text = f"a learning rate of {start if start == peak == end else shape}"
    return text if first == 1 else f"from step {first:,} on, {text}"


def describe_mesh(shape: MeshShape, sharded: bool) -> str:
    groups = f" in {shape.replicas} groups of {math.prod(shape[1:])}" if shape.replicas > 1 else ""
    phrases = (MODEL_AXES[axis].phrase.format(size) for axis, size in shape.model_axes.items())
    return ", ".join([f"sharded{groups}" if sharded else "replicated", *phrases])


def describe_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe_metrics(row: Mapping[str, Any]) -> str:
    return "  ".join(
        f"({name.replace('/', ': ')} of {x:,.0f} examples)"
        if name.rpartition("/")[2] == SUBSET
        else f"{name} {x:.4f}"
        for name, x in row.items()
        if name not in ("step", "split") and not is_of_breakdown(name)
    )


class Progress(Callback):
    """A bar on a terminal, and elsewhere a line for each row."""

    def __init__(self, unit: str, nontrainable: Nontrainable) -> None:
        self._speed, self._unit, self._nontrainable = f"{unit}_per_second", unit, nontrainable

    def on_start(self, run: Run) -> None:
        self._steps = run.loop.options.steps
        self._bar = tqdm(
            initial=run.step,
            total=self._steps,
            file=sys.stderr,
            disable=not (hosts.is_primary() and _is_terminal(sys.stderr)),
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}  {desc}",
            dynamic_ncols=True,
        )

    def after_step(self, run: Run) -> None:
        self._bar.update()

    def on_row(self, run: Run, row: Mapping[str, Any]) -> None:
        step = f"step {row['step']}/{self._steps}"
        if row["split"] != "train":
            say(f"{step}  {row['split']}  {describe_metrics(row)}")
            return
        flops = row["model_flops_per_second"]
        left = tqdm.format_interval((self._steps - row["step"]) / row["steps_per_second"])
        status = f"loss {row['loss']:.4f}  {row[self._speed]:,.0f} {self._unit}/s  "
        status += f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"
        status += f"  mfu {row['mfu']:.1%}" if "mfu" in row else ""
        if (rate := self._nontrainable.learning_rate(run.loop.record.entries)) is not None:
            status += f"  lr {rate:.2g}"
        if epochs := _epochs(run.loop.reader, run.loop.record.bookmarks[-1]):
            status += f"  epoch {epochs}"
        status += f"  {left} left"
        if self._bar.disable:
            say(f"{step}  {status}")
        else:
            self._bar.set_description_str(status, refresh=False)

    def on_sample(self, run: Run, name: str, sample: Sample) -> None:
        if isinstance(sample, str):
            say(f"step {run.step}/{self._steps}  {name}  {sample[:200]!r}")

    def on_end(self, run: Run, failed: bool) -> None:
        self._bar.close()


def _is_terminal(stream: Any) -> bool:
    return stream is not None and not stream.closed and stream.isatty()
