"""Looking at a run: its checkpoints, its trackers and its trace."""

import shutil
import threading
import time

import pytest

from drills.processes import rows
from ginrail import UsageError
from ginrail.core import is_initializing
from ginrail.data.loading.indexed import Rows
from ginrail.layers import Dense
from ginrail.runs.checkpoints import listing
from ginrail.training import Objective, cross_entropy
from ginrail.training.trackers import background
from ginrail_models import MLP
from support.toys import toy_trainer


def test_any_checkpoint_gives_its_logged_figure_at_any_batch_size(tmp_path, devices):
    def schedule(history, step):
        return {"learning_rate": 0.02 if step <= 10 else -0.05}

    toy_trainer(tmp_path, steps=15, schedule=schedule).train()
    logged = {row["step"]: row["loss"] for row in rows(tmp_path, "eval")}
    for choice, step, count, size in [("best", 10, 1, 5), (5, 5, 3, 64), ("latest", 15, 4, 1)]:
        devices(count)
        trainer = toy_trainer(tmp_path, batch_size=size)
        trainer.restore(choice)
        assert (trainer.step, trainer.evaluate()["loss"]) == (step, pytest.approx(logged[step]))
    with pytest.raises(UsageError, match=r"no step 7\. It has 5, 10, 15"):
        trainer.restore(7)
    with pytest.raises(UsageError, match="change the weights"):
        toy_trainer(tmp_path, model=MLP(3, [])).evaluate()


def test_a_model_that_only_its_objective_can_call_is_evaluated_from_one_trace(tmp_path):
    traces = []

    def model(x, scale):
        traces.append(is_initializing())
        return Dense(3)(x) * scale

    class Scaling(Objective):
        def __call__(self, models, batch):
            logits = models.trained(*batch.inputs, 2.0)
            return {"loss": cross_entropy(logits, batch.target, batch.mask)}

    options = {"model": model, "objective": Scaling(), "metrics": {}, "steps": 1}
    expected = toy_trainer(tmp_path, **options).train()
    (trainer := toy_trainer(tmp_path, **options)).restore()
    traces.clear()
    assert trainer.evaluate() == expected and traces.count(True) == 1


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_no_error(toy_run, monkeypatch):
    folder, read = toy_run / "checkpoints", listing.read_record
    (folder / "10").rename(toy_run / "later")

    def replacing(path):
        if path.name == "5":
            shutil.rmtree(path)
            (toy_run / "later").rename(folder / "10")
        return read(path)

    monkeypatch.setattr(listing, "read_record", replacing)
    assert toy_trainer(toy_run).evaluate()["step"] == 10


def test_a_tracker_gets_every_row_and_one_that_fails_or_hangs_stops_nothing(
    tmp_path, monkeypatch, capsys
):
    seen, never = [], threading.Event()

    class Keeping:
        def start(self, folder, step):
            seen.append((folder, step))

        def write(self, row):
            seen.append(row)

    class Failing:
        def write(self, row):
            row.clear()
            raise ConnectionError("no service")

    class Hanging:
        def write(self, row):
            never.wait()

    monkeypatch.setattr(background, "CLOSE_SECONDS", 1)
    toy_trainer(tmp_path, steps=5).train()
    toy_trainer(tmp_path, trackers=[Failing(), Hanging(), Keeping]).train()
    never.set()
    assert seen == [(str(tmp_path), 5), *rows(tmp_path)[5:], rows(tmp_path, "eval")[-1]]
    said = capsys.readouterr().err
    assert said.count("Failing.write failed: no service") == 1 and "Left Hanging" in said


def test_a_trace_has_the_layers_names(tmp_path):
    toy_trainer(tmp_path).train(profile=(3, 4))
    (trace,) = tmp_path.glob("profile/**/*.xplane.pb")
    assert b"hidden" in trace.read_bytes()


def test_waiting_for_input_shows(tmp_path, monkeypatch):
    read = Rows.read
    monkeypatch.setattr(Rows, "read", lambda *args: time.sleep(0.1) or read(*args))
    toy_trainer(tmp_path, log_every=10, eval_every=10, checkpoint_every=10).train()
    (row,) = rows(tmp_path)
    assert row["input_wait"] * 10 / row["steps_per_second"] > 0.3 and row["input_wait"] <= 1
