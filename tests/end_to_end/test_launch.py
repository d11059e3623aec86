import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from drills.processes import PACED, losses, saved_steps, train, trainer
from ginrail.cli import arguments
from support.commands import MICRO
from support.sandbox import with_no_route_out
from support.servers import ask, start_slurm, until

LAUNCH = Path(__file__).parents[2] / "scripts/launch"

# Stands in for gcloud, with one worker in this folder. `plan` has the states that requests go
# through, one for each look, and `runs` what befalls each run.
GCLOUD = r"""#!/bin/bash
echo "$*" >>calls
next() { head -n 1 "$1"; sed -i 1d "$1"; }
for flag; do [[ $flag == --command=* ]] && remote=${flag#--command=}; done
case "$3 $4 $*" in
  "tpu-vm describe"*) cat state ;;
  "tpu-vm create"*) exit 1 ;;
  "queued-resources create"*) [[ ! -e request ]] && echo WAITING_FOR_RESOURCES >request ;;
  "queued-resources delete"*) rm -f state request ;;
  *state.state*)
    [[ $(cat request) =~ WAITING|PROVISIONING ]] && next plan >request
    [[ $(cat request) == ACTIVE ]] && echo READY >state
    cut -d : -f 1 request ;;
  *error.code*) cut -d : -f 2 request ;;
  *"tar -xf"*) ;;
  "tpu-vm scp"*) cp "$5" "${6#*:}" ;;
  *"run train"* | *"run ginrail"*)
    case $(next runs) in
      preempted) rm state; echo SUSPENDED >request ;;
      dropped)
        touch ginrail/hang
        bash -c "$remote" >/dev/null 2>&1 &
        until [[ -s ginrail/leftover && -s ginrail/pid ]]; do sleep 0.05; done ;;
      *) env -i PATH="$PATH" bash -c "$remote" ;;
    esac ;;
  "tpu-vm ssh"*) bash -c "$remote" ;;
esac
"""
# As a trainer that has replaced itself, it doesn't have the name `train`.
RUN = """#!/bin/bash
if [[ -e hang ]]; then rm hang; echo $$ >leftover; exec sleep 30; fi
if [[ -e leftover ]] && kill -0 "$(cat leftover)"; then exit 3; fi
printf '%s\\n' "$@" >arguments
printenv -0 >environment
"""
GPUS_OF_TASK = """
import os, pathlib
from ginrail.parallel import cloud
from ginrail.parallel.gpus import slurm_task_gpus, visible_gpus
cloud.DEVICE_FILES = pathlib.Path(os.environ["SLURM_CONF"]).parent
seen = visible_gpus(os.environ)
os.write(1, f"{[int(seen[place]) for place in slurm_task_gpus(os.environ)]}\\n".encode())
"""


@pytest.mark.slow
@with_no_route_out
def test_a_slurm_job_joins_its_tasks_and_queues_again_after_a_signal(tmp_path_factory, monkeypatch):
    tmp_path = tmp_path_factory.mktemp("s")
    start_slurm(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    flags = [PACED, MICRO[1], *trainer(steps=20, checkpoint_every=20, eval_every=20)]
    flags += trainer(keep_checkpoints=2)
    (log := tmp_path / "job.log").touch()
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


@pytest.mark.slow
@with_no_route_out
def test_each_slurm_task_takes_the_gpus_that_it_was_given(tmp_path_factory, monkeypatch):
    start_slurm(tmp_path_factory.mktemp("s"), monkeypatch)
    monkeypatch.delenv("JAX_PLATFORMS")
    for request, expected in {
        "--ntasks=1 --gpus-per-node=4": [[0, 1, 2, 3]],
        "--ntasks=2 --gpus-per-node=4": [[0, 1], [2, 3]],
        "--ntasks=2 --gres=gpu:2": [[0], [1]],
        "--ntasks=2 --gpus-per-task=1": [[0], [1]],
        "--ntasks=2 --gpus-per-task=2": [[0, 1], [2, 3]],
        "--ntasks=2 --gpus-per-task=2 --gpu-bind=none": [[0, 1], [2, 3]],
        "--ntasks=2 --gpus-per-node=4 --gpu-bind=mask_gpu:0x3,0xC": [[0, 1], [2, 3]],
    }.items():
        lines = ask("srun", *request.split(), sys.executable, "-c", GPUS_OF_TASK).splitlines()
        assert sorted(map(json.loads, lines)) == expected, request


@pytest.mark.slow
@with_no_route_out
def test_a_slurm_task_gets_its_node_s_cores_and_the_user_s_keys(tmp_path_factory, monkeypatch):
    start_slurm(home := tmp_path_factory.mktemp("s"), monkeypatch)
    (home / "train").write_text('#!/bin/sh\necho "$SLURM_CPUS_ON_NODE $HF_TOKEN"\n')
    (home / "train").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_TOKEN", "key")
    part = ["--exclusive=user", "--cpus-per-task=1", "--mem=1M"]
    for cores, request in {2: [], 1: part}.items():
        log = home / f"{cores}.log"
        ask("sbatch", f"--output={log}", "--gpus-per-node=4", *request, LAUNCH / "slurm.sbatch")
        until(lambda: "PENDING" not in (x := ask("squeue", "-o%T")) and "RUNNING" not in x, str, 30)
        assert log.read_text() == f"{cores} key\n"


def launch(home, plan, runs, kind="v5litepod-16", first=(), **variables):
    (home / "ginrail/scripts").mkdir(parents=True)
    for name, script in {
        "gcloud": GCLOUD,
        "git": "#!/bin/sh\n",
        "ginrail/scripts/run": RUN,
    }.items():
        (home / name).write_text(script)
        (home / name).chmod(0o755)
    for name, lines in {"plan": plan, "runs": runs, "calls": []}.items():
        (home / name).write_text("".join(f"{line}\n" for line in lines))
    environment = {"PATH": f"{home}:/usr/bin:/bin", "TPU": "t", "ZONE": "z", "PAUSE": "0"}
    environment |= {"TYPE": kind, "HOME": str(home), **variables}
    command = ["bash", "-x", LAUNCH / "tpu_vm.sh", *first, "--output_dir=gs://b/r", "--data=a b"]
    with (home / "log").open("w") as log:
        ended = subprocess.run(command, env=environment, cwd=home, timeout=100, stderr=log)
    return ended.returncode, (home / "calls").read_text()


def test_the_tpu_script_waits_for_capacity_and_queues_again_after_a_preemption(tmp_path):
    plan = [*["WAITING_FOR_RESOURCES"] * 4, *["FAILED:8"] * 3, "PROVISIONING", *["ACTIVE"] * 4]
    status, calls = launch(tmp_path, plan, [*["preempted"] * 3, "finished"])
    assert [calls.count(f"queued-resources {verb} ") for verb in ("create", "delete")] == [7, 6]
    assert status == 0 and "--runtime-version=v2-alpha-tpuv5-lite --spot" in calls
    arguments = (tmp_path / "ginrail/arguments").read_text().splitlines()
    assert arguments == ["train", "--output_dir=gs://b/r", "--data=a b"]


def test_the_tpu_script_launches_a_sweep(tmp_path):
    assert launch(tmp_path, ["ACTIVE"] * 2, ["preempted", "finished"], first=["sweep"])[0] == 0
    arguments = (tmp_path / "ginrail/arguments").read_text().splitlines()
    assert arguments == ["ginrail", "sweep", "--output_dir=gs://b/r", "--data=a b"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "sweep"])
