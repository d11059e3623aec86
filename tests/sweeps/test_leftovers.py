"""What a worker finds that a trial has left in it."""

import gc
import importlib
import os
import sys
import threading
from pathlib import Path

import gin
import jax
import numpy as np
import pytest

from ginrail.sweeps.workers import leftovers
from ginrail.sweeps.workers.leftovers import Baseline

MODULE = """
import dataclasses, logging, threading
import gin, jax, numpy as np

rng, kept, lock, log = np.random.default_rng(0), [], threading.Lock(), logging.getLogger("mine")

@jax.jit
def double(x):
    return 2 * x

def remember(x, seen=[]):
    seen.append(x)

@gin.configurable("Leftover")
@dataclasses.dataclass
class Counter:
    count = 0
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "left.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    # The tests count as the user's modules too, and collecting all of pytest's objects is slow.
    monkeypatch.setattr(leftovers.computation, "code_in_use", leftovers.computation.code_digests)
    gc.freeze()
    with gin.config.interactive_mode():
        yield importlib.import_module("left")
    del sys.modules["left"]
    gc.unfreeze()


def test_a_change_anywhere_in_the_user_s_globals_is_found(mine):
    baseline = Baseline(["left"])
    mine.double(1), mine.Counter(), mine.log.debug("Use is no change.")
    assert baseline.leftover() == "" and not baseline.is_edited
    for change in [
        mine.rng.random,
        lambda: mine.kept.append(1),
        lambda: mine.remember(1),
        lambda: setattr(mine.Counter, "count", 1),
        lambda: setattr(mine, "new", None),
    ]:
        baseline = Baseline(["left"])
        change()
        assert baseline.leftover() == "changed the globals of left"
    Path(mine.__file__).write_text("")
    assert baseline.is_edited


def test_threads_and_memory_are_found(mine, monkeypatch):
    baseline, over = Baseline([]), threading.Event()
    (thread := threading.Thread(target=over.wait, name="mine")).start()
    found = baseline.leftover()
    over.set()
    thread.join()
    assert found == "left the thread mine running" and baseline.leftover() == ""
    monkeypatch.setattr(leftovers, "HOST_BYTES", 2**26)
    for allocate in (lambda: jax.device_put(np.ones(2**25, np.int8)), lambda: b"x" * 2**27):
        kept = allocate()
        assert "MiB in use" in baseline.leftover()
        del kept


def test_the_environment_the_folder_and_random_numbers_are_put_back(mine, tmp_path):
    baseline, folder = Baseline([]), Path.cwd()
    assert not baseline.restore()
    first = np.random.random()
    os.environ["LEFT"] = "behind"
    os.chdir(tmp_path)
    assert baseline.restore() and not baseline.restore()
    assert (np.random.random(), os.environ.get("LEFT"), Path.cwd()) == (first, None, folder)
