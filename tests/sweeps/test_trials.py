"""What makes a trial count, and what a sweep may touch. A stand-in writes each trial's files."""

import csv
import itertools
import json
import os
import shlex
import shutil
import signal
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ginrail.base import signals
from ginrail.base.errors import Interrupted
from ginrail.config.loading import load
from ginrail.data import Text
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import Record
from ginrail.sweeps import runner
from ginrail.sweeps.local import LocalExecutor
from ginrail.sweeps.workers.messages import End
from ginrail.training.startup import computation
from support.commands import command

CASES = Path(__file__).parents[1] / "cases"
RATE = "Adam.learning_rate"
WIKI = "Trainer.eval_sets = {'wiki': @wiki/Text()}\nwiki/Text.path = 'b.txt'"


@pytest.fixture(autouse=True)
def trials(tmp_path, monkeypatch):
    """`before` and `rows` take the trial's number. As `train` does, it leaves a finished run be."""

    def start(executor, request, worker):
        folder = Path(request.folder)
        number = int(folder.name)
        stand_in.before(number)
        if not (folder / "run.json").exists():
            fingerprint = load(folder / "trial.gin").options().data.load().fingerprint
            description = {"format_version": 1, "data_fingerprint": fingerprint}
            (folder / "run.json").write_text(json.dumps(description))
            rows = (json.dumps({"split": "eval", **row}) + "\n" for row in stand_in.rows(number))
            (folder / "metrics.jsonl").write_text("".join(rows))
        end = stand_in.ends.pop() if stand_in.ends else End(0)
        return SimpleNamespace(end=lambda: end, stop=lambda: None)

    stand_in = SimpleNamespace(before=lambda n: None, rows=lambda n: [{"step": 20, "loss": 1 + n}])
    stand_in.ends = []
    monkeypatch.setattr(LocalExecutor, "start", start)
    monkeypatch.setattr(LocalExecutor, "__enter__", lambda executor: executor)
    monkeypatch.setattr(runner, "POLL_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    shutil.copy(CASES / "micro.gin", "my.gin")
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(f"This is {name}.\n" * 40)
    append("my.gin", "Text.path = 'a.txt'")
    return stand_in


def append(name, text):
    with Path(name).open("a") as file:
        print(text, file=file)


def sweep(text=f"{RATE}: [0.1, 0.2]", *flags, folder="out", status=0):
    Path("s.yaml").write_text(text)
    flags = "--config=my.gin", "--sweep=s.yaml", f"--output_dir={folder}", "--json", *flags
    ended = command("sweep", *flags, status=status)
    return ended.stderr if status else json.loads(ended.stdout)


def order(result):
    return [rank["trials"][0] for rank in result["ranking"]]


def test_data_that_changes_in_mid_sweep_stops_it_until_it_is_restored(trials):
    original = Path("a.txt").read_text()
    trials.before = lambda number: number == 1 and append("a.txt", "More.")
    assert "The data has changed" in sweep(status=2)
    assert not Path("out/best.gin").exists()
    trials.before, trials.rows = lambda number: None, lambda number: [{"step": 20, "loss": 0.5}]
    Path("a.txt").write_text(original)
    assert [rank["mean"] for rank in sweep()["ranking"]] == [0.5, 1]
    assert Path("out/trials/001-other-data/run.json").exists()


def test_a_stopped_trial_follows_data_that_has_moved(trials):
    def stop(number):
        raise Interrupted("Stopped.")

    trials.before = stop
    sweep(status=75)
    trials.before = lambda number: None
    Path("a.txt").rename("moved.txt")
    assert sweep(f"{RATE}: [0.1, 0.2]", "--data=moved.txt")["complete"] == 2


def test_an_outage_fails_no_trial(trials):
    trials.ends = [End.of_error(1, error) for error in (ValueError("Bad."), TimeoutError())]
    trials.ends.insert(1, End(0))  # Taken from the last: trial 0 times out, and then completes.
    result = sweep()
    assert (result["failed"], order(result)) == (1, [0])


def test_a_signal_ends_the_sweep_s_own_reload_of_data(trials, monkeypatch):
    def hanging(data, *kept):
        os.kill(os.getpid(), signal.SIGTERM)
        pytest.fail("It went on loading.")

    def change_data(number):
        append("a.txt", "More.")
        trials.rows = lambda n: monkeypatch.setattr(Text, "load", hanging) or []

    trials.before = change_data
    monkeypatch.setattr(signals, "_has_abandoned", threading.Event())
    monkeypatch.setattr(signals, "_ever_requested", threading.Event())
    assert "with the trials saved" in sweep(status=75)


def test_a_signal_ends_the_sweep_s_check_of_edited_code(monkeypatch):
    def hanging(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        pytest.fail("It went on reading the first batch.")

    monkeypatch.setattr(computation, "code_in_use", lambda _: {"mine": "as it began"})
    edited = Record(20, code={"mine": "edited"})
    monkeypatch.setattr(
        RunFolder, "latest_record", lambda run: edited if run.path.name == "000" else None
    )
    monkeypatch.setattr(computation, "of_training", hanging)
    monkeypatch.setattr(signals, "_has_abandoned", threading.Event())
    monkeypatch.setattr(signals, "_ever_requested", threading.Event())
    assert "with the trials saved" in sweep(status=75)


@pytest.mark.slow
def test_swept_data_may_differ_but_not_change(trials):
    append("my.gin", WIKI.replace("b.txt", "c.txt"))
    append("c.txt", "Another text. " * 20)
    trials.rows = lambda n: [{"step": 20, "wiki/loss": n}]
    text = f"{RATE}: [0.1, 0.2]\nText.path: [a.txt, b.txt]\nmetric: wiki/loss"
    assert sweep(text, "--trials=2")["complete"] == 2
    append("b.txt", "More.")
    assert "The data has changed" in sweep(text, status=2)


@pytest.mark.slow
def test_a_config_that_is_edited_in_mid_sweep_stops_it(trials):
    trials.before = lambda number: append("my.gin", "GRU.features = 16")
    assert "GRU.features: 8 -> 16" in sweep(status=2)


@pytest.mark.slow
def test_trials_left_from_another_study_do_not_count():
    sweep()
    for name in ("study.db", "sweep.json", "results.csv"):
        Path("out", name).unlink()
    other = f"{RATE}: [0.2, 0.1]"
    assert "another study" in sweep(other, status=2)
    Path("out/trials").rename("old")
    sweep(other, "--trials=1")
    Path("old/001").rename("out/trials/001")
    assert "another study" in sweep(other, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("is_per_process", [False, True])
def test_data_that_is_never_the_same_is_refused(trials, monkeypatch, is_per_process):
    def differing(data, *kept):
        is_varied = bool(in_trial) or not is_per_process
        in_trial.clear()
        splits = real(data, *kept)
        return replace(splits, fingerprint=str(next(numbers))) if is_varied else splits

    real, numbers, in_trial = Text.load, itertools.count(), []
    monkeypatch.setattr(Text, "load", differing)
    trials.before = in_trial.append
    assert "Seed it" in sweep(status=2) and not Path("out/best.gin").exists()


@pytest.mark.slow
def test_a_trial_scored_on_a_changed_evaluation_set_does_not_count(trials):
    append("my.gin", WIKI)
    trials.rows = lambda n: [{"step": 20, "wiki/loss": n}]
    trials.before = lambda number: number == 1 and append("b.txt", "More.")
    assert "evaluation set's fingerprint" in sweep(f"{RATE}: [1, 2]\nmetric: wiki/loss", status=2)
    assert not Path("out/trials/001/metrics.jsonl").exists()


TOKENIZERS = "Text.tokenizer: ['@Bytes()', '@Characters()']"
CHARACTERS = "Text.tokenizer = @Characters()\nTrainer.metrics = {'bits_per_byte': @bits_per_byte}"


@pytest.mark.parametrize(
    ("text", "config", "cause"),
    [
        (TOKENIZERS, CHARACTERS, "different tokenizers. Put `metric: bits_per_byte`"),
        ("Text.path: [a.txt, b.txt]", "", "different held-out data"),
        (f"{RATE}: [1]\nmetric: test/loss", "", "the test split chooses nothing"),
        ("Trainer.eval_examples: [2, 4]", "", "different subsets"),
        (
            "smoothed_cross_entropy.smoothing: {uniform: [0, 0.2]}\ntrials: 2",
            "Trainer.loss = @smoothed_cross_entropy",
            "different functions",
        ),
        (f"{RATE}: [1]\nmetric: mine", "Trainer.metrics = {'mine': @accuracy}", "`direction: max"),
    ],
)
def test_figures_that_measure_different_things_are_not_ranked(text, config, cause):
    append("my.gin", config)
    assert cause in sweep(text, status=2) and not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "config"),
    [
        (f"{TOKENIZERS}\nmetric: bits_per_byte", CHARACTERS),
        ("Characters.vocab_size: [100, 200]", CHARACTERS),  # Both have every character.
        ("Text.seq_len: [4, 8]", ""),
        ("Trainer.loss: ['@cross_entropy', '@cross_entropy_with_z_loss']", ""),
    ],
)
def test_figures_of_the_same_text_and_unit_are_ranked(trials, text, config):
    append("my.gin", config)
    trials.rows = lambda n: [{"step": 20, "loss": -n, "bits_per_byte": -n}]
    assert order(sweep(text)) == [1, 0]


def test_a_sweep_whose_config_has_changed_is_given_the_command_that_goes_on():
    append("my.gin", "Trainer.clip_norm = 2.0")
    sweep(f"{RATE}: [0.1, 0.2]", "--trials=1")
    Path("my.gin").write_text(Path("my.gin").read_text().replace("clip_norm = 2.0", "seed = 3"))
    advice = sweep(status=2).partition("To go on as it began: ginrail ")[2]
    assert json.loads(command(*shlex.split(advice), "--json").stdout)["complete"] == 2
    began = load("out/trials/001/trial.gin").options()
    assert (began.clip_norm, began.seed) == (2, 0)


@pytest.mark.parametrize(
    "added",
    [
        "derived: {GRU.features: 16}",
        pytest.param("N: [16]\nderived: {GRU.features: N}", marks=pytest.mark.slow),
    ],
)
def test_after_an_accepted_change_the_best_config_is_the_one_that_the_winner_ran(added):
    sweep(f"{RATE}: [0.1]")
    assert order(sweep(f"{RATE}: [0.2]\n{added}", "--accept_changes")) == [0, 1]
    assert "GRU.features = 16" in Path("out/trials/001/trial.gin").read_text()
    assert Path("out/best.gin").read_text() == Path("out/trials/000/trial.gin").read_text()


def test_a_trial_s_folder_must_have_its_bindings(trials):
    def copy_to_next(number):
        shutil.copytree("out/trials/000", "out/trials/001")
        return [{"step": 20, "loss": 1}]

    trials.rows = copy_to_next
    assert f"{RATE}: 0.1 -> 0.2" in sweep(status=2)


@pytest.mark.parametrize("name", ["results.csv", "best.gin", "study.db", "sweep.json", "trials"])
def test_a_foreign_file_is_left_alone(name):
    Path(name).write_text("mine")
    assert name in sweep(folder=".", status=2) and Path(name).read_text() == "mine"


@pytest.mark.slow
def test_any_folder_name_serves_and_nothing_is_written_beside_it():
    folder = "all/thesis [old]? 100%41 a*b"
    assert sweep(folder=folder) == sweep(folder=folder)
    assert list(Path("all").iterdir()) == [Path(folder)] and Path(folder, "study.db").exists()
    assert not Path("study.db").exists()


def test_a_trial_that_finishes_early_has_its_best_evaluation_as_its_value(trials):
    rows = [
        [{"step": 5, "loss": 1}, {"step": 10, "loss": 3}],
        [{"step": 20, "loss": 2}, {"step": 30, "loss": 0}],  # Someone has trained it further.
        [{"step": 5, "loss": 0}, {"step": 10, "loss": None}],
    ]
    trials.rows = rows.__getitem__
    assert order(sweep(f"{RATE}: [0.1, 0.2, 0.3]")) == [0, 1]
    with Path("out/results.csv").open() as file:
        table = [(row["state"], row["steps"], row["value"]) for row in csv.DictReader(file)]
    assert table == [("complete", "10", "1.0"), ("complete", "20", "2.0"), ("failed", "10", "")]


def test_with_early_stopping_a_trial_that_reaches_its_end_counts_by_its_best_too(trials):
    append("my.gin", "Trainer.callbacks = [@EarlyStopping()]")
    trials.rows = lambda n: [{"step": 5, "f1": 0.8 + n / 10}, {"step": 10 + 10 * n, "f1": 0.1}]
    result = sweep(f"{RATE}: [0.1, 0.2]\nmetric: f1")
    assert [rank["mean"] for rank in result["ranking"]] == [0.9, 0.8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "binding", "expected"),
    [
        ("metric: wiki/loss", "", [0, 1]),
        ("metric: wiki/bleu", "", [1, 0]),
        ("metric: wiki/bleu\ndirection: minimize", "", [0, 1]),
        ("metric: loss", "Trainer.higher_is_better = True", [1, 0]),
    ],
)
def test_one_rule_gives_the_direction_and_a_stated_one_wins(trials, lines, binding, expected):
    append("my.gin", f"{WIKI}\n{binding}")
    trials.rows = lambda n: [{"step": 20, "loss": n, "wiki/loss": n, "wiki/bleu": n}]
    assert order(sweep(f"{RATE}: [0.1, 0.2]\n{lines}")) == expected


@pytest.mark.slow
def test_a_metric_s_name_is_free_only_where_something_may_log_it():
    text = f"{RATE}: [0.1]\nmetric: wiki/loss"
    assert "evaluates no metric" in sweep(text, status=2)
    append("my.gin", "Trainer.callbacks = [@EarlyStopping()]")
    assert "has no metric 'wiki/loss'" in sweep(text, status=1)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ((CASES / "aliases.yaml").read_text(), "1,048,576 characters"),
        ((CASES / "huge_grid.yaml").read_text(), "1,000,000 values"),
        (f"{RATE}: [0.1]\nseeds: &s [*s]", "1,048,576 characters"),
    ],
    ids=["aliases", "huge_grid", "circle"],
)
def test_a_file_that_expands_too_far_is_refused_with_the_limit(text, limit):
    assert limit in sweep(text, status=2)
