"""Whole sweeps on one machine."""

import json
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from drills.processes import losses, rows, saved_steps, train
from support.servers import until
from support.sweeps import RATE, held, sweep, table


@pytest.mark.slow
def test_a_grid_compiles_once_and_its_best_config_trains_as_it_is(home):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": home / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    sweep(f"{RATE}: [1e-5, 1e-2]\nseeds: [1, 2]", "--trials=1", env=cache).ends(0)
    programs = sorted((home / "cache").iterdir())
    result = json.loads(sweep(None, "--workers=2", "--json", env=cache).ends(0).stdout)
    assert sorted((home / "cache").iterdir()) == programs and len(programs) > 2
    values = [float(row["value"]) for row in table()]
    assert values == [losses(home / "out" / row["folder"], "eval")[-1][1] for row in table()]
    assert len(set(values)) == 4 and result["loss"] == pytest.approx(np.mean(values[2:]))
    *_, last = train("best", "--config=out/best.gin").ends(0).stdout.splitlines()
    assert json.loads(last)["loss"] == pytest.approx(values[2])
    assert "1e-05 | 0.01 -> 0.1" in sweep(f"{RATE}: [0.1]\nseeds: [1, 2]").ends(2).stderr


@pytest.mark.slow
def test_a_worker_takes_trial_after_trial_and_none_meets_what_another_left(home):
    kinds = "environment", "null", "config", "patch", "other"
    text = f"together:\n  Trouble.kind: [{', '.join(kinds)}]\n  MLP.dropout: [.1, .3, .1, .3, .3]\n"
    sweep(f"{text}  AdamW.weight_decay: [0, 1, 0, 1, 1]", "--gin.Trainer.optimizer=@AdamW").ends(0)
    logs = [Path("out", row["folder"], "output.log").read_text() for row in table()]
    a, b, c, d, e = (re.findall(r"Worker (\d+) None", log) for log in logs)
    # The last one failed for what it met, and so was given to a new worker.
    assert a == b == c != d == e[:1] and len(set(e)) == 2
    assert "Compiling the training" not in logs[1] and "jax_threefry_partitionable" in logs[2]
    assert [row["state"] for row in table()] == ["complete"] * 5
    # Trial 3 was a new worker's first. Another test compares such a one with `train`.
    warm, first, retried = (losses(home / f"out/trials/00{n}") for n in (1, 3, 4))
    assert warm == first == retried != losses(home / "out/trials/000")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_stopped_sweep_leaves_no_orphan_and_goes_on_from_its_checkpoints(home, how):
    sweep(f"{RATE}: [1e-3, 3e-3, 1e-2, 3e-2]", "--trials=1").ends(0)
    finished = (home / "out/trials/000/run.json").read_text()
    (home / "hold").touch()
    process = sweep(None, "--workers=2")
    process.wait_until(
        lambda: (
            len(held()) == 2 and all(10 in saved_steps(home / f"out/trials/00{n}") for n in (1, 2))
        )
    )
    assert "is in use" in sweep(None).ends(2).stderr
    process.popen.send_signal(how)
    if how == signal.SIGKILL:
        until(lambda: not held(), held, 10)
    else:  # The steps that are left take less time than the sweep needs to pass a signal on.
        time.sleep(2)
    (home / "hold").unlink()
    process.ends(75, -9)
    sweep(None, "--workers=2").ends(0)
    assert [(row[RATE], row["state"]) for row in table()] == [
        (rate, "complete") for rate in ("0.001", "0.003", "0.01", "0.03")
    ]
    assert (home / "out/trials/000/run.json").read_text() == finished
    assert "Resuming from step" in (home / "out/trials/001/output.log").read_text()
    train("whole", "--config=my.gin", f"--gin.{RATE}=3e-3").ends(0)
    assert losses(home / "out/trials/001") == losses(home / "whole")


@pytest.mark.slow
def test_a_failure_is_recorded_with_its_cause_and_all_failing_is_an_error():
    with Path("my.gin").open("a") as config:
        print("Trainer.schedule = [@MultifactorSchedule(), @allocating]", file=config)
    text = f"together:\n  allocating.size: [-1, {2**60}, 0, 0, 0]\n"
    text += f"  Trouble.kind: [null, null, kill, null, null]\n  {RATE}: [0, 0, 0, 1e30, 0]"
    assert "No setting completed" in sweep(text, "--workers=2", "--trials=4").ends(1).stderr
    sweep(None).ends(0)
    causes = ["ValueError: negative count", "out of memory", "killed by SIGKILL", "diverged"]
    assert [row["state"] for row in table()] == ["failed"] * 4 + ["complete"]
    assert all(row["cause"].startswith(x) for row, x in zip(table(), causes, strict=False)), table()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["{rule: median, startup_trials: 1}", "successive_halving"])
def test_a_poor_trial_is_stopped_early(home, rule):
    text = f"{RATE}: [1e-2, 1e-7]\nTrouble.kind: slow\nearly_stopping: {rule}"
    sweep(text, "--gin.STEPS=200").ends(0)
    assert [row["state"] for row in table()] == ["complete", "pruned"]
    assert rows(home / "out/trials/001")[-1]["step"] == int(table()[1]["steps"]) < 200
    assert saved_steps(home / "out/trials/001")[-1] == int(table()[1]["steps"])


@pytest.mark.slow
def test_a_trial_that_stops_itself_is_ranked_by_a_named_evaluation_set(home):
    with Path("my.gin").open("a") as config:
        print("Trainer.eval_sets = {'again': @Images()}", file=config)
        print("Trainer.callbacks = [@EarlyStopping()]\nEarlyStopping.patience = 1", file=config)
    result = json.loads(sweep(f"{RATE}: [0]\nmetric: again/loss", "--json").ends(0).stdout)
    best = min(row["again/loss"] for row in rows(home / "out/trials/000", "eval"))
    assert (result["steps"], result["again/loss"]) == (10, best)


@pytest.mark.slow
def test_an_edit_that_changes_what_trials_compute_stops_the_sweep(home):
    layer = "import gin, jax\nfrom ginrail.layers import Dense\n@gin.configurable\ndef net(x):\n"
    layer += "    return Dense(2)(jax.nn.relu(x.reshape(len(x), -1)))\n"
    Path("nets.py").write_text(layer)
    Path("my.gin").write_text(
        "import nets\nTrainer.model = @net\nTrainer.data = @Images()\nImages.path = 'a.npz'\n"
        "Trainer.steps = 2\n"
    )
    sweep("Adam.learning_rate: [0.1, 0.2, 0.3]", "--trials=1").ends(0)
    Path("nets.py").write_text(layer.replace("relu", "sigmoid"))
    assert "your edit of nets.py changes the model" in sweep(None).ends(2).stderr
    Path("nets.py").write_text(f"# A comment.\n{layer}")
    process = sweep(None)
    process.wait_until((home / "out/trials/001/run.json").exists)
    Path("nets.py").write_text(layer.replace("relu", "sigmoid"))
    assert "Since the sweep began, your edit" in process.ends(2).stderr
    assert [row["state"] for row in table()] == ["complete", "complete", "running"]
    assert (home / "out/trials/002-other-code").exists()
