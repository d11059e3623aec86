import getpass
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from drills.processes import FAULTY, losses, saved_steps, train, trainer
from support.sandbox import require, with_no_route_out

LAUNCH = Path(__file__).parents[2] / "scripts/launch"

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=main Nodes=localhost Default=YES State=UP
"""

# Stands in for gcloud: the slice is preempted in the first run, and the second run finishes.
GCLOUD = """#!/bin/sh
echo "$*" >>calls
case "$4 $*" in
  describe*) cat state ;;
  create*) echo READY >state ;;
  delete*) rm state ;;
  *"run train"*) if [ -e ran ]; then echo 0 >status; else touch ran; echo PREEMPTED >state; fi ;;
  *"cat ginrail/status"*) cat status ;;
esac
"""


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.5)


@pytest.mark.slow
@with_no_route_out
def test_a_slurm_job_joins_its_tasks_and_queues_again_after_a_signal(tmp_path_factory, monkeypatch):
    tmp_path = tmp_path_factory.mktemp("s")  # A socket's path must be short.
    require("munged", "slurmctld", "slurmd", "sbatch")
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(home=tmp_path, **names))
    (tmp_path / "key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=1")
    monkeypatch.chdir(tmp_path)

    def ask(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout

    munge = [f"--{name}-file={tmp_path / name}" for name in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={tmp_path}/munge.socket", *munge], check=True)
    subprocess.Popen(["slurmctld", "-D"])
    subprocess.Popen(["slurmd", "-D", "-N", "localhost"])
    until(lambda: "idle" in ask("sinfo"), lambda: "Slurm didn't start.", 60)

    flags, log = [FAULTY, *trainer(steps=20)], tmp_path / "job.log"
    log.touch()
    monkeypatch.setenv("FAULT", "sleep8@7")
    job = ["--ntasks=2", f"--output={log}", LAUNCH / "slurm.sbatch", *flags, "--output_dir=run"]
    job = ask("sbatch", "--parsable", *job).strip()
    until(lambda: "Fault at" in log.read_text(), log.read_text)
    ask("scancel", "--signal=TERM", f"{job}.0")
    until(lambda: "JobState=COMPLETED" in ask("scontrol", "show", "job", job), log.read_text)

    assert "Restarts=1" in ask("scontrol", "show", "job", job)
    assert "on 2 hosts" in log.read_text() and "Resuming from step 8" in log.read_text()
    assert saved_steps(tmp_path / "run") == [8, 20]
    train("alone", *flags, env={"FAULT": ""}).ends(0)
    expected = [(step, pytest.approx(loss, abs=1e-3)) for step, loss in losses(tmp_path / "alone")]
    assert losses(tmp_path / "run") == expected


def test_the_tpu_script_makes_a_preempted_slice_again(tmp_path):
    for name, script in {"gcloud": GCLOUD, "git": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TPU": "t", "ZONE": "z", "PAUSE": "0"}
    command = [LAUNCH / "tpu_vm.sh", "--output_dir=gs://b/r", "--data=a b"]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    calls = (tmp_path / "calls").read_text()
    assert [calls.count(f"tpu-vm {verb} ") for verb in ("create", "delete")] == [2, 1]
    assert calls.count("train '--output_dir=gs://b/r' '--data=a b';") == 2