def test_the_jobset_fits_its_schema_and_its_command_takes_its_flags(name):
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    text = (LAUNCH / "jobset.yaml").read_text()
    if name == "sweep":
        text = text.replace("- train", "").replace("# - ", "- ")
    manifest = yaml.safe_load(text)
    # The models are generated from JobSet's OpenAPI schema. They drop a field that it lacks.
    assert JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    first, *flags = pod["containers"][0]["args"]
    command = importlib.import_module(f"ginrail.cli.{name}")
    assert first == name and arguments.parse(command.FLAGS, flags, command.USAGE)[0].output_dir


def test_the_tpu_script_passes_on_keys_and_extras_and_shows_no_secret(tmp_path):
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").write_text("hf_secret\n")
    hosts = {"other.org": "not", "api.wandb.ai": "wandb_secret", "third.org": "these"}
    logins = (f"machine {host}\n  login user\n  password {key}\n" for host, key in hosts.items())
    (tmp_path / ".netrc").write_text("".join(logins))
    passed = {
        "WANDB_NOTES": "a secret's $key\n",
        "LIBTPU_INIT_ARGS": "--a=1 --b",
        "MINE": "secret",
    }
    others = {"PASS_ON": "MINE UNSET", "GINRAIL_EXTRAS": "wandb", "JAX_PLATFORMS": "cpu"}
    (tmp_path / "tmp").mkdir()
    others |= {"WANDB_DIR": "/here", "TMPDIR": str(tmp_path / "tmp")}
    status, calls = launch(tmp_path, ["ACTIVE"], ["finished"], **passed, **others)

    lines = (tmp_path / "ginrail/environment").read_text().split("\0")[:-1]
    seen = dict(line.split("=", 1) for line in lines)
    passed |= {
        "HF_TOKEN": "hf_secret",
        "WANDB_API_KEY": "wandb_secret",
        "GINRAIL_EXTRAS": "tpu,wandb",
    }
    assert status == 0 and {k: x for k, x in seen.items() if k in passed | others} == passed
    assert "secret" not in calls + (tmp_path / "log").read_text().replace(str(tmp_path), "")
    assert (tmp_path / "ginrail.env").stat().st_mode & 0o077 == 0
    assert not list((tmp_path / "tmp").iterdir())


def test_the_tpu_script_clears_a_trainer_that_outlived_its_connection(tmp_path):
    status, calls = launch(tmp_path, ["ACTIVE"], ["dropped", "finished"])
    assert status == 0 and calls.count("run train") == 2


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [("v6e-16", "v2-alpha-tpuv6e"), ("v5p-32", "v2-alpha-tpuv5"), ("v4-8", "tpu-ubuntu2204-base")],
)
def test_the_tpu_script_picks_the_runtime_and_gives_up_on_a_wrong_request(tmp_path, kind, runtime):
    status, calls = launch(tmp_path, ["FAILED:3"] * 3, [], kind)
    assert status == 1 and calls.count(f"--runtime-version={runtime} ") == 3


def test_the_tpu_script_guesses_no_runtime(tmp_path):
    assert launch(tmp_path, [], [], "v9-8") == (2, "")
