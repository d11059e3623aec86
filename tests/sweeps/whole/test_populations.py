"""Whole sweeps by population-based training."""

import json
from pathlib import Path

import numpy as np
import pytest

from drills.bucket import Bucket
from drills.processes import losses, rows, saved_arrays, saved_bytes, saved_steps, train
from support.sandbox import with_no_route_out
from support.servers import start_slurm, until
from support.sweeps import RATE, held, on_pod, sweep, table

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
