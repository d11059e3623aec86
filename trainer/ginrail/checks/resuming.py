"""Whether a run that is stopped and started again ends as an unbroken one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from etils import epath

from ginrail.base.paths import as_path
from ginrail.checks.subject import EXAMPLES, CheckFailed, ModelUnderTest
from ginrail.parallel import mesh
from ginrail.runs.checkpoints.listing import read_record, steps_in
from ginrail.runs.record import Record
from ginrail.training.settings import config_text

STOP, STEPS = 2, 5


def resume(subject: ModelUnderTest, seed: int) -> str:
    """In new processes, where anything that lives outside the checkpoint is lost.

    They use a CPU, since this process may hold the accelerator. A schedule may depend on
    `Trainer.steps`, so a run is stopped by deleting its later checkpoints.
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    small = {"batch_size": EXAMPLES, "microbatches": 1, "eval_examples": EXAMPLES, "steps": STEPS}
    small |= dict.fromkeys(["eval_every", "checkpoint_every", "keep_every"], STOP)
    small |= dict.fromkeys(mesh.OPTIONS.values(), 1)  # They have one device.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.gin").write_text(config_text())

        def checkpoints(name: str) -> dict[int, epath.Path]:
            folder = as_path(f"{scratch}/{name}/checkpoints")
            return {step: folder / str(step) for step in steps_in(folder)}

        def train(name: str) -> Record:
            flags = [f"--gin.Trainer.{key}={value}" for key, value in small.items()]
            flags += [f"--config={scratch}/config.gin", f"--output_dir={scratch}/{name}"]
            command = [sys.executable, "-m", "ginrail.cli.main", "train", "--json", *flags]
            ended = subprocess.run(
                [*command, "--num_processes=1"], capture_output=True, text=True, env=environment
            )
            if ended.returncode:
                said = ended.stderr.partition("Error: ")[2] or ended.stderr[-300:]
                raise CheckFailed(f"the {name} run failed: {said.strip()[:400]}")
            return read_record(max(checkpoints(name).items())[1])

        unbroken = train("unbroken")
        train("resumed")
        for step, folder in checkpoints("resumed").items():
            if step > STOP:
                folder.rmtree()
        resumed = train("resumed")
    if different := [
        path
        for path, entry in unbroken.arrays.items()
        if entry["checksum"] != resumed.arrays[path]["checksum"]
    ]:
        raise CheckFailed(
            f"after a restart at step {STOP}, {len(different)} arrays differ at step "
            f"{unbroken.step}, such as '{different[-1]}'. Look for unseeded random numbers, and "
            "for counters or other Python state in the model, the schedule or the data."
        )
    return f"a restart at step {STOP} gives the same bits at step {unbroken.step}"
