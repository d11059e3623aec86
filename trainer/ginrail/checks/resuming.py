"""Whether a run that is stopped and started again ends as an unbroken one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ginrail.checks.subject import EXAMPLES, CheckFailed, ModelUnderTest
from ginrail.paths import as_path
from ginrail.runs.checkpoints.listing import read_record
from ginrail.training.settings import config_text

STOP, STEPS = 2, 5


def resume(subject: ModelUnderTest, seed: int) -> str:
    """In new processes, where anything that lives outside the checkpoint is lost.

    They use a CPU, since this process may hold the accelerator.
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.gin").write_text(config_text())

        def train(name: str, steps: int) -> dict[str, int]:
            small = {"batch_size": EXAMPLES, "microbatches": 1, "eval_examples": EXAMPLES}
            small |= {"steps": steps, "eval_every": STOP}
            flags = [f"--gin.Trainer.{key}={value}" for key, value in small.items()]
            flags += [f"--config={scratch}/config.gin", f"--output_dir={scratch}/{name}"]
            command = [sys.executable, "-m", "ginrail.cli.main", "train", "--json", *flags]
            ended = subprocess.run(
                [*command, "--num_processes=1"], capture_output=True, text=True, env=environment
            )
            if ended.returncode:
                said = ended.stderr.partition("Error: ")[2] or ended.stderr[-300:]
                raise CheckFailed(f"training to step {steps} failed: {said.strip()[:400]}")
            record = read_record(as_path(f"{scratch}/{name}/checkpoints/{steps}"))
            return {path: entry["checksum"] for path, entry in record.arrays.items()}

        unbroken = train("unbroken", STEPS)
        train("resumed", STOP)
        resumed = train("resumed", STEPS)
    if different := [path for path in unbroken if unbroken[path] != resumed[path]]:
        raise CheckFailed(
            f"after a restart at step {STOP}, {len(different)} arrays differ at step {STEPS}, "
            f"such as '{different[-1]}'. Look for unseeded random numbers, and for counters or "
            "other Python state in the model, the schedule or the data."
        )
    return f"a restart at step {STOP} gives the same bits at step {STEPS}"
