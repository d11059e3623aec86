"""`ginrail status`, on real runs and on what releases stored."""

import fcntl
import json
import shutil
import signal
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest

from drills.bucket import Bucket
from drills.processes import Process
from ginrail import Diverged, Interrupted
from ginrail.base.paths import as_path
from ginrail.runs import metrics_log
from ginrail.runs.lock import Lock
from ginrail.sweeps.results import Result, Summary, write_results
from ginrail.training import Callback
from support.commands import CASES, command
from support.sandbox import with_no_route_out
from support.toys import toy_trainer

STORED = CASES.with_name("stored")


def listed(folder, kind="runs"):
    return {x["name"]: x for x in json.loads(command("status", folder, "--json").stdout)[kind]}


def brief(folder):
    (run,) = listed(folder).values()
    return run["state"], run["step"], run["steps"], run["note"]


def last_row(folder, split):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split][-1]


@pytest.fixture
def stopped(tmp_path):
    """Release 0.1's, at step 4 of 6."""
    return shutil.copytree(STORED / "1/unfinished/runs/images", tmp_path / "stopped")


def test_a_run_is_running_then_stopped_then_finished(tmp_path):
    with toy_trainer(tmp_path / "a", log_every=5).open() as run:
        run.advance(7)
        run.save()
        assert brief(tmp_path) == ("running", 7, 10, "")
        shutil.copytree(tmp_path / "a", tmp_path / ".killed")  # Its lease is fresh, and unlocked.
    assert brief(tmp_path) == brief(tmp_path / ".killed") == ("stopped", 7, 10, "")
    found, row = listed(tmp_path)["a"], last_row(tmp_path / "a", "train")
    assert found["seconds_left"] == 3 / row["steps_per_second"] and found["train"] == row
    toy_trainer(tmp_path / "a").train()
    assert brief(tmp_path) == ("finished", 10, 10, "")
    row = last_row(tmp_path / "a", "eval")
    line = command("status", tmp_path).stdout.splitlines()[1]
    assert line.split()[:3] == ["a", "finished", "10/10"]
    assert line.endswith(f"loss {row['loss']:.4f}, accuracy {row['accuracy']:.4f}")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda run: run.finish("it is enough"), ("finished", "it is enough")),
        (lambda run: fail(Diverged("It did.")), ("diverged", "")),
        (lambda run: fail(ZeroDivisionError()), ("stopped", "failed with status 2")),
        (lambda run: signal.raise_signal(signal.SIGTERM), ("stopped", "")),
    ],
)
def test_the_way_a_run_ended_shows_until_it_starts_again(toy_run, action, expected):
    ending = type("Ending", (Callback,), {"after_step": lambda _, run: action(run)})
    try:
        toy_trainer(toy_run, steps=20, callbacks=[ending()]).train(accept_changes=True)
    except (Diverged, Interrupted, ValueError):
        assert expected[0] != "finished"
    assert brief(toy_run)[::3] == expected
    with toy_trainer(toy_run, steps=30).open(accept_changes=True):
        assert listed(toy_run)["toy"]["state"] == "running"
        assert json.loads((toy_run / "run.json").read_text())["exit_status"] is None


def test_a_run_that_was_killed_in_its_last_save_is_not_finished(toy_run):
    description = json.loads((toy_run / "run.json").read_text())
    (toy_run / "run.json").write_text(json.dumps(description | {"exit_status": None}))
    assert brief(toy_run)[0] == "finished"
    shutil.rmtree(toy_run / "checkpoints/10")
    assert brief(toy_run)[0] == "stopped"


@pytest.mark.parametrize(("age", "state"), [(1, "running"), (60, "stopped")])
def test_a_run_on_another_host_goes_by_its_lease(stopped, age, state):
    (stopped / ".lock").write_text(f"process 1 on elsewhere\nabc\n{time.time() - age:.3f}")
    assert brief(stopped)[0] == state


@pytest.mark.slow
@with_no_route_out
def test_runs_in_a_bucket_are_listed_as_on_a_disk(stopped):
    bucket = Bucket()
    for name, age in [("killed", 60), ("deep/live", -600)]:
        for file in filter(Path.is_file, stopped.rglob("*")):
            bucket.put(f"runs/{name}/{file.relative_to(stopped)}", file.read_bytes())
        bucket.put(f"runs/{name}/.lock", f"process 1 on a\nb\n{time.time() - age}".encode())
    shown = Process("status", "gs://bucket/runs", "--json", env=bucket.env).ends(0).stdout
    local = listed(stopped)["stopped"]
    assert json.loads(shown)["runs"] == [
        local | {"name": name, "path": f"gs://bucket/runs/{name}", "state": state}
        for name, state in [("deep/live", "running"), ("killed", "stopped")]
    ]


