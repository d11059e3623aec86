"""What a run was given at one step, and how a checkpoint fares on each example."""

import math
from collections.abc import Callable
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.checks.examples import ExampleView
from ginrail.data.interface import spec_of
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import differ
from ginrail.runs.status import RunStatus
from ginrail.training import Trainer
from ginrail.training.held_out import load_data
from ginrail.training.stages import batch_at


def scored_batch(
    trainer: Trainer, step: int, is_whole: bool, quoted: Callable[[str], str]
) -> dict[str, Any]:
    """The losses are under the checkpoint that the `trainer` has restored."""
    folder = RunFolder(trainer.output_dir)
    status = RunStatus(folder)
    if step > (last := max(status.step, status.planned_steps or 0)):
        raise UsageError(f"--step is {step:,}, and the run ends at step {last:,}.")
    with trainer.active():
        splits = load_data(trainer.data, folder.artifacts())
    if status.record and differ(status.record.fingerprint, splits.fingerprint):
        raise UsageError(
            f"The data has changed since step {status.record.step}, so the run's batches are gone. "
            f"It is now {splits.description}.\nRestore it, or name a copy in --data."
        )
    batch, sources, is_skipped = batch_at(trainer, step, splits)
    view = ExampleView(batch, spec_of(trainer.data), splits, is_whole, quoted)
    examples = [
        {
            "source": sources[row] or None,
            "loss": loss if math.isfinite(loss) else None,
            "parts": view.without_repeats(row),
        }
        for row, loss in enumerate(trainer.losses_of(batch, splits))
    ]
    return {"step": step, "skipped": is_skipped, "checkpoint": trainer.step, "examples": examples}


def describe(result: dict[str, Any]) -> str:
    skipped = ", which Trainer.skip_steps leaves out" * result["skipped"]
    lines = [
        f"Step {result['step']:,} has {len(result['examples']):,} examples{skipped}. "
        f"Their losses are under the checkpoint of step {result['checkpoint']:,}."
    ]
    for row, example in enumerate(result["examples"]):
        loss = math.nan if example["loss"] is None else example["loss"]
        source = f"  from {example['source']}" if example["source"] else ""
        lines += ["", f"row {row}  loss {loss:.4f}{source}"]
        lines += (f"  {name:<10}{value}" for name, value in example["parts"].items())
    return "\n".join(lines)
