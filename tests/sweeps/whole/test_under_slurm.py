"""Whole sweeps under a real Slurm."""

import subprocess

import psutil
import pytest

from drills.processes import losses, saved_steps
from ginrail.base import slurm
from ginrail.sweeps.workers.messages import AGAIN, Request
from ginrail.sweeps.workers.slurm import run_trial
from support.sandbox import with_no_route_out
from support.servers import ask, start_slurm
from support.sweeps import CONFIG, RATE, held, sweep, table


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
