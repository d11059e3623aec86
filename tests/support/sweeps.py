"""A small project to sweep in real processes, whose trials can be held up or broken."""

import csv
from pathlib import Path

import numpy as np

from drills.processes import Process, free_port
from support import samples
from support.servers import ask

RATE = "MultifactorSchedule.constant"
MODULE = """
import dataclasses, os, time
import gin, jax
from ginrail.training import Callback

@gin.configurable
@dataclasses.dataclass(frozen=True)
class Trouble(Callback):
    kind: str | None = None

    def on_start(self, run):
        print("Worker", os.getpid(), os.environ.get("LEFT"))
        if self.kind == "environment":
            os.environ["LEFT"] = "behind"
        if self.kind == "config":
            jax.config.update("jax_threefry_partitionable", False)
        if self.kind == "patch":
            time.spoilt = True
        assert self.kind == "patch" or not hasattr(time, "spoilt")

    def after_step(self, run):
        while run.step == 12 and any(map(os.path.exists, ["hold", "hold" + run.output_dir[-3:]])):
            open(f"held-{os.getpid()}", "w").close()
            time.sleep(0.1)
        time.sleep(0.05 * (self.kind == "slow"))
        time.sleep(0.2 * (self.kind == "wait" and not os.path.exists("hurry")))
        if run.step == 3 and self.kind == "kill" and jax.process_index() == jax.process_count() - 1:
            os.kill(os.getpid(), 9)

@gin.configurable
def allocating(history, step, size=0):
    bytearray(size if step == 3 else 0)
    return {}
"""
CONFIG = """
import mine
include 'mlp_mnist.gin'
Images.path = 'a.npz'
MLP.widths = [16]
STEPS = 20
MultifactorSchedule.warmup_steps = 1
Trainer.callbacks = [@Trouble()]
Trainer.log_every = 1
Trainer.eval_every = 5
Trainer.checkpoint_every = 5
"""


def write_project():
    x, _ = samples.images(400)
    np.savez("a.npz", x=x, y=x[:, 0, 0] // 128)
    Path("mine.py").write_text(MODULE)
    Path("my.gin").write_text(CONFIG)


def sweep(text, *flags, folder="out", **options):
    if text:
        Path("s.yaml").write_text(text)
    flags = "--config=my.gin", "--sweep=s.yaml", f"--output_dir={folder}", *flags
    return Process("sweep", *flags, **options)


def on_pod(text, *flags, **options):
    """Two hosts of two devices."""
    Path("s.yaml").write_text(text)
    flags = *flags, f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"
    return [sweep(None, *flags, f"--process_id={n}", devices=2, **options) for n in (0, 1)]


def table(folder="out"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def held():
    """The trials that are alive and wait at step 12."""
    states = [ask("ps", "-o", "stat=", file.name[5:]) for file in Path().glob("held-*")]
    return [state for state in states if state and "Z" not in state]
