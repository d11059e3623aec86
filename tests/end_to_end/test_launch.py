import subprocess
from pathlib import Path

import pytest

from drills.processes import FAULTY, losses, saved_steps, train, trainer
from support.sandbox import with_no_route_out
from support.servers import ask, start_slurm, until

LAUNCH = Path(__file__).parents[2] / "scripts/launch"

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


@pytest.mark.slow
@with_no_route_out
def test_a_slurm_job_joins_its_tasks_and_queues_again_after_a_signal(tmp_path_factory, monkeypatch):
    tmp_path = tmp_path_factory.mktemp("s")
    start_slurm(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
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
