"""Whole sweeps on two hosts."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from drills.bucket import Bucket
from drills.processes import saved_steps
from support.sandbox import with_no_route_out
from support.servers import until
from support.sweeps import RATE, held, on_pod, sweep, table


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
