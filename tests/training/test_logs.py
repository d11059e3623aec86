"""metrics.jsonl across a resume, and what trackers are told of a run's end."""

import json
import math
import os
import re
import signal
import tracemalloc
from pathlib import Path

import pytest

from ginrail import Diverged, Interrupted
from ginrail.runs import metrics_log
from ginrail.runs.folder import RunFolder
from ginrail.runs.metrics_log import rows_from_end, rows_in
from ginrail.runs.record import Record
from ginrail.sweeps.watching import Watch
from ginrail.training import Callback
from ginrail.training.trackers.files import JsonLines
from support.toys import toy_trainer


def lines(steps, split="train"):
    return "".join(f'{{"step": {step}, "split": "{split}", "loss": 0.5}}\n' for step in steps)


def resume(folder, step, evaluated=None):
    record = Record(step=step, last_evaluation=evaluated and {"step": evaluated})
    log = JsonLines(RunFolder(folder), record)
    log.start(str(folder), step)
    log.write({"step": step + 1, "split": "train", "loss": 0.5})
    log.close()


def bytes_moved():
    return sum(map(int, re.findall(r"[rw]char: (\d+)", Path("/proc/thread-self/io").read_text())))


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's counts")
def test_a_resume_touches_only_the_end_of_a_long_log(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text(lines(range(1, 100_000)))
    resume(tmp_path, 99_900)  # With its imports.
    before = bytes_moved()
    resume(tmp_path, 99_500)
    assert bytes_moved() - before < 100_000 < log.stat().st_size / 40
    assert log.read_text() == lines(range(1, 99_502))


def test_a_log_that_is_linked_elsewhere_is_copied_in_pieces_and_left_alone(tmp_path):
    (backup := tmp_path / "backup").write_text(whole := lines(range(1, 100_000)))
    for link in (os.link, os.symlink):
        link(backup, log := tmp_path / "metrics.jsonl")
        tracemalloc.start()
        resume(tmp_path, 99_990)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < len(whole) / 4 and backup.read_text() == whole
        assert log.read_text() == lines(range(1, 99_992))
        log.unlink()


@pytest.mark.parametrize("ending", ["", lines([4, 5]), '{"step": 4, "spl', "\0" * 50_000, None])
@pytest.mark.parametrize("is_evaluated", [False, True])
def test_rows_after_the_checkpoint_are_dropped_however_the_log_ends(tmp_path, ending, is_evaluated):
    trained, evaluated, tested = lines([1, 2, 3]), lines([3], "eval"), lines([3], "test")
    whole = trained + evaluated + tested
    (log := tmp_path / "metrics.jsonl").write_text(whole[:-1] if ending is None else whole + ending)
    resume(tmp_path, 3, evaluated=3 if is_evaluated else None)
    assert log.read_text() == trained + evaluated * is_evaluated + tested + lines([4])


@pytest.mark.parametrize("block", [1, 7, 42, 43, 1000])
def test_rows_from_the_end_are_all_the_rows(tmp_path, monkeypatch, block):
    monkeypatch.setattr(metrics_log, "BLOCK_BYTES", block)
    content = f"{lines(range(5))}\n[1]\n{lines(range(5, 12))}{{".encode()
    (tmp_path / "log").write_bytes(content)
    with (tmp_path / "log").open("rb") as log:
        found = list(rows_from_end(log))[::-1]
    assert [row for _, row in found] == rows_in(content)
    assert all(content[at:].startswith(json.dumps(row).encode()) for at, row in found)


def test_a_sweep_misses_no_evaluation_of_a_log_that_was_cut_and_has_grown_again(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text(lines(range(1, 6)))
    watch = Watch(tmp_path, type("Space", (), {"metric": "loss"}), 9)
    assert watch.new_evaluations() == [] and watch.step == 5
    resume(tmp_path, 2)
    with log.open("a") as file:
        file.write(lines([3], "eval") + lines(range(4, 9)))
    assert watch.new_evaluations() == [(3, 0.5)] and watch.step == 8


def diverge(run):
    raise Diverged("It did.")


def spoil_last_evaluation(run):
    if run.is_due(1000):
        run.loop.record.last_evaluation["loss"] = math.nan


@pytest.mark.parametrize(
    ("hook", "action", "error", "status"),
    [
        ("after_step", lambda run: None, (), 0),
        ("after_step", diverge, Diverged, 3),
        ("after_step", lambda run: signal.raise_signal(signal.SIGTERM), Interrupted, 75),
        ("before_save", spoil_last_evaluation, Diverged, 3),
    ],
)
def test_a_tracker_is_told_the_exit_status(tmp_path, hook, action, error, status):
    told = []
    methods = {"write": lambda *_: None, "set_exit_status": lambda _, x: told.append(x)}
    callback = type("Acting", (Callback,), {hook: lambda _, run: action(run)})()
    trackers = [type("Noting", (), methods)()]
    try:
        toy_trainer(tmp_path, steps=1, trackers=trackers, callbacks=[callback]).train()
    except error as stop:
        assert stop.exit_status == status
    assert told == [status]


def test_a_signal_after_the_last_step_stops_a_script_s_next_run(tmp_path):
    class Late(Callback):
        def before_save(self, run):
            signal.raise_signal(signal.SIGTERM)

    assert toy_trainer(tmp_path / "first", steps=1, callbacks=[Late()]).train()["step"] == 1
    with pytest.raises(Interrupted, match="before any step"):
        toy_trainer(tmp_path / "second", steps=1).train()
    assert toy_trainer(tmp_path / "second", steps=1).train()["step"] == 1
