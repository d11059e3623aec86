"""What a sweep asks of Slurm, with stand-ins for its commands."""

import itertools
import subprocess
from types import SimpleNamespace

import pytest

from ginrail.base import slurm
from ginrail.sweeps.search.reading import read_space
from ginrail.sweeps.workers import slurm as trials
from ginrail.sweeps.workers.messages import AGAIN, End, Request, blamed
from ginrail.sweeps.workers.slurm import SlurmExecutor


def test_one_squeue_serves_all_trials(tmp_path, monkeypatch):
    clock, asked, numbers = SimpleNamespace(now=0), [], itertools.count(1)
    answer = SimpleNamespace(returncode=0, stdout="1 RUNNING\n2 FAILED\n4 PENDING\n", stderr="")
    task = SimpleNamespace(paths=SimpleNamespace(result_pickle=tmp_path / "absent"))
    monkeypatch.setattr(slurm.shutil, "which", str)
    monkeypatch.setattr(slurm, "time", SimpleNamespace(monotonic=lambda: clock.now, time=float))
    monkeypatch.setattr(subprocess, "run", lambda x, **_: asked.append(x[-1]) or answer)
    monkeypatch.setattr(
        slurm.submitit.SlurmExecutor,
        "submit",
        lambda *_: SimpleNamespace(job_id=str(next(numbers)), num_tasks=1, task=lambda _: task),
    )
    executor, jobs = SlurmExecutor(tmp_path, {"cpus_per_task": 1}), []
    for worker in range(4):
        (folder := tmp_path / str(worker)).mkdir()
        jobs.append(executor.start(Request(str(folder)), worker))
    assert [job.end() for job in jobs] == [None] * 4 and not asked

    clock.now += slurm.POLL_SECONDS
    failed = End(1, "Slurm job 2 ended as FAILED.")
    assert [job.end() for job in jobs] == [None, failed, AGAIN, None]  # Slurm has forgotten job 3.
    clock.now += slurm.POLL_SECONDS
    vars(answer).update(returncode=1, stdout="", stderr="Unable to contact slurm controller")
    assert [jobs[0].end(), jobs[3].end()] == [None, None]
    assert asked == ["1,2,3,4", "1,4"]


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ({}, 4),
        ({"gres": "gpu:a100:2"}, 8),
        ({"gpus_per_node": 8, "nodes": 2}, 24),
        ({"gpus_per_node": 4, "ntasks_per_node": 2}, 8),
        ({"cpus_per_task": 1}, 1),
        ({"additional_parameters": {"cpus-per-gpu": 2}}, None),
    ],
)
def test_a_trial_asks_for_cores_unless_the_file_does(monkeypatch, options, cores):
    monkeypatch.setattr(slurm.shutil, "which", str)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="64\n24\n"))
    assert trials._with_cores(options).get("cpus_per_task") == cores


@pytest.mark.parametrize(
    ("limit", "warning"),
    [("240", 120), ("2", 30), ("4:00:00", 120), ("4:00", 60), ("00:02:20", 35), ("1-12", 120)],
)
def test_a_time_limit_reaches_slurm_as_written(tmp_path, monkeypatch, limit, warning):
    monkeypatch.setattr(slurm.shutil, "which", str)
    (file := tmp_path / "s.yaml").write_text(f"A: [1]\nslurm: {{cpus_per_task: 1, time: {limit}}}")
    given = SlurmExecutor(tmp_path, read_space(str(file)).slurm)._executor.parameters
    assert (str(given["time"]), given["signal_delay_s"]) == (limit, warning)


def test_the_host_that_failed_first_gives_the_cause_and_a_lost_one_blames_no_trial():
    echo, own = End(1, "Gloo", is_echo=True), End.of_death(-9, b"")
    assert blamed([echo, own, End.of_death(-6, b"")]) == own
    assert blamed([echo, echo]) == blamed([own, None]) == blamed([echo, AGAIN]) == AGAIN