def test_a_glance_at_the_lock_keeps_no_run_out(stopped, monkeypatch):
    with (stopped / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        clock = SimpleNamespace(time=time.time, sleep=lambda seconds: seconds and file.close())
        monkeypatch.setattr("ginrail.runs.lock.time", clock)
        with Lock(as_path(stopped)).held():
            assert brief(stopped)[0] == "running"


def test_what_releases_stored_is_listed_without_jax_or_numpy():
    code = "import sys; from ginrail.cli import main; main.run(['status', '--json']);"
    code += "sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    ended = subprocess.run([sys.executable, "-c", code], cwd=STORED, capture_output=True)
    assert ended.returncode == 0, ended.stderr
    runs, sweeps = json.loads(ended.stdout).values()
    folders = sorted(str(x.parent.relative_to(STORED)) for x in STORED.rglob("run.json"))
    assert [x["name"] for x in runs] == folders
    by_folder = {
        "*/sweep/*": ("finished", 4, 4),
        "1/*": ("stopped", 4, 6),
        "2/*": ("finished", 6, 6),
        "3/*/runs/*": ("stopped", 6, 6),
        "3/*/trials/002": ("stopped", 6, 9),
        "3/*/trials/*": ("stopped", 3, 9),
    }
    for run in runs:
        expected = next(x for pattern, x in by_folder.items() if fnmatch(run["name"], pattern))
        assert (run["state"], run["step"], run["steps"]) == expected
        assert run["eval"] == last_row(Path(run["path"]), "eval")
    best = [("finished", {"loss": pytest.approx(x)}) for x in (2.937952, 2.937952, 3.145425)]
    assert [(x["state"], x["eval"]) for x in sweeps] == [*best, ("stopped", {})]


def test_a_released_run_whose_last_loss_is_not_finite_has_diverged(stopped):
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "split": "train", "loss": null}\n')
    assert brief(stopped)[:2] == ("diverged", 5)
    assert " nan " in command("status", stopped).stdout


def test_an_evaluation_far_from_the_log_s_end_comes_from_the_checkpoint(stopped, monkeypatch):
    monkeypatch.setattr(metrics_log, "TAIL_BYTES", len(json.dumps(last_row(stopped, "train"))) + 9)
    found = listed(stopped)["stopped"]
    assert found["eval"] | {"split": "eval"} == last_row(stopped, "eval") and found["step"] == 4


@pytest.mark.parametrize("content", [b"", b"\xff\0" * 99, b'{"step": 5, "split": "train", "lo'])
@pytest.mark.parametrize(
    "name", ["run.json", "config.gin", "metrics.jsonl", ".lock", "checkpoints/3/record/metadata"]
)
def test_damage_hides_no_run(stopped, name, content):
    (stopped / name).write_bytes(content)
    state, step, steps, note = brief(stopped)
    if name == "run.json":
        assert state == "unreadable" and "run.json is damaged" in note
    else:
        assert (state, step, steps) == ("stopped", 3 if name == "metrics.jsonl" else 4, 6)
    assert state in command("status", stopped).stdout


def test_a_sweep_s_state_follows_its_lock_and_its_trials(tmp_path, stopped):
    def sweep(*states):
        trials = [Result(n, x, 5 - n, n, None, {}, 4, "") for n, x in enumerate(states)]
        write_results(as_path(folder), Summary(trials, "loss", "minimize", is_checked=True))
        found = listed(tmp_path, "sweeps")["sweep"]
        return found["state"], found["trials"], found["eval"]

    (folder := tmp_path / "sweep").joinpath("trials").mkdir(parents=True)
    trial = stopped.rename(folder / "trials/002")
    states = "complete", "complete", "running"
    assert sweep(*states) == ("stopped", {"complete": 2, "stopped": 1}, {"loss": 4})
    for held in (folder, trial):
        with Lock(as_path(held)).held():
            assert sweep(*states)[:2] == ("running", {"complete": 2, "running": 1})
    assert sweep("complete", "failed", "pruned")[::2] == ("finished", {"loss": 5})
    assert brief(tmp_path) == ("stopped", 4, 6, "pruned")


def test_links_are_followed_once_and_other_files_are_no_runs(tmp_path, stopped):
    (project := tmp_path / "project").mkdir()
    (project / "run.json").write_text("{}")
    assert "There is no run" in command("status", project).stdout
    (project / "runs").symlink_to(tmp_path)
    assert list(listed(project)) == ["runs/stopped"]
    assert "isn't a folder" in command("status", project / "absent", status=2).stderr
