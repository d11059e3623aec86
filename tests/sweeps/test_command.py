"""Whole sweeps of a small model, in real processes."""

import csv
import json
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from drills.bucket import Bucket
from drills.processes import (
    Process,
    free_port,
    losses,
    rows,
    saved_arrays,
    saved_bytes,
    saved_steps,
    train,
)
from ginrail.base import slurm
from ginrail.sweeps.workers.messages import AGAIN, Request
from ginrail.sweeps.workers.slurm import run_trial
from support import samples
from support.sandbox import with_no_route_out
from support.servers import ask, start_postgres, start_slurm, until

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


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    home, (x, _) = tmp_path_factory.mktemp("s"), samples.images(400)
    monkeypatch.chdir(home)
    np.savez("a.npz", x=x, y=x[:, 0, 0] // 128)
    Path("mine.py").write_text(MODULE)
    Path("my.gin").write_text(CONFIG)
    return home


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


POPULATION = f"""
{RATE}: [1e-2, 1e-3, 1e-4, 1e30]
AdamW.weight_decay: {{uniform: [0, 1]}}
MLP.dropout: {{uniform: [0, 0.5]}}
population: 3
seeds: [38]
"""
ADAMW = "--gin.Trainer.optimizer=@AdamW"


def decisions(folder):
    return [{k: x for k, x in row.items() if k not in ("value", "flops")} for row in table(folder)]


@pytest.mark.slow
def test_a_population_compiles_once_and_its_winner_is_repeated(home):
    env = {"JAX_LOG_COMPILES": 1}
    result = json.loads(sweep(POPULATION, ADAMW, "--json", env=env).ends(0).stdout)
    found, (winner,) = table(), result["ranking"][0]["trials"]
    runs = [home / "out" / row["folder"] for row in found]
    counts = [(run / "output.log").read_text().count("Finished XLA compilation") for run in runs]
    assert counts[0] > 2 and counts[1:] == [0] * 11
    assert found[1]["cause"].startswith("diverged") and found[4]["parent"] in ("0", "2")
    assert not any(map(saved_steps, runs[:9])) and saved_steps(runs[winner])[-1] == 20

    train("best", "--config=out/best.gin").ends(0)
    assert losses(home / "best") == losses(runs[winner])
    assert saved_bytes(home / "best", 20) == saved_bytes(runs[winner], 20)
    # Each step had the values of the ancestor that took it, and those weren't always the same.
    ancestors = [found[winner]]
    while parent := ancestors[0]["parent"]:
        ancestors.insert(0, found[int(parent)])
    for key, entry in [("AdamW.weight_decay", "weight_decay"), ("MLP.dropout", "MLP.dropout")]:
        logged = [row[entry] for row in rows(home / "best")]
        assert logged == [float(x[key]) for x in ancestors for _ in range(5)]
        assert len(set(logged)) > 1
    state = {k: x for k, x in saved_arrays(home / "best", 20).items() if "dropout_rate" in k}
    assert list(state.values()) == [np.float32(found[winner]["MLP.dropout"])]


@pytest.mark.slow
@pytest.mark.release
def test_a_population_that_is_killed_resized_and_moved_ends_as_an_unbroken_one(home):
    sweep(POPULATION, ADAMW).ends(0)
    # First between a decision and its adoption, and then within a trial.
    process = sweep(None, ADAMW, folder="cut")
    process.wait_until((home / "cut/trials/004/trial.gin").exists)
    process.popen.kill()
    process.ends(-9)
    (home / "hold").touch()
    process = sweep(None, ADAMW, "--workers=2", folder="cut")
    process.wait_until(lambda: len(held()) == 2)
    process.popen.kill()
    until(lambda: not held(), held, 10)
    (home / "hold").unlink()
    (home / "cut").rename("moved")
    sweep(None, ADAMW, folder="moved").ends(0)
    assert decisions("moved") == decisions("out")
    assert Path("moved/best.gin").read_text() == Path("out/best.gin").read_text()
    for last in table()[-3:]:
        moved, unbroken = (home / name / last["folder"] for name in ("moved", "out"))
        assert saved_bytes(moved, 20) == saved_bytes(unbroken, 20)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("where", ["pod", "slurm"])
@with_no_route_out
def test_a_population_ends_alike_on_a_pod_with_a_bucket_and_under_slurm(home, monkeypatch, where):
    flags = ADAMW, "--gin.STEPS=10"
    sweep(POPULATION, *flags, folder="alone").ends(0)
    if where == "slurm":
        start_slurm(home, monkeypatch)
        sweep(None, *flags, "--executor=slurm", "--workers=2").ends(0)
    else:
        bucket = Bucket()
        for host in on_pod(POPULATION, *flags, folder="gs://bucket/out", env=bucket.env):
            host.ends(0)
        for name in bucket.names():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(bucket.get(name))
    assert decisions("out") == decisions("alone") and not list(home.glob("out/trials/000/check*/*"))
    assert Path("out/best.gin").read_text() == Path("alone/best.gin").read_text()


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
@pytest.mark.parametrize(
    "folder",
    [pytest.param("out", marks=pytest.mark.release), "gs://bucket/out"],
    ids=["disk", "bucket"],
)
@with_no_route_out
def test_a_pod_that_is_killed_in_mid_trial_gives_the_values_of_one_host(home, folder):
    text, bucket = f"{RATE}: [1e-3, 3e-3, 1e-2]", Bucket()
    sweep(text, folder="alone").ends(0)
    (home / "hold001").touch()
    hosts = on_pod(text, folder=folder, env=bucket.env)
    saved = "out/trials/001/checkpoints/10/commit_success.txt"
    hosts[0].wait_until(
        lambda: len(held()) == 2 and (saved in bucket.names() or Path(saved).exists())
    )
    for host in hosts:
        host.popen.kill()
    until(lambda: not held(), held, 10)
    (home / "hold001").unlink()
    for name in [name for name in bucket.names() if name.endswith(".lock")]:
        bucket.delete(name)  # Each would lapse in 15 s.
    leader, follower = (host.ends(0) for host in on_pod(text, folder=folder, env=bucket.env))
    assert "3 complete" in leader.stdout and not follower.stdout

    for name in bucket.names():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(bucket.get(name))
    values = [[float(row["value"]) for row in table(name)] for name in ("out", "alone")]
    assert values[0] == pytest.approx(values[1], abs=1e-3) and np.ptp(values[1]) > 0.01
    starts = json.loads(Path("out/trials/001/run.json").read_text())["starts"]
    assert [(x["step"], x["devices"]["count"]) for x in starts] == [(0, 4), (10, 4)]
    assert "Resuming from step 10" in Path("out/trials/001/output.log").read_text()
    assert Path("out/best.gin").read_text() == Path("alone/best.gin").read_text()


@pytest.mark.slow
@pytest.mark.release
@with_no_route_out
def test_on_a_pod_a_crash_costs_one_trial_and_one_host_s_signal_stops_all(home):
    text = f"together:\n  Trouble.kind: [kill, null, slow]\n  {RATE}: [1e-2, 1e-2, 1e-7]\n"
    text += "early_stopping: {rule: median, startup_trials: 1}"
    (home / "hold001").touch()
    hosts = on_pod(text, "--gin.STEPS=100")
    hosts[0].wait_until(lambda: len(held()) == 2)
    hosts[1].popen.terminate()
    time.sleep(1)
    (home / "hold001").unlink()
    for host in hosts:
        host.ends(75)
    assert saved_steps(home / "out/trials/001")[-1] in (12, 13)
    for host in on_pod(text, "--gin.STEPS=100"):
        host.ends(0)
    assert [row["state"] for row in table()] == ["failed", "complete", "pruned"]
    assert table()[0]["cause"].startswith("killed by SIGKILL")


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


@pytest.mark.slow
@with_no_route_out
def test_two_sweeps_share_a_study_in_postgres_and_one_outlives_the_other(home):
    url = "--storage=postgresql://ginrail:s3cr%40t@127.0.0.1/postgres"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as server:
        start_postgres(Path(server), "s3cr@t")
        refused = sweep(
            f"{RATE}: [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]", url.replace("%40t", "-wrong")
        ).ends(2)
        assert "authentication failed" in refused.stderr
        (home / "hold").touch()
        pair = [sweep(None, url, folder=name) for name in ("a", "b")]
        pair[0].wait_until(lambda: len(held()) == 2)
        (home / "hold").unlink()
        for process in pair:
            process.ends(0)
        assert table("a") == table("b") and [row["state"] for row in table("a")] == ["complete"] * 5
        assert sorted(path.name for path in home.glob("[ab]/trials/*")) == [
            f"00{n}" for n in range(5)
        ]

        (home / "hold").touch()
        again = [sweep(None, url, "--study=again", "--trials=2") for _ in range(2)]
        again[0].wait_until(
            lambda: len(held()) == 2 and all(saved_steps(x) for x in home.glob("out/trials/*"))
        )
        again[0].popen.kill()
        until(lambda: len(held()) < 2, held, 10)
        (home / "hold").unlink()
        again[1].ends(0)
        assert [row["state"] for row in table()] == ["complete"] * 2
    said = [(p.stdout + p.stderr).encode() for p in (refused, *pair, *again)]
    written = [file.read_bytes() for file in home.rglob("*") if file.is_file()]
    assert not any(b"s3cr" in content for content in said + written)


def test_a_slurm_job_ends_when_its_sweep_s_lease_lapses(home, monkeypatch):
    monkeypatch.setattr(slurm, "LEASE_SECONDS", 1)
    (home / "lease").write_text("owner 1")
    (home / "trial.gin").write_text(f"{CONFIG}STEPS = 1000000")
    before = psutil.Process().children()
    assert run_trial(Request(str(home)), slurm.Lease(home / "lease", "owner")) == AGAIN
    assert psutil.Process().children() == before


@pytest.mark.slow
@with_no_route_out
def test_slurm_runs_the_trials_again_after_a_preemption_and_a_killed_sweep(home, monkeypatch):
    start_slurm(home, monkeypatch)
    (home / "hold").touch()
    flags, trial = ["--executor=slurm"], home / "out/trials/000"
    first = sweep(f"{RATE}: [1e-3, 1e-2]\nslurm: {{partition: main, time: 10}}", *flags)
    first.wait_until(lambda: held() and 10 in saved_steps(trial))
    subprocess.run(["scancel", "--signal=KILL", (trial / "slurm_job").read_text()], check=True)
    first.wait_until(lambda: "Resuming" in (trial / "output.log").read_text() and held())
    first.popen.kill()
    second = sweep(None, *flags, "--workers=2")
    second.wait_until(lambda: (trial / "output.log").read_text().count("Resuming") == 2)
    (home / "hold").unlink()
    second.ends(0)
    assert [row["state"] for row in table()] == ["complete"] * 2 and not ask("squeue", "-h")
    assert [step for step, _ in losses(trial)] == list(range(1, 21))


@pytest.mark.slow
@pytest.mark.release
@with_no_route_out
def test_the_tasks_of_a_slurm_trial_join(home, monkeypatch):
    start_slurm(home, monkeypatch)
    sweep(f"{RATE}: [1e-2]\nslurm: {{ntasks_per_node: 2}}", "--executor=slurm").ends(0)
    assert "on 2 hosts" in (home / "out/trials/000/output.log").read_text()


@pytest.mark.slow
@with_no_route_out
def test_a_trial_saves_at_slurm_s_time_limit_and_is_submitted_again(home, monkeypatch):
    start_slurm(home, monkeypatch)
    assert "no %" in sweep("Trouble.kind: [wait]", "--executor=slurm", folder="%j").ends(2).stderr
    flags = "--executor=slurm", "--gin.STEPS=500", "--gin.Trainer.checkpoint_every=500"
    trial = home / "lr[0.01] a*b/trials/000"
    # Slurm looks at its limits every 30 s, so a job is warned after 60 to 90 s: 450 slow steps
    # at most. With a limit of one minute, the warning could come after 15 s.
    process = sweep("Trouble.kind: [wait]\nslurm: {time: 2}", *flags, folder="lr[0.01] a*b")
    process.wait_until(
        lambda: saved_steps(trial) and "signal" in (trial / "output.log").read_text()
    )
    saved = saved_steps(trial)[-1]
    (home / "hurry").touch()
    process.ends(0)
    assert f"Resuming from step {saved}," in (trial / "output.log").read_text()
    assert [step for step, _ in losses(trial)] == list(range(1, 501))
    # The warning before the limit ended the first job, and not the limit itself.
    assert ask("squeue", "-h", "-t", "all", "-o", "%T").split() == ["COMPLETED"] * 2
